"""NumPy's reductions, scans, order statistics and covariances."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from autodiff.core import Tensor
from autodiff.numpy.forms import FUNCTIONS, along, implements, only, operand, operands
from autodiff.ops import namespace as ops
from autodiff.ops.tensors.conversion import as_inexact


def _reduce(op: Callable, a: Any, axis: Any, keepdims: bool, dtype: Any = None) -> Tensor:
    """`op(x, dim)`, where `dim` stands for all of NumPy's `axis`. Axes that `op` adds stay in front."""
    x = operand(a) if dtype is None else operand(a).to(dtype)
    dims = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(dims) == 1:
        result = op(x, dims[0])
    else:
        kept = [i for i in range(x.ndim) if i not in dims]
        ordered = x.permute(*kept, *dims) if kept else x
        result = op(ordered.reshape(*(x.shape[i] for i in kept), math.prod(x.shape[i] for i in dims)), -1)
    if keepdims:
        added = result.shape[: result.ndim - x.ndim + len(dims)]
        result = result.reshape((*added, *(1 if i in dims else n for i, n in enumerate(x.shape))))
    return result if dtype is None else result.to(dtype)


def reduction(op: Callable) -> Callable:
    """`op(x, dim)` with NumPy's `axis` and `keepdims`."""
    return lambda a, axis=None, *, keepdims=False: _reduce(op, a, axis, keepdims)


def _accumulation(op: Callable) -> Callable:
    return lambda a, axis=None, dtype=None, *, keepdims=False: _reduce(op, a, axis, keepdims, dtype)


def _spread(op: Callable) -> Callable:
    def form(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: Any = None
    ) -> Tensor:
        lost = ddof if correction is None else correction
        return _reduce(lambda x, dim: op(as_inexact(x), dim, correction=lost), a, axis, keepdims, dtype)

    return form


def _quantiles(op: Callable, whole: int) -> Callable:
    def form(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
        only("method", method, "linear", "lower", "higher", "midpoint", "nearest")
        x = as_inexact(operand(a))
        shares = (operand(q) / whole).to(x.dtype)
        return _reduce(lambda x, dim: op(x, shares, dim, interpolation=method), x, axis, keepdims)

    return form


def _scan(op: Callable) -> Callable:
    return lambda a, axis=None, dtype=None: op(*along(a, axis), dtype=dtype)


def _nan_as(x: Tensor, value: float) -> Tensor:
    return ops.where(x.isnan(), value, x)


def _skipping_nan(extreme: Callable, neutral: float) -> Callable:
    def op(x: Tensor, dim: int) -> Tensor:
        if not x.is_floating_point():
            return extreme(x, dim)
        return ops.where(x.isnan().all(dim), math.nan, extreme(_nan_as(x, neutral), dim))

    return op


def _extreme(op: Callable, neutral: float) -> Callable:
    """`amax` or `amin`. NumPy orders complex numbers by their real parts, and then by their imaginary ones."""

    def extreme(x: Tensor, dim: int) -> Tensor:
        if not x.is_complex():
            return op(x, dim)
        real = op(x.real, dim, True)
        return ops.complex(real.squeeze(dim), op(ops.where(x.real == real, x.imag, neutral), dim))

    return extreme


def _nanvar(x: Tensor, dim: int, correction: float) -> Tensor:
    missing = x.isnan()
    deviations = ops.where(missing, 0, x - x.nanmean(dim, True))
    freedom = ((~missing).sum(dim) - correction).to(x.real.dtype)
    return ops.where(freedom > 0, deviations.abs().square().sum(dim) / freedom, math.nan)


def _median(x: Tensor, dim: int) -> Tensor:
    length = x.shape[dim]
    middle = x.sort(dim).values.narrow(dim, (length - 1) // 2, 2 - length % 2).mean(dim)
    return ops.where(x.isnan().any(dim), math.nan, middle)


FUNCTIONS |= {
    np.all: reduction(ops.all),
    np.amax: reduction(_extreme(ops.amax, -math.inf)),
    np.amin: reduction(_extreme(ops.amin, math.inf)),
    np.any: reduction(ops.any),
    np.argmax: reduction(ops.argmax),
    np.argmin: reduction(ops.argmin),
    np.corrcoef: lambda x, y=None, rowvar=True: ops.corrcoef(_variables(x, y, rowvar)),
    np.count_nonzero: reduction(ops.count_nonzero),
    np.cumprod: _scan(ops.cumprod),
    np.cumsum: _scan(ops.cumsum),
    np.max: reduction(_extreme(ops.amax, -math.inf)),
    np.mean: _accumulation(ops.mean),
    np.median: reduction(_median),
    np.min: reduction(_extreme(ops.amin, math.inf)),
    np.nancumsum: _scan(lambda x, dim, dtype: ops.cumsum(_nan_as(x, 0), dim, dtype=dtype)),
    np.nanmax: reduction(_skipping_nan(ops.amax, -math.inf)),
    np.nanmean: _accumulation(ops.nanmean),
    np.nanmedian: reduction(lambda x, dim: ops.nanquantile(as_inexact(x), 0.5, dim)),
    np.nanmin: reduction(_skipping_nan(ops.amin, math.inf)),
    np.nanpercentile: _quantiles(ops.nanquantile, 100),
    np.nanprod: _accumulation(lambda x, dim: _nan_as(x, 1).prod(dim)),
    np.nanquantile: _quantiles(ops.nanquantile, 1),
    np.nanstd: _spread(lambda x, dim, correction: _nanvar(x, dim, correction).sqrt()),
    np.nansum: _accumulation(ops.nansum),
    np.nanvar: _spread(_nanvar),
    np.percentile: _quantiles(ops.quantile, 100),
    np.prod: _accumulation(ops.prod),
    np.ptp: reduction(lambda x, dim: x.amax(dim) - x.amin(dim)),
    np.quantile: _quantiles(ops.quantile, 1),
    np.std: _spread(ops.std),
    np.sum: _accumulation(ops.sum),
    np.var: _spread(ops.var),
}


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    x, w = operands([a, np.ones(np.shape(a), operand(a).dtype) if weights is None else weights])
    if w.shape != x.shape:
        dims = () if axis is None else normalize_axis_tuple(axis, x.ndim)
        if not dims or w.shape != tuple(x.shape[i] for i in dims):
            raise ValueError(f"average: weights of shape {w.shape} do not fit axis {axis} of shape {x.shape}")
        w = w.reshape(w.shape + (1,) * (x.ndim - w.ndim)).movedim(tuple(range(w.ndim)), dims).expand(x.shape)
    total = _reduce(ops.sum, as_inexact(w), axis, keepdims)
    if (total._innermost() == 0).any():
        raise ZeroDivisionError("average: the weights sum to zero")
    mean = _reduce(ops.sum, as_inexact(x) * w, axis, keepdims) / total
    return (mean, total) if returned else mean


@implements(np.sort)
def _sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    return ops.sort(*along(a, axis), stable=True).values


@implements(np.partition)
def _partition(a: Any, kth: Any, axis: int | None = -1) -> Tensor:
    # The order on either side of an element is not promised, so a sorted array serves.
    x, dim = along(a, axis)
    if any(not -x.shape[dim] <= k < x.shape[dim] for k in np.ravel(kth)):
        raise ValueError(f"partition: kth={kth} is out of bounds for {x.shape[dim]} elements")
    return _sort(x, dim)


def _cumulative(op: Callable, initial: int) -> Callable:
    def form(x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
        x = ops.atleast_1d(operand(x))
        if axis is None and x.ndim > 1:
            raise ValueError(f"an array of shape {x.shape} needs an axis to accumulate along")
        result = op(x, axis or 0, dtype=dtype)
        edge = list(x.shape)
        edge[axis or 0] = 1
        return ops.cat([result.new_full(edge, initial), result], axis or 0) if include_initial else result

    return form


FUNCTIONS[np.cumulative_prod] = _cumulative(ops.cumprod, 1)
FUNCTIONS[np.cumulative_sum] = _cumulative(ops.cumsum, 0)


@implements(np.argsort)
def _argsort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    return ops.argsort(*along(a, axis), stable=True)


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    return ops.searchsorted(*operands([a, v]), side=side, sorter=sorter)


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Tensor:
    return ops.bincount(x, None if weights is None else operand(weights).double(), minlength)


def _variables(m: Any, y: Any, rowvar: bool) -> Tensor:
    """One row for each variable of `m` and `y`."""
    parts = operands([m] if y is None else [m, y])
    rows = ops.cat([ops.atleast_2d(x) if rowvar or x.ndim < 2 else x.mT for x in parts])
    return rows.to(np.promote_types(rows.dtype, np.float64))


@implements(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
) -> Tensor:
    correction = int(not bias) if ddof is None else ddof
    return ops.cov(_variables(m, y, rowvar), correction=correction, fweights=fweights, aweights=aweights)

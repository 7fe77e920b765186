"""Distances between all pairs of rows."""

import math

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, primitive
from autodiff.errors import InputError
from autodiff.kernels import Formula, tuning
from autodiff.ops.declare import accumulating, function
from autodiff.ops.elementwise import check_broadcast, promoted
from autodiff.ops.pointwise.arithmetic import sqrt
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.product.products import _matmul
from autodiff.ops.reduce.statistics import flat_root
from autodiff.ops.shape.joining import cat
from autodiff.ops.shape.views import swap_last
from autodiff.ops.tensors.conversion import constant_on_device_of

# |a|² + |b|² - 2ab, or -1 where more than three digits cancel or a term is not finite.
_EXPANDED = Formula(lambda aa, bb, ab: where(aa + bb - 2 * ab > (aa + bb) / 1024, aa + bb - 2 * ab, -1), 3)
_ROOT = Formula(lambda x: sqrt(x), 1)
_PER_LENGTH = Formula(lambda g, length: where(length == 0, 0, g / length), 2)


def _pull_rows(g: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    return 2 * (g.sum(-1, keepdim=True) * rows - g @ others)


@primitive(
    a=lambda g, a, b: _pull_rows(g, a, b), b=lambda g, a, b: _pull_rows(swap_last(g), b, a), batching="broadcast"
)
def _squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """By a matrix product, but from the differences for pairs so close that the product would lose digits."""
    if a.size * b.size < tuning.NATIVE_ELEMENTS * a.shape[-1]:
        differences = a[..., None, :] - b[..., None, :, :]
        return np.vecdot(differences, differences)
    centre = a[..., :1, :] if a.size else 0
    x, y = a - centre, b - centre
    xx, yy = (x * x).sum(-1)[..., None], (y * y).sum(-1)[..., None, :]
    result = kernels.evaluate(_EXPANDED, xx, yy, _matmul(x, swap_last(y)))
    a, b = (np.broadcast_to(rows, result.shape[:-2] + rows.shape[-2:]) for rows in (a, b))
    close, step = np.flatnonzero(result < 0), 1 + tuning.DIFFERENCE_ELEMENTS // (a.shape[-1] or 1)
    for start in range(0, len(close), step):
        *stack, i, j = np.unravel_index(close[start : start + step], result.shape)
        result[(*stack, i, j)] = np.square(a[(*stack, i)] - b[(*stack, j)]).sum(-1)
    return result


def _euclidean_composite(a: Tensor, b: Tensor) -> Tensor:
    return flat_root(_squared_distances(a.to(dtypes.float64), b.to(dtypes.float64))).to(a.dtype)


def _lengths(a: np.ndarray, b: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The distances between float64 rows, in `dtype`."""
    pairs_are_many = a.size * b.size >= tuning.NATIVE_ELEMENTS * a.shape[-1] > 0
    if pairs_are_many and a.shape[-1] <= tuning.DIFFERENCE_WIDTH and a.device == b.device == "cpu":
        return kernels.distances(a, b, dtype=dtype)
    lengths = kernels.evaluate(_ROOT, _squared_distances(a, b))
    return lengths if dtype == lengths.dtype else kernels.copy(lengths, dtype)


def _pull_euclidean(g: np.ndarray, a: np.ndarray, b: np.ndarray, needs: tuple) -> list:
    """In float64, since the terms for two rows that lie close together nearly cancel."""
    slopes, a, b = (kernels.copy(x, dtypes.float64) for x in (g, a, b))
    weights = kernels.evaluate(_PER_LENGTH, slopes, _lengths(a, b, dtypes.float64))
    return [
        kernels.reduce_sum(w, axes=(w.ndim - 1,)) * rows - _matmul(w, others) if needed else None
        for needed, w, rows, others in ((needs[0], weights, a, b), (needs[1], swap_last(weights), b, a))
    ]


@primitive(composite=_euclidean_composite, first_order=_pull_euclidean)
def _euclidean(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _lengths(kernels.copy(a, dtypes.float64), kernels.copy(b, dtypes.float64), a.dtype)


def _power(x: Tensor, exponent: float) -> Tensor:
    """x ** exponent, with slope 0 at 0."""
    return where(x == 0, 0, where(x == 0, 1, x) ** exponent)


def _norms(differences: Tensor, p: float) -> Tensor:
    lengths = abs(differences)
    if p == 1 or not lengths.shape[-1]:
        return lengths.sum(-1)
    if p == 0:
        return lengths.sign().sum(-1)
    if p == math.inf:
        return lengths.amax(-1)
    # Dividing by the largest keeps the powers from overflowing.
    scale = lengths.detach().amax(-1, keepdim=True)
    scale = where((scale > 0) & (scale < math.inf), scale, 1)
    return _power(_power(lengths / scale, p).sum(-1), 1 / p) * scale.squeeze(-1)


@function
@accumulating
def cdist(x1: Operand, x2: Operand, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """The p-norm distances (..., m, n) between the rows of (..., m, d) and (..., n, d). At 0 the gradient is 0.

    `compute_mode` changes nothing: close pairs are always accurate.
    """
    a, b = promoted((x1, x2), to_float=True)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1]:
        raise InputError(f"cdist: expected shapes (..., m, d) and (..., n, d), got {a.shape} and {b.shape}")
    if not p >= 0 or a.dtype in dtypes.COMPLEX:
        raise InputError(f"cdist: expected real tensors and p of 0 or more, got {a.dtype} and p = {p}")
    stack = a.shape[:-2] if b.ndim == 2 else check_broadcast("cdist", a.shape[:-2], b.shape[:-2])
    if p == 2:
        return _euclidean(a, b) if a.dtype in dtypes.KERNEL_FLOATS else _euclidean_composite(a, b)
    step = 1 + tuning.DIFFERENCE_ELEMENTS // (math.prod(stack + b.shape[-2:]) or 1)
    return cat([_norms(rows.unsqueeze(-2) - b.unsqueeze(-3), p) for rows in a.split(step, -2)], -2)


@function
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm distances between the rows of (n, d), for each pair i < j in turn: of shape (n (n - 1) / 2,)."""
    if input.ndim != 2:
        raise InputError(f"pdist: expected a matrix, got shape {input.shape}")
    rows, columns = (constant_on_device_of(index, input) for index in np.triu_indices(len(input), 1))
    return cdist(input, input, p)[rows, columns]

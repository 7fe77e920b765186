"""NumPy's functions that make, copy, choose and overwrite elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.core import Tensor, wrap
from autodiff.numpy.forms import FUNCTIONS, Unsupported, implements, only, operand, operands
from autodiff.ops import namespace as ops
from autodiff.ops.elementwise import promoted
from autodiff.ops.index.writes import assign
from autodiff.ops.tensors.numpy_tensor import overwritable


@implements(np.array)
def _array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = None, ndmin: int = 0) -> Tensor:
    x = operand(object)
    result = x.to(x.dtype if dtype is None else np.dtype(dtype), copy=bool(copy))
    if copy is False and result is not object:
        raise ValueError("array: copy=False, but this conversion needs a copy; pass copy=None to allow one")
    return result[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else result


@implements(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Tensor:
    return _array(a, dtype, copy=copy)


@implements(np.real_if_close)
def _real_if_close(a: Tensor, tol: float = 100) -> Tensor:
    return a.real if a.is_complex() and not np.iscomplexobj(np.real_if_close(a.numpy(), tol)) else a


@implements(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Tensor:
    return _array(operand(fill_value).expand(np.broadcast_shapes(shape)), dtype)


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    a = operand(a)
    return _full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


def _filled_like(value: int) -> Callable:
    return lambda a, dtype=None, *, shape=None: _full_like(a, value, dtype, shape=shape)


def _factory(function: Callable) -> Callable:
    """A function that makes an array from nothing, and is handed over by `like=tensor`."""
    return lambda *args, **options: wrap(function(*args, **options))


def _weak(value: Any) -> Any:
    """A tensor, unless `value` is None or a number, which must not widen the other operands."""
    return value if value is None or np.isscalar(value) else operand(value)


@implements(np.where)
def _where(condition: Any, x: Any = None, y: Any = None) -> Any:
    return ops.where(operand(condition).bool(), _weak(x), _weak(y))


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = ops.where(condition, _weak(choice), default)
    return default


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    low, high = _weak(min if a_min is None else a_min), _weak(max if a_max is None else a_max)
    return _array(a) if low is None and high is None else ops.clamp(_weak(a), low, high)


@implements(np.round, np.around)
def _round(a: Tensor, decimals: int = 0) -> Tensor:
    if decimals and not a.is_floating_point():
        raise Unsupported(f"decimals for {a.dtype} values")
    return ops.round(a, decimals=decimals)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    return ops.isclose(*operands([a, b]), rtol, atol, equal_nan)


@implements(np.linspace)
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False) -> Any:
    first, last = ops.broadcast_tensors(*promoted([_weak(start), _weak(stop)], to_float=True))
    shares, step = np.linspace(0, 1, num, endpoint, retstep=True)
    weights = operand(shares.reshape(num, *(1,) * first.ndim)).to(first.dtype)
    points = ops.lerp(first, last, weights)
    return (points, (last - first) * step) if retstep else points


@implements(np.copyto)
def _copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    if not isinstance(dst, Tensor):
        raise Unsupported("writing into an array")
    assign(overwritable(dst), ops.where(operand(where), _weak(src), dst), "copyto")


@implements(np.fill_diagonal)
def _fill_diagonal(a: Tensor, val: Any) -> None:
    only("a.ndim", a.ndim, 2)
    values = operand(val).reshape(-1)
    overwritable(a).diagonal().copy_(values[np.arange(min(a.shape)) % len(values)])


FUNCTIONS.update({f: _factory(f) for f in (np.arange, np.eye, np.identity, np.ones, np.zeros)})
FUNCTIONS |= {
    np.angle: lambda z, deg=False: ops.angle(z).rad2deg() if deg else ops.angle(z),
    np.ascontiguousarray: lambda a, dtype=None: _array(a, dtype, copy=None, ndmin=1),
    np.astype: lambda x, dtype, *, copy=True: _array(x, dtype, copy=copy or None),
    np.copy: lambda a, order="K": a.clone(),
    np.empty: _factory(np.zeros),
    np.empty_like: _filled_like(0),
    np.i0: lambda x: ops.i0(x),
    np.imag: lambda val: val.imag if val.is_complex() else ops.zeros_like(val),
    np.isneginf: lambda x: ops.isneginf(x),
    np.isposinf: lambda x: ops.isposinf(x),
    np.logspace: lambda start, stop, num=50, endpoint=True, base=10.0: base ** _linspace(start, stop, num, endpoint),
    np.nan_to_num: lambda x, *, nan=0.0, posinf=None, neginf=None: ops.nan_to_num(x, nan, posinf, neginf),
    np.ones_like: _filled_like(1),
    np.real: lambda val: val.real,
    np.sinc: lambda x: ops.sinc(x),
    np.zeros_like: _filled_like(0),
}

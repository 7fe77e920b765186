"""NumPy's and SciPy's ufuncs as ops, with their methods `reduce`, `accumulate` and `outer`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.core import Tensor
from autodiff.numpy.algebra import vecdot
from autodiff.numpy.forms import FUNCTIONS, Unsupported, operand, values_of
from autodiff.numpy.statistics import reduction
from autodiff.ops import namespace as ops
from autodiff.ops.tensors.conversion import as_inexact
from autodiff.ops.tensors.numpy_tensor import overwritable

_SAME_NAME = [
    "absolute", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "bitwise_and",
    "bitwise_or", "bitwise_xor", "ceil", "conj", "copysign", "cos", "cosh", "deg2rad", "divide", "exp", "exp2",
    "expm1", "float_power", "floor", "floor_divide", "fmax", "fmin", "fmod", "gcd", "greater", "greater_equal",
    "heaviside", "hypot", "isfinite", "isinf", "isnan", "lcm", "ldexp", "less", "less_equal", "log", "log10", "log1p",
    "log2", "logaddexp", "logaddexp2", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul", "maximum",
    "minimum", "multiply", "negative", "nextafter", "not_equal", "pow", "rad2deg", "remainder", "sign", "signbit",
    "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc",
]  # fmt: skip
UFUNCS: dict[np.ufunc, Callable] = {getattr(np, name): getattr(ops, name) for name in _SAME_NAME} | {
    np.cbrt: lambda x: ops.copysign(as_inexact(x).abs() ** (1 / 3), x),
    np.degrees: ops.rad2deg,
    np.divmod: lambda x, y: (ops.floor_divide(x, y), ops.remainder(x, y)),
    np.equal: ops.eq,
    np.fabs: lambda x: as_inexact(x).abs(),
    np.invert: ops.bitwise_not,
    np.left_shift: ops.bitwise_left_shift,
    np.positive: ops.clone,
    np.radians: ops.deg2rad,
    np.reciprocal: lambda x: ops.reciprocal(x).to(x.dtype),
    np.right_shift: ops.bitwise_right_shift,
    np.rint: lambda x: as_inexact(x).round(),
    np.vecdot: vecdot,
}

_REDUCTIONS: dict[np.ufunc, Callable] = {
    np.add: FUNCTIONS[np.sum],
    np.logaddexp: reduction(ops.logsumexp),
    np.logical_and: FUNCTIONS[np.all],
    np.logical_or: FUNCTIONS[np.any],
    np.maximum: FUNCTIONS[np.max],
    np.minimum: FUNCTIONS[np.min],
    np.multiply: FUNCTIONS[np.prod],
}
_SCANS: dict[np.ufunc, Callable] = {
    np.add: ops.cumsum,
    np.logaddexp: ops.logcumsumexp,
    np.maximum: lambda x, dim: ops.cummax(x, dim).values,
    np.minimum: lambda x, dim: ops.cummin(x, dim).values,
    np.multiply: ops.cumprod,
}


def _apply(op: Callable, *inputs: Any, dtype: Any = None, **others: Any) -> Any:
    if op is vecdot and "axis" in others:
        op = functools.partial(op, axis=others.pop("axis"))
    if others:
        raise Unsupported(f"the keywords {list(others)}")
    if dtype is not None:
        return op(*(operand(x).to(dtype) for x in inputs))
    return op(*[operand(x) if isinstance(x, list | tuple) else x for x in inputs])


def _outer(op: Callable, a: Any, b: Any) -> Any:
    a, b = operand(a), operand(b)
    return op(a.reshape(a.shape + (1,) * b.ndim), b)


def _reduce(form: Callable, array: Tensor, axis: Any = 0, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return form(array if dtype is None else array.to(dtype), axis, keepdims=keepdims)


def _accumulate(scan: Callable, array: Tensor, axis: int = 0, dtype: Any = None) -> Tensor:
    return scan(array if dtype is None else array.to(dtype), axis)


def _add_at(a: Any, indices: Any, b: Any) -> None:
    if not isinstance(a, Tensor):
        raise Unsupported("writing into an array")
    positions = np.arange(a.numel()).reshape(a.shape)[values_of(indices)]
    terms = operand(b).to(a.dtype).expand(positions.shape).reshape(-1)
    overwritable(a).add_(a.new_zeros(a.numel()).index_add(0, np.ravel(positions), terms).reshape(a.shape))


def form_of(ufunc: np.ufunc, how: str) -> Callable | None:
    """The form on tensors of a ufunc's method named `how`, or None."""
    op = UFUNCS.get(ufunc)
    if op is None and getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc:
        from autodiff.special.scipy_forms import FORMS  # only programs that use SciPy wait for it

        op = FORMS.get(ufunc.__name__)
    if how in ("__call__", "outer"):
        return op and functools.partial(_apply if how == "__call__" else _outer, op)
    if how == "reduce" and ufunc in _REDUCTIONS:
        return functools.partial(_reduce, _REDUCTIONS[ufunc])
    if how == "accumulate" and ufunc in _SCANS:
        return functools.partial(_accumulate, _SCANS[ufunc])
    return _add_at if how == "at" and ufunc is np.add else None

"""NumPy's dtypes, with PyTorch's names and promotion."""

import builtins
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from autodiff.core.modes import mode

__all__ = [
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64", "complex128",
    "short", "int", "long", "half", "float", "double", "cfloat", "cdouble", "can_cast", "dtype", "finfo",
    "get_default_dtype", "iinfo", "promote_types", "set_default_dtype",
]  # fmt: skip

bool, uint8, int8, int16, int32, int64 = map(np.dtype, ("bool", "uint8", "int8", "int16", "int32", "int64"))
float16, float32, float64 = map(np.dtype, ("float16", "float32", "float64"))
complex64, complex128 = map(np.dtype, ("complex64", "complex128"))
short, int, long, half, float, double, cfloat, cdouble = (
    int16,
    int32,
    int64,
    float16,
    float32,
    float64,
    complex64,
    complex128,
)

_CATEGORY = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
_default = float32


def get_default_dtype() -> np.dtype:
    """The dtype that Python floats become: float32 unless `set_default_dtype` changed it."""
    return float64 if mode.double or mode.numpy else _default


def set_default_dtype(dtype: Any) -> None:
    """Make Python floats, new layers and factories use float32 or float64."""
    global _default
    if np.dtype(dtype) not in (float32, float64):
        raise TypeError(f"set_default_dtype: expected float32 or float64, got {dtype}")
    _default = np.dtype(dtype)


def as_dtype(dtype: Any) -> np.dtype:
    """A numeric dtype in native byte order; None is the default dtype."""
    dtype = get_default_dtype() if dtype is None else np.dtype(np.dtype(dtype).type)
    if dtype.kind not in _CATEGORY:
        raise TypeError(f"a tensor holds numbers, not {dtype.name} values")
    return widened(dtype) if mode.double else dtype


def widened(dtype: np.dtype) -> np.dtype:
    """Double precision in place of any other."""
    return {"f": float64, "c": complex128}.get(dtype.kind, dtype)


def is_inexact(dtype: np.dtype) -> builtins.bool:
    """Whether values of this dtype can have gradients."""
    return dtype.kind in "fc"


def can_cast(source: np.dtype, target: np.dtype) -> builtins.bool:
    """Whether an in-place op may store `source` values in `target`: not floats in integers, for one."""
    return _CATEGORY[source.kind] <= _CATEGORY[target.kind]


def default_for(kind: str) -> np.dtype:
    """The dtype that Python numbers of a NumPy kind, such as "f", become."""
    if kind in "fc":
        return get_default_dtype() if kind == "f" else np.promote_types(get_default_dtype(), complex64)
    return bool if kind == "b" else int64


def promote_types(first: Any, second: Any) -> np.dtype:
    """The dtype in which two dtypes meet. Unlike in NumPy, integers never widen a float."""
    low, high = sorted(map(np.dtype, (first, second)), key=lambda dtype: _CATEGORY[dtype.kind])
    return high if is_inexact(high) and not is_inexact(low) else np.promote_types(low, high)


def common_dtype(ranked: Iterable[tuple[builtins.int, np.dtype]]) -> np.dtype:
    """The dtype of a result, from (rank, dtype) pairs: 0 for tensors with axes, 1 for those without, 2 for numbers.

    An operand of a later rank counts only if it is of a higher category: bool, integer, float, complex.
    """
    by_rank: dict[builtins.int, np.dtype] = {}
    for rank, dtype in ranked:
        by_rank[rank] = dtype if by_rank.get(rank, dtype) is dtype else promote_types(by_rank[rank], dtype)
    result, *weaker = (by_rank[rank] for rank in sorted(by_rank))
    for dtype in weaker:
        if not can_cast(dtype, result):
            result = np.promote_types(result, complex64) if result.kind == "f" else dtype
    return result


class FloatInfo(NamedTuple):
    """The limits of a floating dtype. `eps` is the step from 1 to the next number."""

    bits: builtins.int
    eps: builtins.float
    max: builtins.float
    min: builtins.float
    resolution: builtins.float
    smallest_normal: builtins.float
    tiny: builtins.float


def finfo(type: Any = None) -> FloatInfo:
    """The limits of a float or complex dtype (default: the default dtype), as Python numbers."""
    info = np.finfo(as_dtype(type))
    return FloatInfo(info.bits, *(getattr(info, name).item() for name in FloatInfo._fields[1:]))


dtype, iinfo = np.dtype, np.iinfo

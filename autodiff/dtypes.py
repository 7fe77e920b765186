"""NumPy's dtypes with PyTorch's names and promotion, and the one table of what each dtype is.

Other code asks this module about a dtype, as in `x.dtype in dtypes.FLOATING`. It never asks NumPy for the kind, which
is "V" for every dtype that NumPy does not define itself.
"""

import builtins
import functools
import math
import threading
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

__all__ = [
    "bool", "uint8", "int8", "int16", "int32", "int64", "bfloat16", "float16", "float32", "float64", "complex64",
    "complex128", "short", "int", "long", "half", "float", "double", "cfloat", "cdouble", "can_cast", "dtype", "finfo",
    "get_default_dtype", "iinfo", "promote_types", "set_default_dtype", "uint16", "uint32", "uint64",
]  # fmt: skip

bool, uint8, int8, int16, int32, int64 = map(np.dtype, ("bool", "uint8", "int8", "int16", "int32", "int64"))
uint16, uint32, uint64 = map(np.dtype, ("uint16", "uint32", "uint64"))
bfloat16, float16, float32, float64 = map(np.dtype, (ml_dtypes.bfloat16, "float16", "float32", "float64"))
complex64, complex128 = map(np.dtype, ("complex64", "complex128"))
short, int, long = int16, int32, int64
half, float, double, cfloat, cdouble = float16, float32, float64, complex64, complex128
# What a `dtype` argument may be.
DType: TypeAlias = DTypeLike | None

# Categories, in the order of promotion.
_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)
# For each dtype: its category, the dtype in which its sums accumulate, and the one that computes for it where no kernel
# takes it. Where long doubles are only doubles, the later rows replace theirs.
_TABLE = {
    "bool":        (_BOOL,    "int64",       "bool"),
    "uint8":       (_INTEGER, "int64",       "uint8"),
    "uint16":      (_INTEGER, "int64",       "uint16"),
    "uint32":      (_INTEGER, "int64",       "uint32"),
    "uint64":      (_INTEGER, "uint64",      "uint64"),
    "int8":        (_INTEGER, "int64",       "int8"),
    "int16":       (_INTEGER, "int64",       "int16"),
    "int32":       (_INTEGER, "int64",       "int32"),
    "int64":       (_INTEGER, "int64",       "int64"),
    "longdouble":  (_FLOAT,   "longdouble",  "longdouble"),
    "bfloat16":    (_FLOAT,   "float64",     "float32"),
    "float16":     (_FLOAT,   "float64",     "float32"),
    "float32":     (_FLOAT,   "float64",     "float32"),
    "float64":     (_FLOAT,   "float64",     "float64"),
    "clongdouble": (_COMPLEX, "clongdouble", "clongdouble"),
    "complex64":   (_COMPLEX, "complex128",  "complex64"),
    "complex128":  (_COMPLEX, "complex128",  "complex128"),
}  # fmt: skip

# The table's columns, and sets drawn from them. They hold both byte orders, so they answer for any array.
_ROWS = {np.dtype(name): row for name, row in _TABLE.items()}
_ROWS |= {dtype.newbyteorder(): row for dtype, row in _ROWS.items()}
CATEGORY = {dtype: category for dtype, (category, _, _) in _ROWS.items()}
ACCUMULATOR = {dtype: np.dtype(accumulator) for dtype, (_, accumulator, _) in _ROWS.items()}
FALLBACK = {dtype: np.dtype(fallback) for dtype, (_, _, fallback) in _ROWS.items()}

BOOLEAN, INTEGER, FLOATING, COMPLEX = (
    frozenset(dtype for dtype in _ROWS if CATEGORY[dtype] == category) for category in range(4)
)
EXACT = BOOLEAN | INTEGER
INEXACT = FLOATING | COMPLEX  # what can have a gradient
REAL = EXACT | FLOATING
NUMERIC = REAL | COMPLEX  # what a tensor can hold
# Equal dtypes need not be one object: a pickle makes a copy, and `longlong` may equal `int64`. Tensors hold these.
CANONICAL = {np.dtype(name): np.dtype(name) for name in _TABLE}
SIGNED_INTEGER = frozenset(dtype for dtype in INTEGER if np.iinfo(dtype).min < 0)
# Floats that compute in a wider one, since their own sums overflow or stall.
NARROW_FLOATS = frozenset(dtype for dtype in FLOATING if FALLBACK[dtype].itemsize > dtype.itemsize)
# Floats in which every kernel computes.
KERNEL_FLOATS = frozenset([float32, float64])
# Floats that the kernels of layers take, if only by widening them.
LAYER_FLOATS = KERNEL_FLOATS | {bfloat16, float16}
# The lowest and the highest value of each dtype that has an order.
BOUNDS: dict[np.dtype, tuple] = dict.fromkeys(BOOLEAN, (False, True)) | dict.fromkeys(FLOATING, (-math.inf, math.inf))
BOUNDS |= {dtype: (np.iinfo(dtype).min, np.iinfo(dtype).max) for dtype in INTEGER}


class StandIn:
    """The base of PyTorch's dtypes under the alias, each of which NumPy accepts as one of its own."""

    dtype: Any  # NumPy's


class _Precision(threading.local):
    # Whether every float dtype stands for float64, and every complex one for complex128, as inside gradcheck.
    double = False
    # Whether the default dtype is float64, as inside a NumPy function.
    numpy = False


precision = _Precision()
_default: np.dtype = float32
# By id, the objects that NumPy itself uses for the numeric dtypes.
_USUAL = {id(dtype): dtype for dtype in (np.dtype(dtype.type) for dtype in NUMERIC)}


def get_default_dtype() -> np.dtype:
    """The dtype that Python floats become: float32 unless `set_default_dtype` changed it."""
    return float64 if precision.double or precision.numpy else _default


def set_default_dtype(d: DTypeLike) -> None:
    """Make Python floats, new layers and factories use another float dtype."""
    global _default
    if np.dtype(d) not in LAYER_FLOATS:
        raise TypeError(f"set_default_dtype: expected bfloat16, float16, float32 or float64, got {d}")
    _default = np.dtype(d)


def as_dtype(dtype: DTypeLike | None) -> np.dtype:
    """A numeric dtype in native byte order; None is the default dtype."""
    dtype = dtype.dtype if isinstance(dtype, StandIn) else dtype
    if (found := _USUAL.get(id(dtype))) is not None and not precision.double:
        return found
    found = get_default_dtype() if dtype is None else np.dtype(np.dtype(dtype).type)
    if found not in NUMERIC:
        if found.name.startswith("float"):
            raise TypeError(f"tapegrad has no tensors of {found.name}: use bfloat16 or a wider float")
        raise TypeError(f"a tensor holds numbers, not {found.name} values")
    return widened(found) if precision.double else CANONICAL[found]


def widened(dtype: np.dtype) -> np.dtype:
    """Double precision in place of any other."""
    return float64 if dtype in FLOATING else complex128 if dtype in COMPLEX else dtype


def can_cast(from_: np.dtype, to: np.dtype) -> builtins.bool:
    """Whether an in-place op may store values of one dtype in another: not floats in integers, for one."""
    return CATEGORY[from_] <= CATEGORY[to]


def default_for(dtype: np.dtype) -> np.dtype:
    """The dtype that Python numbers of this dtype's category become."""
    if dtype in INEXACT:
        return get_default_dtype() if dtype in FLOATING else promote_types(get_default_dtype(), complex64)
    return bool if dtype in BOOLEAN else int64


def promote_types(type1: DTypeLike, type2: DTypeLike) -> np.dtype:
    """The dtype in which two dtypes meet. Unlike in NumPy, integers never widen a float."""
    low, high = sorted((np.dtype(type1), np.dtype(type2)), key=CATEGORY.__getitem__)
    if low == high or (low in EXACT and high in INEXACT):
        return high
    return np.promote_types(FALLBACK[low], FALLBACK[high])


@functools.lru_cache(maxsize=1024)
def common_dtype(ranked: frozenset[tuple[builtins.int, np.dtype]]) -> np.dtype:
    """The dtype of a result, from (rank, dtype) pairs: 0 for tensors with axes, 1 for those without, 2 for numbers.

    An operand of a later rank counts only if it is of a higher category: bool, integer, float, complex.
    """
    by_rank: dict[builtins.int, np.dtype] = {}
    for rank, dtype in ranked:
        by_rank[rank] = dtype if by_rank.get(rank, dtype) is dtype else promote_types(by_rank[rank], dtype)
    result, *weaker = (by_rank[rank] for rank in sorted(by_rank))
    for dtype in weaker:
        if not can_cast(dtype, result):
            result = promote_types(result, complex64) if result in FLOATING else dtype
    return np.dtype(result)


class FloatInfo(NamedTuple):
    """The limits of a floating dtype. `eps` is the step from 1 to the next number."""

    bits: builtins.int
    eps: builtins.float
    max: builtins.float
    min: builtins.float
    resolution: builtins.float
    smallest_normal: builtins.float
    tiny: builtins.float
    dtype: str


@functools.cache
def float_info(dtype: np.dtype) -> FloatInfo:
    """`finfo` of this very dtype, whatever the thread's precision."""
    info = ml_dtypes.finfo(dtype)
    limits = [getattr(info, name).item() for name in FloatInfo._fields[1:-1]]
    return FloatInfo._make([info.bits, *limits, info.dtype.name])


def finfo(type: DTypeLike | None = None) -> FloatInfo:
    """The limits of a float or complex dtype (default: the default dtype), as Python numbers."""
    return float_info(as_dtype(type) if type is None or np.dtype(type) in NUMERIC else np.dtype(type))


dtype, iinfo = np.dtype, np.iinfo

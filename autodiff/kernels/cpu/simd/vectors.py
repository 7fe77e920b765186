"""Explicit vectors for kernels: loads, stores, operators, and `lanewise` to make more.

`load(p, count)` and `store(p, v, count)` touch only the first `count` lanes, so one loop serves body and tail:

    for i in range(0, n, lanes(x)):
        store(y + i, load(x + i, n - i) * 2, n - i)

Scalars take the type of the vector beside them, so a literal never widens float32.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from autodiff.kernels.cpu.simd.codegen import INT32, INT64, Lanes, call_llvm, first_lanes, read, write
from autodiff.kernels.cpu.simd.target import TARGET
from autodiff.kernels.tuning import PREFETCHED_ELEMENTS

# For annotations: `Lanes` while a lanewise function is being emitted, a SIMD register when a kernel runs.
Vector: TypeAlias = Any


class VectorType(types.Type):
    """Numba's type for a SIMD value."""

    def __init__(self, llvm: ir.VectorType) -> None:
        self.llvm = llvm
        super().__init__(name=f"Vector({llvm.count} x {llvm.element})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


def lanes_of(dtype: np.dtype) -> int:
    """How many elements of `dtype` a vector holds. Kernels ask `lanes(pointer)`."""
    return TARGET.vector_bytes // dtype.itemsize


def element_of(pointer: Any) -> ir.Type:
    """The LLVM type that a pointer type points to."""
    if isinstance(pointer.dtype, types.Float):
        return ir.FloatType() if pointer.dtype.bitwidth == 32 else ir.DoubleType()
    return ir.IntType(getattr(pointer.dtype, "bitwidth", 8))


def _natural(pointer: Any) -> ir.VectorType:
    return ir.VectorType(element_of(pointer), 8 * TARGET.vector_bytes // pointer.dtype.bitwidth)


def _first_vector(kinds: Any) -> ir.VectorType | None:
    found = [kind.llvm if isinstance(kind, VectorType) else _first_vector(kind) for kind in kinds if _holds(kind)]
    return min(
        filter(None, found), key=lambda v: (isinstance(v.element, ir.IntType), str(v.element) == "i1"), default=None
    )


def _holds(kind: Any) -> bool:
    return isinstance(kind, VectorType | types.BaseTuple)


def _as_lanes(context: Any, builder: ir.IRBuilder, kind: Any, value: Any, model: ir.VectorType) -> Any:
    if isinstance(kind, VectorType):
        return Lanes(builder, value)
    if isinstance(kind, types.BaseTuple):
        items = cgutils.unpack_tuple(builder, value, len(kind))
        return tuple(_as_lanes(context, builder, *pair, model) for pair in zip(kind, items, strict=True))
    wide = types.float64 if isinstance(kind, types.Float) else types.int64
    lanes = Lanes.splat(builder, context.cast(builder, value, kind, wide), model.count)
    return lanes if str(model.element) == "i1" else lanes.to(model.element)


def _stand_in(builder: ir.IRBuilder, kind: Any, model: ir.VectorType) -> Any:
    if isinstance(kind, types.BaseTuple):
        return tuple(_stand_in(builder, item, model) for item in kind)
    return Lanes(builder, (kind.llvm if isinstance(kind, VectorType) else model)(None))


def _type_of(result: Any) -> Any:
    if isinstance(result, Lanes):
        return VectorType(result.value.type)
    if isinstance(result, tuple):
        return types.BaseTuple.from_types([_type_of(item) for item in result])
    return types.float32 if result.type == ir.FloatType() else types.float64


def _value_of(context: Any, builder: ir.IRBuilder, result: Any) -> Any:
    if isinstance(result, tuple):
        return context.make_tuple(builder, _type_of(result), [_value_of(context, builder, item) for item in result])
    return result.value if isinstance(result, Lanes) else result


def _teach_numba(symbol: Callable, function: Callable, arity: int, *patterns: tuple) -> None:
    """Make calls of `symbol` on vectors emit what `function` does to Lanes."""

    def result_type(*kinds: Any) -> Any:
        model = _first_vector(kinds)
        if model is None or (symbol is not function and any(isinstance(kind, types.BaseTuple) for kind in kinds)):
            return None
        trial = ir.IRBuilder(ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "f").append_basic_block())
        return _type_of(function(*(_stand_in(trial, kind, model) for kind in kinds)))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> ir.Value:
        model = _first_vector(signature.args)
        inputs = [_as_lanes(context, builder, *pair, model) for pair in zip(signature.args, args, strict=True)]
        return _value_of(context, builder, function(*inputs))

    parameters = [inspect.Parameter(f"x{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(arity)]
    result_type.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    type_callable(symbol)(lambda context: result_type)
    for pattern in patterns:
        lower_builtin(symbol, *pattern)(emit)


def lanewise(function: Callable) -> Callable:
    """Let kernels call a function of vectors, scalars and tuples of them, which returns vectors or tuples of them.

    It runs as plain Python while the kernel compiles, so its loops unroll and it costs Numba no type inference.
    At least one argument is a vector; scalars arrive as vectors of the first float vector's type.
    """
    arity = function.__code__.co_argcount
    _teach_numba(function, function, arity, (types.Any,) * arity)
    return function


for _name in ("add", "sub", "mul", "truediv", "and_", "or_", "lt", "le", "gt", "ge", "eq", "ne"):
    _plain = getattr(operator, _name)
    for _symbol in {_plain, getattr(operator, "i" + _name.rstrip("_"), _plain)}:
        _teach_numba(
            _symbol, _plain, 2, (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)
        )
for _symbol in (operator.neg, operator.invert, abs):
    _teach_numba(_symbol, lambda x, apply=_symbol: apply(x), 1, (VectorType,))


@intrinsic
def lanes(typing: Any, pointer: types.Type) -> tuple:
    """How many of a pointer's elements a vector holds: a compile-time constant."""
    return types.int64(pointer), lambda *_: INT64(_natural(pointer).count)


@intrinsic
def splat(typing: Any, pointer: types.Type, scalar: types.Type) -> tuple:
    """`scalar` in every lane, typed as a load from `pointer` would be."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> ir.Value:
        return _as_lanes(context, builder, signature.args[1], args[1], _natural(pointer)).value

    return VectorType(_natural(pointer))(pointer, scalar), emit


def _partly(builder: ir.IRBuilder, count: Any, width: int, access: Callable) -> None:
    """Emit `access(mask)` for the first `count` lanes. Without mask registers, whole vectors skip the mask."""
    if count.type != INT64:
        access(None)
    elif TARGET.has_mask_registers:
        access(first_lanes(builder, count, width))
    else:
        with builder.if_else(builder.icmp_signed(">=", count, INT64(width)), likely=True) as (whole, tail):
            with whole:
                access(None)
            with tail:
                access(first_lanes(builder, count, width))


def _count_type(count: Any) -> Any:
    return types.int64 if isinstance(count, types.Integer) else types.none


def _emit_load(builder: ir.IRBuilder, pointer: Any, count: Any, vector: ir.VectorType) -> Lanes:
    slot = cgutils.alloca_once(builder, vector)

    def access(mask: Lanes | None) -> None:
        builder.store(read(builder, pointer, vector.element, vector.count, mask).value, slot)

    _partly(builder, count, vector.count, access)
    return Lanes(builder, builder.load(slot))


@intrinsic
def load(typing: Any, pointer: types.Type, count: types.Type = None) -> tuple:
    """The vector at `pointer`. Lanes from `count` on are zero and are not read."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> ir.Value:
        return _emit_load(builder, args[0], args[1], _natural(pointer)).value

    return VectorType(_natural(pointer))(pointer, _count_type(count)), emit


@intrinsic
def load_like(typing: Any, pointer: types.Type, model: types.Type, count: types.Type = None) -> tuple:
    """`load` of as many lanes as pointer `model` has, for an operand of another dtype. Bools become truth values."""
    stored = ir.VectorType(element_of(pointer), _natural(model).count)
    element = ir.IntType(1) if pointer.dtype == types.boolean else stored.element

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> ir.Value:
        return _emit_load(builder, args[0], args[2], stored).to(element).value

    return VectorType(ir.VectorType(element, stored.count))(pointer, model, _count_type(count)), emit


@intrinsic
def store(typing: Any, pointer: types.Type, vector: types.Type, count: types.Type = None) -> tuple:
    """Write the first `count` lanes (default: all), converted to the pointer's dtype."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> None:
        values = Lanes(builder, args[1]).to(element_of(pointer))
        _partly(builder, args[2], values.count, lambda mask: write(args[0], values, mask))

    return types.void(pointer, vector, _count_type(count)), emit


@intrinsic
def load_each(typing: Any, pointer: types.Type, offsets: types.Type, count: types.Type) -> tuple:
    """The tuple of `load(pointer + offset, count)`, for a tuple of offsets."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> ir.Value:
        sources = [builder.gep(args[0], [offset]) for offset in cgutils.unpack_tuple(builder, args[1])]
        return _value_of(context, builder, tuple(_emit_load(builder, at, args[2], _natural(pointer)) for at in sources))

    return types.UniTuple(VectorType(_natural(pointer)), len(offsets))(pointer, offsets, types.int64), emit


@intrinsic
def store_each(typing: Any, pointer: types.Type, offsets: types.Type, vectors: types.Type, count: types.Type) -> tuple:
    """`store(pointer + offset, vector, count)` for each pair from two tuples."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> None:
        def access(mask: Lanes | None) -> None:
            for offset, value in zip(*(cgutils.unpack_tuple(builder, items) for items in args[1:3]), strict=True):
                write(builder.gep(args[0], [offset]), Lanes(builder, value), mask)

        _partly(builder, args[3], _natural(pointer).count, access)

    return types.void(pointer, offsets, vectors, types.int64), emit


def _emit_prefetch(builder: ir.IRBuilder, pointer: Any, offset: Any) -> None:
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))


@intrinsic
def prefetch_each(typing: Any, pointer: types.Type, offsets: types.Type) -> tuple:
    """Start moving `pointer + offset` into the L2 cache, for a tuple of offsets. Any address is harmless."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> None:
        for offset in cgutils.unpack_tuple(builder, args[1]):
            _emit_prefetch(builder, args[0], offset)

    return types.void(pointer, offsets), emit


@intrinsic
def prefetch_ahead(typing: Any, pointer: types.Type) -> tuple:
    """Prefetch what a loop that streams forward through memory from `pointer` will soon read or write."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> None:
        _emit_prefetch(builder, args[0], INT64(PREFETCHED_ELEMENTS))

    return types.void(pointer), emit


@intrinsic
def in_range(typing: Any, pointer: types.Type, count: types.Type) -> tuple:
    """True in the lanes that `load(pointer, count)` reads."""
    width = _natural(pointer).count

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> ir.Value:
        return first_lanes(builder, args[1], width).value

    return VectorType(ir.VectorType(ir.IntType(1), width))(pointer, types.int64), emit


@lanewise
def widen(x: Vector) -> Vector:
    """The same lanes in float64, for sums."""
    return x.to(ir.DoubleType())


@lanewise
def cast_like(x: Vector, model: Vector) -> Vector:
    """The lanes of `x` in the type of `model`."""
    return model.like(x)


def fold(x: Vector, combine: Callable) -> Any:
    """Inside a lanewise function: combine the lanes pairwise into one float scalar."""
    while x.count > 1:
        half = x.count // 2
        x = combine(x.shuffle(x, list(range(half))), x.shuffle(x, list(range(half, x.count))))
    return x.builder.extract_element(x.value, INT32(0))


@lanewise
def first_lane(x: Vector) -> Any:
    """Lane 0, as a scalar."""
    return x.builder.extract_element(x.value, INT32(0))


@lanewise
def total(x: Vector) -> Any:
    """The sum of the lanes."""
    return fold(x, operator.add)

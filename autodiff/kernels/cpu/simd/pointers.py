"""Typed pointers for kernels: `p[i]` reads and writes, `p + i` moves. They compile far faster than arrays."""

import operator
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from autodiff.kernels.cpu.simd.codegen import INT64

# For annotations: Numba gives these their real types when it compiles a kernel.
Pointer: TypeAlias = Any


class PointerType(types.CPointer):
    """Numba's type for a pointer that kernels may move."""

    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


register_model(PointerType)(models.PointerModel)


def pointer_to(dtype: Any) -> PointerType:
    """The type of a pointer to a NumPy dtype."""
    return PointerType(from_dtype(np.dtype(dtype)))


def _define_move(symbol: Any, direction: int) -> None:
    @type_callable(symbol)
    def _type(context: Any) -> Any:
        return lambda p, i: p if isinstance(p, PointerType) and isinstance(i, types.Integer) else None

    @lower_builtin(symbol, PointerType, types.Integer)
    def _emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        distance = context.cast(builder, args[1], signature.args[1], types.int64)
        return builder.gep(args[0], [builder.mul(distance, INT64(direction))])


for _symbol, _direction in {operator.add: 1, operator.iadd: 1, operator.sub: -1, operator.isub: -1}.items():
    _define_move(_symbol, _direction)


@intrinsic
def at_address(typing: Any, address: types.Type, dtype: types.Type) -> tuple:
    """An integer address as a pointer to `dtype`, such as np.float32."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return PointerType(dtype.dtype)(types.int64, dtype), emit


@intrinsic
def address_of(typing: Any, pointer: types.Type) -> tuple:
    """A pointer as an integer: 0 for an operand that is absent."""
    return types.int64(pointer), lambda context, builder, signature, args: builder.ptrtoint(args[0], INT64)


@intrinsic
def null(typing: Any, pointer: types.Type) -> tuple:
    """A pointer to nothing, of the same type as `pointer`."""
    return pointer(pointer), lambda context, builder, signature, args: args[0].type(None)


@intrinsic
def call(typing: Any, address: types.Type, *args: types.Type) -> tuple:
    """call(address, *args) runs a compiled routine whose parameters are pointers and 64-bit integers."""
    given = types.StarArgTuple.from_types([types.unliteral(arg) for arg in args])

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> None:
        values = [builder.extract_value(args[1], i) for i in range(len(given))]
        values = [
            value if isinstance(kind, PointerType) else context.cast(builder, value, kind, types.int64)
            for value, kind in zip(values, given, strict=True)
        ]
        function = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

    return types.void(types.int64, given), emit


@intrinsic
def keep_rolled(typing: Any) -> tuple:
    """Stop LLVM from unrolling the loop around this call. It emits nothing; unrolling slows loops of few turns."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.void(), emit

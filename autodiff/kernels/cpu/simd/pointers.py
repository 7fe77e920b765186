"""Typed pointers for kernels: `p[i]` reads and writes, `p + i` moves. They compile far faster than arrays."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from autodiff.kernels.cpu.simd.codegen import INT32, INT64, call_llvm
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, emitter

# For annotations: Numba gives these their real types when it compiles a kernel.
Pointer: TypeAlias = Any


@emitter
def at_address(builder: Builder, address: Int | Address, dtype: type[np.generic]) -> Address:
    """An integer address, or another pointer, as a pointer to `dtype`, such as np.float32."""
    return Address(builder, address.value, dtype)


@emitter
def typed_like(builder: Builder, pointer: Address, model: Address) -> Address:
    """The same address, with the type of `model`."""
    return Address(builder, pointer.value, model.dtype)


@emitter
def address_of(builder: Builder, pointer: Address) -> Int:
    """A pointer as an integer: 0 for an operand that is absent."""
    return Int(builder, builder.ptrtoint(pointer.value, INT64))


@emitter
def null(builder: Builder, pointer: Address) -> Address:
    """A pointer to nothing, of the same type as `pointer`."""
    return Address(builder, pointer.value.type(None), pointer.dtype)


def _call(builder: Builder, result: ir.Type, address: Int, args: tuple) -> ir.Value:
    function = ir.FunctionType(result, [arg.value.type for arg in args])
    return builder.call(builder.inttoptr(address.value, function.as_pointer()), [arg.value for arg in args])


@emitter
def call(builder: Builder, address: Int, *args: Address | Int) -> None:
    """Run a compiled routine whose parameters are pointers and 64-bit integers."""
    _call(builder, ir.VoidType(), address, args)


@emitter
def ask(builder: Builder, address: Int, *args: Address | Int) -> Int:
    """`call`, for a routine that gives an integer."""
    return Int(builder, _call(builder, INT64, address, args))


def c_function(name: str, result: str, *parameters: str) -> Callable:
    """A function of this process, for kernels to call. Its types are "void", "int32" or "int64", as for a pointer."""

    @emitter
    def external(builder: Builder, *args: Int) -> Int | None:
        kinds = {"void": ir.VoidType(), "int32": INT32, "int64": INT64}
        given = [builder.trunc(arg.value, kinds[kind]) for arg, kind in zip(args, parameters, strict=True)]
        returned = call_llvm(builder, name, kinds[result], *given)
        return None if result == "void" else Int(builder, builder.sext(returned, INT64))

    return external


@emitter
def keep_rolled(builder: Builder) -> None:
    """Stop LLVM from unrolling the loop around this call. It emits nothing; unrolling slows loops of few turns."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

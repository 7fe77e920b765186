"""Emitters: Python functions that run while a kernel compiles, and emit LLVM instructions in its place.

An emitter takes the builder, and then the arguments of the call: `Int` for integers and truth values, `Address` for
pointers, `Lanes` for vectors, LLVM's own values for floats, and tuples, functions and None as they are. It returns any
of those. A parameter annotated `int` takes a constant.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from autodiff.dtypes import NARROW_FLOATS
from autodiff.kernels.cpu.simd.codegen import BIT, INT32, INT64, Lanes, Mask, call_llvm, read, write
from autodiff.kernels.cpu.simd.halves import rounded, widened
from autodiff.kernels.cpu.simd.target import TARGET
from autodiff.kernels.formula import COMPARISONS

Builder: TypeAlias = ir.IRBuilder


def emitter(function: Callable) -> Any:
    """Let kernels call `function`, without its first argument. It may also be launched as a kernel itself."""
    vars(function)["emit"] = function
    return function


class Int:
    """An int64, or the truth value of a comparison. The other operand of an operator may be a Python int.

    Arithmetic must not overflow, and `//` rounds towards zero.
    """

    def __init__(self, builder: Builder, value: ir.Value | int) -> None:
        self.builder, self.value = builder, INT64(value) if isinstance(value, int) else value

    def like(self, other: "Int | int") -> "Int":
        return other if isinstance(other, Int) else Int(self.builder, other)

    def pick(self, if_true: "Int | int", if_false: "Int | int") -> "Int":
        """One of two numbers, by this truth value."""
        return Int(self.builder, self.builder.select(self.value, self.like(if_true).value, self.like(if_false).value))

    def at_most(self, limit: "Int | int") -> "Int":
        return Int(self.builder, call_llvm(self.builder, "llvm.smin.i64", INT64, self.value, self.like(limit).value))

    __add__: Callable[..., "Int"]
    __sub__: Callable[..., "Int"]
    __mul__: Callable[..., "Int"]
    __floordiv__: Callable[..., "Int"]
    __mod__: Callable[..., "Int"]
    __or__: Callable[..., "Int"]
    __lt__: Callable[..., "Int"]
    __gt__: Callable[..., "Int"]
    __eq__: Callable[..., Any]
    __ne__: Callable[..., Any]


def _define(name: str, instruction: str, *sign: str, **flags: tuple) -> None:
    def emit(x: Int, y: Int | int) -> Int:
        return Int(x.builder, getattr(x.builder, instruction)(*sign, x.value, x.like(y).value, **flags))

    setattr(Int, f"__{name}__", emit)


for _name in ("add", "sub", "mul"):
    _define(_name, _name, flags=("nsw",))
for _name, _instruction in {"floordiv": "sdiv", "mod": "srem", "or": "or_"}.items():
    _define(_name, _instruction)
for _name, _sign in COMPARISONS.items():
    _define(_name, "icmp_signed", _sign)


class Address:
    """A pointer to elements of a dtype. `p + i` moves it, and `p[i]` reads an int64.

    `stored` is the LLVM type of an element in memory, and `element` its type in registers. They differ for 16-bit
    floats, which are read as float32 and rounded as they are written.
    """

    def __init__(self, builder: Builder, value: ir.Value, dtype: Any) -> None:
        self.builder, self.dtype = builder, np.dtype(dtype)
        self.is_narrow, self.lanes = self.dtype in NARROW_FLOATS, lanes_of(self.dtype)
        self.stored = element_of(self.dtype)
        self.element = ir.FloatType() if self.is_narrow else self.stored
        self.value = (builder.inttoptr if value.type == INT64 else builder.bitcast)(value, self.stored.as_pointer())

    def decoded(self, stored: Lanes) -> Lanes:
        """The numbers that lanes from this memory stand for."""
        return widened(stored, self.dtype) if self.is_narrow else stored

    def encoded(self, vector: Lanes) -> Lanes:
        """Numbers of any type, as this memory holds them."""
        return rounded(vector.to(self.element), self.dtype) if self.is_narrow else vector.to(self.element)

    def read(self, lanes: int, mask: Mask | None = None) -> Lanes:
        """Load so many numbers. Lanes outside `mask` are zero."""
        return self.decoded(read(self.builder, self.value, self.stored, lanes, mask))

    def write(self, vector: Lanes, mask: Mask | None = None) -> None:
        """Store numbers, or those that are in `mask`."""
        write(self.value, self.encoded(vector), mask)

    def get(self) -> ir.Value:
        """Load one number."""
        if not self.is_narrow:
            return self.builder.load(self.value)
        return self.builder.extract_element(self.read(1).value, INT32(0))

    def set(self, number: ir.Value) -> None:
        """Store one number of any type."""
        self.write(Lanes.splat(self.builder, number, 1))

    def __add__(self, offset: Int | int) -> "Address":
        distance = offset.value if isinstance(offset, Int) else INT64(offset)
        return Address(self.builder, self.builder.gep(self.value, [distance]), self.dtype)

    def __getitem__(self, index: Int | int) -> Int:
        return Int(self.builder, self.builder.load((self + index).value))


def lanes_of(dtype: np.dtype) -> int:
    """How many elements of `dtype` a vector holds; of 16-bit floats, as many as of float32. Kernels ask `lanes`."""
    return TARGET.vector_bytes // (4 if dtype in NARROW_FLOATS else dtype.itemsize)


def element_of(dtype: np.dtype) -> ir.Type:
    """The LLVM type in which a dtype is stored."""
    return {np.float32: ir.FloatType(), np.float64: ir.DoubleType()}.get(dtype.type) or ir.IntType(8 * dtype.itemsize)


def cell(builder: Builder, kind: ir.Type, value: ir.Value | None = None) -> ir.Value:
    """The place of a variable, which LLVM will keep in a register. It is set to `value` here."""
    with builder.goto_entry_block():
        builder.position_at_start(builder.block)
        place = builder.alloca(kind)
    if value is not None:
        builder.store(value, place)
    return place


class Variable:
    """An `Int` or an `Address` that a loop changes."""

    def __init__(self, start: Any) -> None:
        self.start, self.place = start, cell(start.builder, start.value.type, start.value)

    def get(self) -> Any:
        builder, value = self.start.builder, self.start.builder.load(self.place)
        return Int(builder, value) if isinstance(self.start, Int) else Address(builder, value, self.start.dtype)

    def set(self, new: Int | Address) -> None:
        new.builder.store(new.value, self.place)


@contextlib.contextmanager
def while_loop(builder: Builder, condition: Callable[[], Int]) -> Iterator[None]:
    """Emit the block as the body of a loop."""
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    holds = condition().value
    assert holds.type == BIT
    builder.cbranch(holds, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


@contextlib.contextmanager
def for_range(start: Int | int, stop: Int, step: Int | int = 1) -> Iterator[Int]:
    """Emit the block as the body of a loop over `range(start, stop, step)`, with a positive step."""
    counter = Variable(stop.like(start))
    with while_loop(stop.builder, lambda: counter.get() < stop):
        index = counter.get()
        yield index
        counter.set(index + step)

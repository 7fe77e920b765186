"""Explicit vectors for kernels: loads, stores, operators, and `lanewise` to make more.

`load(p, count)` and `store(p, v, count)` touch only the first `count` lanes, so one loop serves body and tail:

    for i in range(0, n, lanes(x)):
        store(y + i, load(x + i, n - i) * 2, n - i)

Scalars take the type of the vector beside them, so a literal never widens float32. A pointer to 16-bit
floats loads float32, and a store to it rounds.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from autodiff.kernels.cpu.simd.codegen import BIT, INT32, Lanes, Mask, call_llvm, first_lanes, read, write
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, Variable, cell, emitter, for_range, while_loop
from autodiff.kernels.cpu.simd.emitters import lanes_of as lanes_of
from autodiff.kernels.cpu.simd.target import TARGET
from autodiff.kernels.tuning import PREFETCHED_ELEMENTS

# For annotations: `Lanes` while a lanewise function is being emitted, a SIMD register when a kernel runs.
Vector: TypeAlias = Any


def _vectors_in(values: tuple) -> Iterator[Lanes]:
    for value in values:
        if isinstance(value, tuple):
            yield from _vectors_in(value)
        elif isinstance(value, Lanes):
            yield value


def _as_lanes(builder: Builder, value: Any, element: ir.Type, count: int) -> Any:
    if isinstance(value, Lanes):
        return value
    if isinstance(value, tuple):
        return tuple(_as_lanes(builder, item, element, count) for item in value)
    lanes = Lanes.splat(builder, value.value if isinstance(value, Int) else value, count)
    return lanes if element == BIT else lanes.to(element)


def lanewise(function: Callable) -> Callable:
    """Let kernels call a function of vectors, scalars and tuples of them, which returns vectors or tuples of them.

    It runs as plain Python while the kernel compiles, so its loops unroll and it costs Numba no type inference.
    At least one argument is a vector; scalars arrive as vectors of the first float vector's type.
    """

    def emit(builder: Builder, *args: Any) -> Any:
        model = min(_vectors_in(args), key=lambda vector: (not vector.is_float, vector.element == BIT))
        return function(*_as_lanes(builder, args, model.element, model.count))

    vars(function)["emit"] = emit
    return function


@emitter
def lanes(builder: Builder, pointer: Address) -> Int:
    """How many of a pointer's elements a vector holds: a compile-time constant."""
    return Int(builder, pointer.lanes)


@emitter
def is_narrow(builder: Builder, pointer: Address) -> Int:
    """Whether a store to `pointer` rounds to 16 bits: a compile-time constant."""
    return Int(builder, BIT(pointer.is_narrow))


@emitter
def splat(builder: Builder, pointer: Address, scalar: Int | ir.Value) -> Lanes:
    """`scalar` in every lane, typed as a load from `pointer` would be."""
    return _as_lanes(builder, scalar, pointer.element, pointer.lanes)


def _partly(builder: Builder, count: Int | None, width: int, access: Callable) -> None:
    """Emit `access(mask)` for the first `count` lanes. Without mask registers, whole vectors skip the mask."""
    if count is None:
        access(None)
    elif TARGET.has_mask_registers:
        access(first_lanes(builder, count.value, width))
    else:
        with builder.if_else((count > width - 1).value, likely=True) as (whole, tail):
            with whole:
                access(None)
            with tail:
                access(first_lanes(builder, count.value, width))


def _load(builder: Builder, pointer: Address, width: int, count: Int | None) -> Lanes:
    slot = cell(builder, ir.VectorType(pointer.stored, width))

    def access(mask: Mask | None) -> None:
        builder.store(read(builder, pointer.value, pointer.stored, width, mask).value, slot)

    _partly(builder, count, width, access)
    return pointer.decoded(Lanes(builder, builder.load(slot)))


@emitter
def load(builder: Builder, pointer: Address, count: Int | None = None) -> Lanes:
    """The vector at `pointer`. Lanes from `count` on are zero and are not read."""
    return _load(builder, pointer, pointer.lanes, count)


@emitter
def load_like(builder: Builder, pointer: Address, model: Address, count: Int | None = None) -> Lanes:
    """`load` of as many lanes as pointer `model` has, for an operand of another dtype. Bools become truth values."""
    return _load(builder, pointer, model.lanes, count).to(BIT if pointer.dtype == bool else pointer.element)


@emitter
def store(builder: Builder, pointer: Address, vector: Lanes, count: Int | None = None) -> None:
    """Write the first `count` lanes (default: all), converted to the pointer's dtype."""
    values = pointer.encoded(vector)
    _partly(builder, count, values.count, lambda mask: write(pointer.value, values, mask))


@emitter
def load_each(builder: Builder, pointer: Address, offsets: tuple, count: Int) -> tuple:
    """The tuple of `load(pointer + offset, count)`, for a tuple of offsets."""
    return tuple(load(builder, pointer + offset, count) for offset in offsets)


@emitter
def store_each(builder: Builder, pointer: Address, offsets: tuple, vectors: tuple, count: Int) -> None:
    """`store(pointer + offset, vector, count)` for each pair from two tuples."""
    values = [pointer.encoded(vector) for vector in vectors]

    def access(mask: Mask | None) -> None:
        for offset, vector in zip(offsets, values, strict=True):
            write((pointer + offset).value, vector, mask)

    _partly(builder, count, pointer.lanes, access)


def map_vectors(start: Int, stop: Int, step: int, get: Callable, compute: Callable, put: Callable) -> None:
    """Emit a loop of `put(at, count, compute(get(at, count)))` over `range(start, stop, step)`. `get` lists vectors.

    Without masked moves, an inner loop takes whole vectors, with a count of None. The last vector enters that loop
    after its loads and leaves before its stores, so `compute` is still emitted only once.
    """
    builder = stop.builder
    if TARGET.has_masked_moves:
        with for_range(start, stop, step) as at:
            put(at, stop - at, compute(get(at, stop - at)))
        return
    position = Variable(start)
    with while_loop(builder, lambda: position.get() < stop):
        at = position.get()
        places = [cell(builder, vector.value.type, vector.value) for vector in get(at, stop - at)]
        builder.branch(inner := builder.append_basic_block())
        builder.position_at_end(inner)
        at, results = position.get(), compute([Lanes(builder, builder.load(place)) for place in places])
        position.set(at + step)
        with builder.if_then((at < stop - (2 * step - 1)).value):
            put(at, None, results)
            for place, vector in zip(places, get(at + step, None), strict=True):
                builder.store(vector.value, place)
            builder.branch(inner)
        put(at, stop - at, results)


@emitter
def prefetch_each(builder: Builder, pointer: Address, offsets: tuple) -> None:
    """Start moving `pointer + offset` into the L2 cache, for a tuple of offsets. Any address is harmless."""
    for offset in offsets:
        address = Address(builder, (pointer + offset).value, np.uint8).value
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))


@emitter
def prefetch_ahead(builder: Builder, pointer: Address) -> None:
    """Prefetch what a loop that streams forward through memory from `pointer` will soon read or write."""
    prefetch_each(builder, pointer, (PREFETCHED_ELEMENTS,))


@emitter
def in_range(builder: Builder, pointer: Address, count: Int) -> Lanes:
    """True in the lanes that `load(pointer, count)` reads."""
    return first_lanes(builder, count.value, pointer.lanes)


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

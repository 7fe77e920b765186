"""Operands as the matrix tile reads them.

A product has a precision: the dtype to which its operands are rounded, if they are wider. It packs them as
`packed_dtype(precision)`. That is `PAIR` where the CPU multiplies pairs of bfloat16, and else float32 or
float64. An odd depth ends in a pair whose second half is 0.
"""

import contextlib
import math

import numpy as np

from autodiff.dtypes import FALLBACK, NARROW_FLOATS, bfloat16
from autodiff.kernels import tuning
from autodiff.kernels.cpu.loops.copying import add_copy, axes_table, copy_blocks, copy_routine
from autodiff.kernels.cpu.runtime import Buffer, Plan, routine
from autodiff.kernels.cpu.simd import keep_rolled, load, load_like, store
from autodiff.kernels.cpu.simd.codegen import Lanes, transposed
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, emitter, for_range
from autodiff.kernels.cpu.simd.halves import rounded, widened
from autodiff.kernels.cpu.simd.pairs import PAIR, as_pairs, neighbours, zipped
from autodiff.kernels.cpu.simd.target import TARGET
from autodiff.kernels.sizes import greatest, least


def packed_dtype(precision: np.dtype) -> np.dtype:
    """What the tile multiplies, in a product of this precision."""
    return PAIR if precision == bfloat16 and TARGET.has_bfloat16 else FALLBACK[precision]


def depth_step_of(dtype: np.dtype) -> int:
    """How much of the depth one element holds. Kernels ask `depth_step(pointer)`."""
    return 2 if dtype == PAIR else 1


@emitter
def depth_step(builder: Builder, pointer: Address) -> Int:
    """`depth_step_of` a pointer's dtype: a compile-time constant."""
    return Int(builder, depth_step_of(pointer.dtype))


@emitter
def packed_depth(builder: Builder, pointer: Address, k: Int) -> Int:
    """How many of a pointer's elements hold a depth of k."""
    step = depth_step_of(pointer.dtype)
    return (k + (step - 1)) // step


def needs_rounding(dtype: np.dtype, precision: np.dtype) -> bool:
    """Whether an operand of this dtype holds numbers that the precision lacks."""
    return precision in NARROW_FLOATS and dtype != precision


def is_readable(a: Buffer, precision: np.dtype) -> bool:
    """Whether the tile can take these matrices for A as they lie. Pairs need adjacent numbers, and no odd ones left."""
    if packed_dtype(precision) == PAIR:
        return a.dtype == precision and a.strides[-1] == 1 and a.strides[-2] % 2 + a.shape[-1] % 2 == 0
    return a.dtype == precision and precision not in NARROW_FLOATS


def _half(at: Address, count: Int | None) -> Lanes:
    """Half of what a vector of pairs holds: float32, or the bits of bfloat16."""
    return load_like(at.builder, Address(at.builder, at.value, np.uint16) if at.is_narrow else at, at, count)


def load_packed(at: Address, count: Int | None, precision: np.dtype) -> Lanes:
    """Emit the load of a vector of `packed_dtype` from adjacent numbers, of which `count` are left. The rest are 0."""
    if packed_dtype(precision) == PAIR and at.is_narrow:
        return as_pairs(load(at.builder, Address(at.builder, at.value, np.uint16), count))
    if packed_dtype(precision) == PAIR:
        return neighbours(_half(at, count), _half(at + at.lanes, count and count - at.lanes))
    values = load(at.builder, at, count)
    return widened(rounded(values, precision), precision) if needs_rounding(at.dtype, precision) else values


@emitter
def pack_matrix(
    builder: Builder,
    source: Address,
    row: Int,
    column: Int,
    target: Address,
    target_row: Int,
    m: Int,
    n: Int,
    precision: np.dtype,
    depth_axis: int,
) -> None:
    """`copy_matrix` into `packed_dtype`, from (m, n) numbers that are adjacent along one axis or the other.

    Pairs form along `depth_axis`, 0 or 1, which is then half as long in the target.
    """
    steps, count = [depth_step_of(target.dtype) if axis == depth_axis else 1 for axis in range(2)], target.lanes
    height, width = ((size + (step - 1)) // step for size, step in zip((m, n), steps, strict=True))
    # The target's rows, and its columns, that need no mask.
    full_rows, full_columns = m // steps[0], n // (steps[1] * count) * count

    def vector(axis: int, line: Int, at: Int, is_edge: bool) -> Lanes:
        """The target's elements from `at` on, in a line along `axis`."""
        pitch, lines, length = (row, m, n) if axis else (column, n, m)
        line, at = line * steps[1 - axis], at * steps[axis]
        start, left = source + (line * pitch + at), length - at if is_edge else None
        if steps[1 - axis] == 1:
            return load_packed(start, left, precision)
        return zipped(_half(start, left), _half(start + pitch, left and (line + 1 < lines).pick(left, 0)))

    def put(i: Int, j: Int, values: Lanes, is_edge: bool) -> None:
        store(builder, target + (i * target_row + j), values, width - j if is_edge else None)

    def square(i: Int, j: Int, is_edge: bool) -> None:
        # Lines past the last repeat it.
        lines = [(j + line).at_most(width - 1) if is_edge else j + line for line in range(count)]
        for number, values in enumerate(transposed([vector(0, line, i, is_edge) for line in lines])):
            with builder.if_then((i + number < height).value) if is_edge else contextlib.nullcontext():
                put(i + number, j, values, is_edge)

    with builder.if_else(((row != 1) | (column == 1)).value) as (straight, crosswise):
        with straight:
            with for_range(0, full_rows) as i, for_range(0, full_columns, count) as j:
                keep_rolled(builder)
                put(i, j, vector(1, i, j, False), False)
            with (
                for_range((full_columns < width).pick(0, full_rows), height) as i,
                for_range((i < full_rows).pick(full_columns, 0), width, count) as j,
            ):
                keep_rolled(builder)
                put(i, j, vector(1, i, j, True), True)
        with (
            crosswise,
            for_range(0, width, count) as j,
            for_range(0, height, count) as i,
            builder.if_else(((i + count > full_rows) | (j + count > full_columns)).value) as (edge, inside),
        ):
            with edge:
                square(i, j, True)
            with inside:
                square(i, j, False)


def _only_copies(dtype: np.dtype, precision: np.dtype) -> bool:
    return packed_dtype(precision) != PAIR and not needs_rounding(dtype, precision)


def pack_routine(dtype: np.dtype, precision: np.dtype, depth_axis: int) -> int:
    """The address of `pack_matrix` for a source of this dtype, or of `copy_matrix` where that does the same."""
    packed = packed_dtype(precision)
    if _only_copies(dtype, precision):
        return copy_routine(dtype, packed)
    constants = precision, depth_axis if packed == PAIR else 0
    return routine(pack_matrix, dtype, int, int, packed, int, int, int, constants=constants)


def packable(plan: Plan, matrices: Buffer, precision: np.dtype) -> Buffer:
    """`matrices` if `pack_routine` can read them, or else a copy that it can."""
    (m, n), (row, column) = matrices.shape[-2:], matrices.strides[-2:]
    if _only_copies(matrices.dtype, precision) or column == 1 or n == 1 or (row == 1 and m > 1):
        return matrices
    copy = plan.scratch(matrices.shape, matrices.dtype)
    add_copy(plan, copy, matrices)
    return copy


def add_packing(plan: Plan, target: Buffer, source: Buffer, precision: np.dtype, depth_axis: int) -> None:
    """Add to a plan `pack_matrix` for each of a stack of matrices. The rows of the target are contiguous."""
    if _only_copies(source.dtype, precision):
        add_copy(plan, target, source, tuning.PACKING_WORK)
    elif target.size:
        (*stack, m, n), source = source.shape, packable(plan, source, precision)
        # Blocks span the depth, along which source and target count differently.
        depth, other = (n, m) if depth_axis else (m, n)
        length = least(other, 64 * greatest(1, tuning.ELEMENTS_PER_PART // (64 * depth)))
        sizes = math.prod(stack), m, n, *((length, n) if depth_axis else (m, length))
        parts = plan.parts(tuning.PACKING_WORK * source.size, most=sizes[0] * -(-other // length))
        pack, axes = (
            pack_routine(source.dtype, precision, depth_axis),
            axes_table(plan, (source, target), range(len(stack))),
        )
        plan.launch(copy_blocks, parts, pack, source, target, axes, sizes, (*source.strides[-2:], target.strides[-2]))


def packed_shape(shape: tuple[int, ...], axis: int, precision: np.dtype) -> tuple[int, ...]:
    """The shape of an operand once it is packed, with its depth along `axis`."""
    step = depth_step_of(packed_dtype(precision))
    return *shape[:axis], -(-shape[axis] // step), *shape[axis + 1 :]


def add_panels(plan: Plan, panels: Buffer, matrices: Buffer, precision: np.dtype, depth_axes: int = 1) -> None:
    """Add to a plan the packing of (..., *depth, n) into (..., panels, *depth, width). Pairs form along depth[0]."""
    at, n, width = matrices.ndim - 1 - depth_axes, matrices.shape[-1], panels.shape[-1]
    strides = *matrices.strides[:at], width * matrices.strides[-1], *matrices.strides[at:]
    order = *range(at + 1), *range(at + 2, panels.ndim - 1), at + 1, panels.ndim - 1
    for first, count, columns in ((0, n // width, width), (n // width, 1, n % width)):
        source = matrices.view(
            (*matrices.shape[:at], count, *matrices.shape[at:-1], columns), strides, first * strides[at]
        )
        target = panels.narrow(at, first, count).narrow(panels.ndim - 1, 0, columns)
        add_packing(plan, target.permute(*order), source.permute(*order), precision, 0)


def packed_panels(
    plan: Plan, matrices: Buffer, width: int, depth_axes: int = 1, precision: np.dtype | None = None
) -> Buffer:
    """`add_panels` into scratch space, for parts to share. By default the precision is that of the matrices."""
    at, precision = matrices.ndim - 1 - depth_axes, matrices.dtype if precision is None else precision
    *shape, n = packed_shape(matrices.shape, at, precision)
    panels = plan.scratch((*shape[:at], -(-n // width), *shape[at:], width), packed_dtype(precision))
    add_panels(plan, panels, matrices, precision, depth_axes)
    return panels

"""Strided copies: changes of layout, and packing for the matrix tile."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from autodiff.kernels.buffers import channels_last
from autodiff.kernels.cpu.runtime import Plan, helper, kernel, routine, share
from autodiff.kernels.cpu.simd import Pointer, address_of, call, keep_rolled, lanes, load, splat, store
from autodiff.kernels.cpu.simd.codegen import Lanes, Mask, first_lanes, read, transposed, write
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, emitter
from autodiff.kernels.cpu.simd.pointers import c_function
from autodiff.kernels.sizes import greatest, least
from autodiff.kernels.strided import Buffer, merge_axes
from autodiff.kernels.tuning import CLEARED_RUN, LISTED_ELEMENTS, NATIVE_ELEMENTS

# Rows or columns per unit of work: a multiple of every vector width.
_BLOCK = 64


def _cast(stored: Lanes, source: Address, target: Address) -> Lanes:
    """Lanes from one memory, as the other holds them."""
    return stored if source.dtype == target.dtype else target.encoded(source.decoded(stored))


@emitter
def move(builder: Builder, source: Address, target: Address) -> None:
    """target[0] = source[0], without rounding again what has been rounded."""
    write(target.value, _cast(read(builder, source.value, source.stored, 1), source, target))


@emitter
def _transpose(
    builder: Builder, source: Address, source_step: Int, target: Address, target_step: Int, m: Int, n: Int
) -> None:
    """target[i * target_step + j] = source[j * source_step + i], for i < m and j < n, at most a vector each way."""
    count = source.lanes

    def square(m: Int, n: Int, read_mask: Mask | None, write_mask: Mask | None) -> None:
        # Lines past the last repeat it.
        lines = [source + source_step * (n - 1).at_most(j) for j in range(count)]
        rows = [_cast(read(builder, line.value, source.stored, count, read_mask), source, target) for line in lines]
        for i, row in enumerate(transposed(rows)):
            with builder.if_then((m > i).value):
                write((target + target_step * i).value, row, write_mask)

    with builder.if_else((m.at_most(n) > count - 1).value) as (inside, edge):
        with inside:
            square(m.like(count), n.like(count), None, None)
        with edge:
            square(m, n, first_lanes(builder, m.value, count), first_lanes(builder, n.value, count))


_memset = c_function("memset", "int64", "int64", "int32", "int64")


@emitter
def _is_blank(builder: Builder, x: Address) -> Int:
    """Whether every bit of an element is 0."""
    bits = ir.IntType(8 * x.dtype.itemsize)
    return Int(builder, builder.icmp_unsigned("==", builder.load(builder.bitcast(x.value, bits.as_pointer())), bits(0)))


@kernel
def copy_matrix(source: Pointer, row: int, column: int, target: Pointer, target_row: int, m: int, n: int) -> None:
    """target[i * target_row + j] = source[i * row + j * column], for i < m and j < n."""
    step = lanes(source)
    if n == 1:
        for i in range(m):
            move(source + i * row, target + i * target_row)
    elif column == 1:
        for i in range(m):
            for j in range(0, n, step):
                store(target + i * target_row + j, load(source + i * row + j, n - j), n - j)
    elif column == 0 and row == 0 and n >= CLEARED_RUN and _is_blank(source):
        for i in range(m):
            start = address_of(target + i * target_row)
            _memset(start, 0, address_of(target + i * target_row + n) - start)
    elif column == 0:
        for i in range(m):
            for j in range(0, n, step):
                store(target + i * target_row + j, splat(source, source[i * row]), n - j)
    elif row == 1:
        for j in range(0, n, step):
            for i in range(0, m, step):
                _transpose(source + j * column + i, column, target + i * target_row + j, target_row, m - i, n - j)
    else:
        for i in range(m):
            for j in range(n):
                move(source + i * row + j * column, target + i * target_row + j)


def copy_routine(dtype: np.dtype, target: np.dtype | None = None) -> int:
    """The address of `copy_matrix`, for `call`. It may also cast `dtype` to a `target` with as many lanes."""
    return routine(copy_matrix, dtype, int, int, dtype if target is None else target, int, int, int)


@helper
def locate(index: int, axes: Pointer, operand: int, operands: int) -> int:
    """The offset of the `index`th item in one operand. `axes` is a table from `axes_table`."""
    offset = 0
    while index:
        offset += index % axes[0] * axes[1 + operand]
        index //= axes[0]
        axes += 1 + operands
    return offset


def axes_table(plan: Plan, operands: Sequence[Buffer], axes: Sequence[int]) -> Buffer:
    """For `locate`: the size of each of `axes`, last first, followed by each operand's stride along it."""
    return plan.table([[operands[0].shape[axis], *(item.strides[axis] for item in operands)] for axis in axes[::-1]])


@kernel
def copy_blocks(
    part: int, parts: int, copy: int, source: Pointer, target: Pointer, axes: Pointer, sizes: tuple, steps: tuple
) -> None:
    """Copy a stack of matrices, in blocks."""
    (matrices, m, n, block_m, block_n), (row, column, target_row) = sizes, steps
    down, across = (m + block_m - 1) // block_m, (n + block_n - 1) // block_n
    first, stop = share(matrices * down * across, part, parts)
    for block in range(first, stop):
        matrix, i, j = block // (down * across), block // across % down * block_m, block % across * block_n
        start = source + locate(matrix, axes, 0, 2) + i * row + j * column
        end = target + locate(matrix, axes, 1, 2) + i * target_row + j
        call(copy, start, row, column, end, target_row, min(block_m, m - i), min(block_n, n - j))


@helper
def _list_places(places: Pointer, axes: Pointer, count: int) -> None:
    """What `locate` gives for two operands and each of `count` items, but without its divisions."""
    places[0], places[1], known = 0, 0, 1
    while known < count:
        for i in range(known, known * axes[0]):
            keep_rolled()
            places[2 * i], places[2 * i + 1] = places[2 * (i - known)] + axes[1], places[2 * (i - known) + 1] + axes[2]
        known, axes = known * axes[0], axes + 3


@kernel
def _copy_listed(part: int, parts: int, pair: tuple, tables: tuple, sizes: tuple, steps: tuple) -> None:
    """Copy a stack of matrices, each of whose rows is `count` elements along the `inner` axes."""
    (axes, inner, lists), (matrices, rows, count) = tables, sizes
    places, (first, stop) = lists + part * 2 * count, share(matrices * rows, part, parts)
    _list_places(places, inner, count)
    for matrix in range(first // rows, (stop + rows - 1) // rows):
        source, target = pair[0] + locate(matrix, axes, 0, 2), pair[1] + locate(matrix, axes, 1, 2)
        for row in range(max(first - matrix * rows, 0), min(stop - matrix * rows, rows)):
            start, end = source + row * steps[0], target + row * steps[1]
            for i in range(count):
                move(start + places[2 * i], end + places[2 * i + 1])


def _add_listed_copy(plan: Plan, pair: list[Buffer]) -> None:
    """A copy whose last axes are short, as when an image is cut into patches. They become one, by a list of places."""
    shape, axis, count = pair[0].shape, pair[0].ndim - 1, 1
    while axis and count * shape[axis] <= LISTED_ELEMENTS[1]:
        axis, count = axis - 1, count * shape[axis]
    rows, steps = pair[0].size // count, tuple([x.strides[axis] for x in pair])
    parts = plan.parts(pair[0].size, most=rows)
    outer, inner = (axes_table(plan, pair, axes) for axes in (range(axis), range(axis + 1, len(shape))))
    tables = outer, inner, plan.scratch((parts, 2 * count), inner.dtype)
    plan.launch(_copy_listed, parts, tuple(pair), tables, (rows // shape[axis], shape[axis], count), steps)


def add_copy(plan: Plan, target: Buffer, source: Buffer, work: int = 1) -> None:
    """Add to a plan the copy of `source`, broadcast, into `target`.

    Both have one dtype of 4 or 8 bytes, or each is float32 or a 16-bit float. Each element takes as long as `work` that
    are streamed.
    """
    if not target.size:
        return
    pair = merge_axes([source.broadcast(target.shape), target], target.order)
    if pair[1].strides[-1] != 1:
        pair = [item.view((*item.shape, 1), (*item.strides, 1)) for item in pair]
    source, target = pair = [item.view((1, *item.shape), (0, *item.strides)) for item in pair]
    # The matrices' rows run along the source's fastest axis if the copy transposes.
    outer = list(range(source.ndim - 1))
    transposing = source.strides[-1] not in (0, 1) and 1 in source.strides[:-1]
    rows = outer.pop(source.strides.index(1) if transposing else -1)
    m, n = source.shape[rows], source.shape[-1]
    if m * n < LISTED_ELEMENTS[0] and source.size >= NATIVE_ELEMENTS:
        _add_listed_copy(plan, pair)
        return
    block_n = least(n, _BLOCK if transposing and m > _BLOCK else _BLOCK**2)
    block_m = _BLOCK * greatest(1, _BLOCK // block_n) if transposing else greatest(1, _BLOCK**2 // block_n)
    sizes = (source.size // (m * n), m, n, block_m, block_n)
    steps = (source.strides[rows], source.strides[-1], target.strides[rows])
    copy, axes = copy_routine(source.dtype, target.dtype), axes_table(plan, pair, outer)
    blocks = sizes[0] * -(-m // block_m) * -(-n // block_n)
    plan.launch(copy_blocks, plan.parts(work * source.size, most=blocks), copy, source, target, axes, sizes, steps)


def dense(plan: Plan, source: Buffer, order: Sequence[int] | None = None, dtype: np.dtype | None = None) -> Buffer:
    """`source` if it lies without gaps in `order` (default: C order) and has `dtype`, or else such a scratch copy."""
    dtype = source.dtype if dtype is None else dtype
    if source.dtype == dtype and source.is_dense(order):
        return source
    target = plan.scratch(source.shape, dtype, order)
    add_copy(plan, target, source)
    return target


def channels_adjacent(plan: Plan, images: Buffer) -> Buffer:
    """(N, C, *spatial) `images` if the channels of each position lie side by side, or else a channels-last copy."""
    return images if images.strides[1] == 1 else dense(plan, images, channels_last(images.ndim))


def rows_adjacent(plan: Plan, matrices: Buffer) -> Buffer:
    """`matrices` if the elements of each row lie side by side, or else a copy in C order."""
    return matrices if matrices.strides[-1] == 1 else dense(plan, matrices)


def add_zeros(plan: Plan, target: Buffer) -> None:
    """Add to a plan `target[...] = 0`."""
    add_copy(plan, target, plan.table(0, target.dtype))

"""Resizing uint8 images: across and then down, with the levels rounded after each pass."""

import numpy as np

from autodiff.dtypes import float32
from autodiff.kernels.buffers import channels_last, repeated_zero
from autodiff.kernels.cpu.layers.resampling import Sparse, mix, sparse_tables
from autodiff.kernels.cpu.loops.copying import copy_routine
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, call, lanes, lanes_of, load, load_like, store
from autodiff.kernels.cpu.simd.codegen import INT32
from autodiff.kernels.cpu.simd.vectors import Vector, lanewise
from autodiff.kernels.stencils import Stencil


@lanewise
def _nearest_level(x: Vector) -> Vector:
    """An integer from 0 to 255. A cubic filter may overshoot those."""
    return (x + 0.5).call("maxnum", 0).call("minnum", 255).to(INT32)


@helper
def _store_levels(out: Pointer, x: Pointer, count: int) -> None:
    for at in range(0, count, lanes(x)):
        store(out + at, _nearest_level(load(x + at, count - at)), count - at)


@kernel
def _across(
    part: int, parts: int, y: Pointer, x: Pointer, rooms: Pointer, shape: tuple, steps: tuple, axis: Sparse, copy: int
) -> None:
    """Strips of rows are transposed, so that a vector holds one pixel of each row, however few the channels are."""
    (images, planes, height, channels), (image_step, plane_step, row_step), tall = shape, steps, lanes(y)
    before, after, strips = axis.sources * channels, axis.targets * channels, (height + tall - 1) // tall
    rows = rooms + part * tall * (2 * before + after)
    columns, mixed = rows + tall * before, rows + 2 * tall * before
    first, stop = share(images * planes * strips, part, parts)
    for strip in range(first, stop):
        plane, top = strip // strips, strip % strips * tall
        source = x + (plane // planes * image_step + plane % planes * plane_step)
        for i in range(tall):
            row = source + min(top + i, height - 1) * row_step
            for at in range(0, before, tall):
                store(rows + (i * before + at), load_like(row + at, y, before - at), before - at)
        call(copy, rows, 1, before, columns, tall, before, tall)
        for j in range(axis.targets):
            t, out = axis.starts[j], mixed + j * channels * tall
            mix(out, columns, channels * tall, axis.places + t, axis.weights + t, axis.starts[j + 1] - t)
        _store_levels(mixed, mixed, tall * after)
        call(copy, mixed, 1, tall, y + (plane * height + top) * after, after, min(tall, height - top), after)


@kernel
def _down(part: int, parts: int, y: Pointer, x: Pointer, lines: Pointer, planes: int, width: int, axis: Sparse) -> None:
    line = lines + part * width
    first, stop = share(planes * axis.targets, part, parts)
    for row in range(first, stop):
        plane, i = x + row // axis.targets * axis.sources * width, row % axis.targets
        t = axis.starts[i]
        mix(line, plane, width, axis.places + t, axis.weights + t, axis.starts[i + 1] - t)
        _store_levels(y + row * width, line, width)


@planner
def _resize(plan: Plan, x: Buffer, sized: Buffer, *tables: Buffer, is_interleaved: bool) -> Buffer:
    y = plan.output((*x.shape[:2], *sized.shape), x.dtype, channels_last(4) if is_interleaved else None)
    if y.size:
        (images, colours, height, width), tall = x.shape, lanes_of(float32)
        planes, channels = (1, colours) if is_interleaved else (colours, 1)
        down, across = Sparse(y.shape[2], height, *tables[:3]), Sparse(y.shape[3], width, *tables[3:])
        line = y.shape[3] * channels
        halfway, parts = plan.scratch((images * planes * height, line), float32), plan.parts(x.size + y.size)
        rooms, shape = (
            plan.scratch((parts, tall, 2 * width * channels + line), float32),
            (images, planes, height, channels),
        )
        plan.launch(_across, parts, halfway, x, rooms, shape, x.strides[:3], across, copy_routine(float32))
        plan.launch(_down, parts, y, halfway, rooms, images * planes, line, down)
    return y


def resample(x: np.ndarray, *, stencils: tuple[Stencil, ...], transposed: bool) -> np.ndarray:
    """`kernels.resample` for uint8 (N, C, H, W), which has no gradient and so is never `transposed`."""
    is_interleaved = x.strides[1] == 1 and x.strides[3] == x.shape[1]
    x = x if is_interleaved or x.strides[3] == 1 else x.copy()
    down, across = sparse_tables(stencils[:1], False, float32), sparse_tables(stencils[1:], False, float32)
    sized = repeated_zero((stencils[0].length, stencils[1].length), float32)
    return _resize(x, sized, *down, *across, is_interleaved=is_interleaved)

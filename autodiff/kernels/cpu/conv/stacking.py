"""Larger, strided and 3-D kernels by Winograd's 3×3 method.

The kernel is cut into pieces of at most 3×3 taps, which lie one stride apart. Each piece gets its own shifted copy of
the source, and the copies together are the channels of a plain 3×3 layer. The slices of a volume count as images.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu.conv import patches, winograd
from autodiff.kernels.cpu.conv.slabs import Problem
from autodiff.kernels.cpu.conv.widening import lane_cost
from autodiff.kernels.cpu.conv.winograd_transforms import PLANES, TILE
from autodiff.kernels.cpu.loops.copying import add_copy, add_zeros, channels_adjacent, dense
from autodiff.kernels.cpu.runtime import Buffer, Plan
from autodiff.kernels.cpu.simd import lanes_of
from autodiff.kernels.sizes import greatest, least
from autodiff.kernels.windows import Convolution

_TAPS = 3


class _Piece(NamedTuple):
    """Along one axis: position p of the copy is source position p * step + shift, and these taps read it."""

    shift: int
    step: int
    taps: range


def _axis_pieces(axis: patches.Axis, most: int) -> Iterator[_Piece]:
    left = {shift: tap for tap, shift in enumerate(axis.shifts)}
    while left:
        first = min(left)
        shifts = itertools.takewhile(left.__contains__, range(first, first + most * axis.times, axis.times))
        taps = [left.pop(shift) for shift in shifts]
        gap = taps[1] - taps[0] if len(taps) > 1 else 1
        yield _Piece(first, axis.times, range(taps[0], taps[-1] + gap, gap))


def _pieces(geometry: Convolution, transposed: bool) -> list[tuple[_Piece, ...]]:
    *depth, down, across = patches.axes_of(geometry, transposed)
    rows = [*(_axis_pieces(axis, 1) for axis in depth), _axis_pieces(down, _TAPS), _axis_pieces(across, _TAPS)]
    return list(itertools.product(*rows))


def _as_images(batch: Buffer) -> Buffer:
    """Dense, channels-last (N, C, [D,] H, W) as (N [* D], C, H, W)."""
    count, channels, *depth, height, width = batch.shape
    shape = (count * math.prod(depth), channels, height, width)
    return batch.view(shape, buffers.dense_strides(shape, buffers.channels_last(4)))


def _stacked(plan: Plan, source: Buffer, target: Buffer, pieces: list[tuple[_Piece, ...]]) -> Buffer:
    """The images that the 3×3 layer reads, without padding."""
    count, channels = source.shape[:2]
    source, size = channels_adjacent(plan, source), (*target.shape[2:-2], *(n + _TAPS - 1 for n in target.shape[-2:]))
    stack = plan.scratch((count, len(pieces) * channels, *size), source.dtype, buffers.channels_last(source.ndim))
    for number, piece in enumerate(pieces):
        layer, inside, read = stack.narrow(1, number * channels, channels), [], []
        for axis, (shift, step, _) in enumerate(piece):
            edges = 0, source.shape[2 + axis]
            first, stop = (least(greatest(-((shift - edge) // step), 0), size[axis]) for edge in edges)
            for margin in slice(0, first, 1), slice(stop, size[axis], 1):
                add_zeros(plan, layer.box([margin, *(slice(0, length, 1) for length in size[axis + 1 :])]))
            inside.append(slice(first, stop, 1))
            read.append(slice(first * step + shift, stop * step + shift, step))
        add_copy(plan, layer.box(inside), source.box(read))
    return _as_images(stack)


def _taps_first(plan: Plan, filters: Buffer) -> Buffer:
    """Scratch space for (K, C, *kernel), laid out so that copying one tap is copying whole rows."""
    return plan.scratch(filters.shape, filters.dtype, (*range(2, filters.ndim), 0, 1))


def _matches(weight: Buffer, filters: Buffer, pieces: list[tuple[_Piece, ...]]) -> Iterator[tuple[Buffer, Buffer]]:
    """Each piece in the weight, and its place in the filters of the 3×3 layer."""
    for number, piece in enumerate(pieces):
        taps, channels = [along.taps for along in piece], weight.shape[1]
        place = filters.narrow(1, number * channels, channels).box([range(len(along)) for along in taps[-2:]])
        own = weight.box(taps)
        yield own.view(place.shape, (*own.strides[:2], *own.strides[-2:])), place


def _kernel_sizes(pieces: list[tuple[_Piece, ...]], channels: int) -> np.ndarray:
    """For each channel of the 3×3 layer, the height and width of its piece."""
    return np.repeat([[len(along.taps) for along in piece[-2:]] for piece in pieces], channels, axis=0)


def _plain(stack: Buffer) -> Convolution:
    return Convolution(stack.shape[2:], (_TAPS, _TAPS), (1, 1), ((0, 0), (0, 0)), (1, 1), 1, True)


def suits(source: Buffer, target: Buffer, geometry: Convolution, transposed: bool) -> bool:
    """Whether this method is allowed, and faster than the direct one."""
    if source.ndim < 4 or not geometry.winograd or geometry.groups > 1 or (transposed and max(geometry.stride) > 1):
        return False
    if math.prod(geometry.kernel) * TILE**2 <= PLANES:  # the products alone would cost more
        return False
    channels, columns, images = source.shape[1], target.shape[1], _as_images(target)
    pieces = len(_pieces(geometry, transposed))
    stack = source.view((images.shape[0], pieces * channels, *(n + _TAPS - 1 for n in images.shape[2:])))
    if not winograd.suits(stack, images, _plain(stack)) or stack.size * stack.dtype.itemsize > tuning.STACKED_BYTES:
        return False
    per_channel = lane_cost(columns, target.dtype) * lanes_of(target.dtype) * columns
    runs = patches.runs(source, target, patches.axes_of(geometry, transposed))
    taps_inside = source.shape[0] * math.prod(sum(run.length * len(run.reads) for run in along) for along in runs)
    tiles, rows = winograd.tiling(images)[0], stack.shape[1]
    cost = tiles * (PLANES * rows * per_channel + tuning.TRANSFORM_COST * TILE**2 * (rows + columns))
    cost += tuning.STACKED_IMAGE_COST * stack.size // channels * max(channels, tuning.WINOGRAD_CHANNELS)
    cost += tuning.STACKED_WEIGHT_COST * rows * columns * _TAPS**2
    return cost < taps_inside * channels * per_channel


def add_convolution(plan: Plan, problem: Problem) -> None:
    """Add to a plan a convolution, or its transpose."""
    target, source, weight, bias, geometry, transposed, epilogue = problem.unpacked(plan)
    pieces = _pieces(geometry, transposed)
    stack = _stacked(plan, source, target, pieces)
    weight = weight.permute(1, 0, *range(2, weight.ndim)) if transposed else weight
    by_tap = _taps_first(plan, weight)
    filters = _taps_first(plan, weight.view((target.shape[1], stack.shape[1], _TAPS, _TAPS)))
    add_copy(plan, by_tap, weight)
    add_zeros(plan, filters)
    for piece, place in _matches(by_tap, filters, pieces):
        add_copy(plan, place, piece)
    plain, sizes = _plain(stack)._replace(of_gradient=geometry.of_gradient), _kernel_sizes(pieces, source.shape[1])
    stacked = Problem(_as_images(target), stack, dense(plan, filters), bias, plain, False, epilogue)
    winograd.add_convolution(plan, stacked, sizes)


def add_weight_gradient(plan: Plan, dw: Buffer, g: Buffer, x: Buffer, geometry: Convolution) -> None:
    """Add to a plan the gradient of a convolution's weight, into `dw` in C order."""
    pieces = _pieces(geometry, transposed=False)
    stack, g = _stacked(plan, x, g, pieces), _as_images(dense(plan, g, buffers.channels_last(g.ndim)))
    gradient = plan.scratch((g.shape[1], stack.shape[1], _TAPS, _TAPS), dw.dtype)
    winograd.add_weight_gradient(plan, gradient, g, stack, _plain(stack), _kernel_sizes(pieces, x.shape[1]))
    by_tap, filters = _taps_first(plan, dw), _taps_first(plan, gradient)
    add_copy(plan, filters, gradient)
    for piece, place in _matches(by_tap, filters, pieces):
        add_copy(plan, piece, place)
    add_copy(plan, dw, by_tap)

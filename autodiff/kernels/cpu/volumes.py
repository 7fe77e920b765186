"""3-D convolution by Winograd's 2-D method: the slices that one output slice reads count as more channels."""

from autodiff.kernels import buffers
from autodiff.kernels.cpu import patches, winograd
from autodiff.kernels.cpu.copying import add_copy, add_zeros, dense
from autodiff.kernels.cpu.plans import Buffer, Plan
from autodiff.kernels.geometry import Convolution

_ORDER = buffers.channels_last(5)


def _flat(geometry: Convolution) -> Convolution:
    """The geometry of one slice."""
    size, kernel, stride, padding, dilation, groups, allowed = geometry
    return Convolution(size[1:], kernel[1:], stride[1:], padding[1:], dilation[1:], groups, allowed)


def _as_images(volumes: Buffer) -> Buffer:
    """Dense, channels-last (N, C, D, H, W) as (N * D, C, H, W)."""
    count, channels, depth, *size = volumes.shape
    shape = (count * depth, channels, *size)
    return volumes.view(shape, buffers.dense_strides(shape, buffers.channels_last(4)))


def _slices(volumes: Buffer, start: int, stop: int) -> Buffer:
    shape = (*volumes.shape[:2], stop - start, *volumes.shape[3:])
    return volumes.view(shape, volumes.strides, start * volumes.strides[2])


def _stacked(plan: Plan, source: Buffer, depth: int, axis: patches.Axis) -> Buffer:
    """For each of `depth` target slices, an image whose channels are those of each tap's source slice in turn."""
    count, channels, sources, *size = source.shape
    stack = plan.scratch((count, len(axis.shifts) * channels, depth, *size), source.dtype, _ORDER)
    for tap, shift in enumerate(axis.shifts):
        layer = stack.view((count, channels, depth, *size), stack.strides, tap * channels)
        first, stop = (min(max(edge - shift, 0), depth) for edge in (0, sources))
        add_zeros(plan, _slices(layer, 0, first))
        add_copy(plan, _slices(layer, first, stop), _slices(source, first + shift, stop + shift))
        add_zeros(plan, _slices(layer, stop, depth))
    return _as_images(stack)


def suits(source: Buffer, target: Buffer, geometry: Convolution) -> bool:
    """Whether this method is allowed, and faster than the direct one."""
    if source.ndim != 5 or geometry.stride[0] != 1:
        return False
    stack = source.view((source.shape[0] * target.shape[2], geometry.kernel[0] * source.shape[1], *source.shape[3:]))
    return winograd.suits(stack, _as_images(target), _flat(geometry))


def add_convolution(
    plan: Plan,
    target: Buffer,
    source: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    geometry: Convolution,
    transposed: bool,
) -> None:
    """Add to a plan a convolution, or its transpose, into a channels-last `target`. Weight and bias are dense."""
    stack = _stacked(plan, source, target.shape[2], patches.axes_of(geometry, transposed)[0])
    sides = (stack.shape[1], target.shape[1]) if transposed else (target.shape[1], stack.shape[1])
    weight = dense(plan, weight, (2, 0, 1, 3, 4) if transposed else (0, 2, 1, 3, 4)).view((*sides, 3, 3))
    winograd.add_convolution(plan, _as_images(target), stack, weight, bias, _flat(geometry), transposed)


def add_weight_gradient(plan: Plan, dw: Buffer, g: Buffer, x: Buffer, geometry: Convolution) -> None:
    """Add to a plan the gradient of a convolution's weight, into `dw` in C order."""
    stack = _stacked(plan, x, g.shape[2], patches.axes_of(geometry, transposed=False)[0])
    gradient = plan.scratch(dw.shape, dw.dtype, (0, 2, 1, 3, 4))
    flat = gradient.view((g.shape[1], stack.shape[1], 3, 3))
    winograd.add_weight_gradient(plan, flat, _as_images(dense(plan, g, _ORDER)), stack, _flat(geometry))
    add_copy(plan, dw, gradient)

"""A 1×1 layer on few positions, as plain matrix products. They read and write the weight where it lies."""

import math

from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu.conv.slabs import Problem
from autodiff.kernels.cpu.gemm.matmul import add_layer, add_product
from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Buffer, Plan
from autodiff.kernels.windows import Convolution


def suits(source: Buffer, target: Buffer, geometry: Convolution, transposed: bool) -> bool:
    """Whether each position reads just one, and the weight is large beside the number of positions."""
    if math.prod(geometry.kernel) * geometry.groups > 1 or any(map(any, geometry.padding)):
        return False
    if transposed and max(geometry.stride) > 1:
        return False
    rows, weights = target.size // target.shape[1], source.shape[1] * target.shape[1]
    return rows <= max(tuning.POINTWISE_ROWS, weights // tuning.POINTWISE_WEIGHTS_PER_ROW)


def _visited(images: Buffer, geometry: Convolution) -> Buffer:
    return images.box([slice(0, size, step) for size, step in zip(images.shape[2:], geometry.stride, strict=True)])


def _rows(plan: Plan, images: Buffer) -> Buffer:
    channels, order = images.shape[1], buffers.channels_last(images.ndim)
    return dense(plan, images, order).view((images.size // channels, channels))


def add_convolution(plan: Plan, problem: Problem) -> None:
    """Add to a plan a convolution, or its transpose."""
    target, source, weight, bias, geometry, transposed, epilogue = problem
    axes = 3 if problem.panel else 2
    matrix = weight.view(weight.shape[:axes], weight.strides[:axes])
    matrix = matrix.transposed() if transposed else matrix
    add_layer(plan, _rows(plan, target), _rows(plan, _visited(source, geometry)), matrix, bias, epilogue)


def add_weight_gradient(plan: Plan, dw: Buffer, g: Buffer, x: Buffer, geometry: Convolution) -> None:
    """Add to a plan the gradient of a convolution's weight, into `dw` in C order."""
    add_product(plan, dw.view(dw.shape[:2]), _rows(plan, g).permute(1, 0), _rows(plan, _visited(x, geometry)))

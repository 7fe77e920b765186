"""A 1×1 layer on few positions, as plain matrix products. They read and write the weight where it lies."""

import math

from autodiff.kernels import buffers
from autodiff.kernels.cpu.conv.slabs import Problem
from autodiff.kernels.cpu.gemm.matmul import add_layer, add_product
from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Buffer, Plan
from autodiff.kernels.windows import Convolution


def suits(target: Buffer, geometry: Convolution, most_rows: int) -> bool:
    """Whether each position reads only itself, and there are at most so many."""
    alone = math.prod(geometry.kernel + geometry.stride) == geometry.groups == 1 and not any(map(any, geometry.padding))
    return alone and target.size <= most_rows * target.shape[1]


def _rows(plan: Plan, images: Buffer) -> Buffer:
    channels, order = images.shape[1], buffers.channels_last(images.ndim)
    return dense(plan, images, order).view((images.size // channels, channels))


def add_convolution(plan: Plan, problem: Problem) -> None:
    """Add to a plan a convolution, or its transpose."""
    target, source, weight, bias, _, transposed, epilogue = problem
    axes = 3 if problem.panel else 2
    matrix = weight.view(weight.shape[:axes], weight.strides[:axes])
    matrix = matrix.transposed() if transposed else matrix
    add_layer(plan, _rows(plan, target), _rows(plan, source), matrix, bias, epilogue)


def add_weight_gradient(plan: Plan, dw: Buffer, g: Buffer, x: Buffer, geometry: Convolution) -> None:
    """Add to a plan the gradient of a convolution's weight, into `dw` in C order."""
    add_product(plan, dw.view(dw.shape[:2]), _rows(plan, g).permute(1, 0), _rows(plan, x))

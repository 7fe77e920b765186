"""Convolution and its two gradients, by cuDNN. Its heuristics choose the method, untimed."""

import functools
from collections.abc import Callable
from typing import Any

import cudnn
import numpy as np

from autodiff.kernels import settings
from autodiff.kernels.arrays import Array
from autodiff.kernels.buffers import channels_last, dense_strides
from autodiff.kernels.cuda import normalization, runtime, tuning
from autodiff.kernels.cuda.elementwise import add_padded, inside
from autodiff.kernels.cuda.loops import add_copy, add_fill, add_loop, dense
from autodiff.kernels.cuda.plans import Plan, planner
from autodiff.kernels.formula import ADD
from autodiff.kernels.strided import Buffer, padded_shape
from autodiff.kernels.windows import Convolution

_NOTES = cudnn.numerical_note
# Methods that round their inputs, or spread a NaN to outputs whose windows lack it.
_ALWAYS_BARRED = _NOTES.DOWN_CONVERT_INPUTS, _NOTES.FFT, _NOTES.WINOGRAD
# The operands of each of cuDNN's ops, with its result last: 0 is the input, 1 the weight and 2 the output.
_ROLES = {"conv_fprop": (0, 1, 2), "conv_dgrad": (2, 1, 0), "conv_wgrad": (0, 2, 1)}


def _order(ndim: int, dtype: np.dtype) -> tuple[int, ...]:
    """Channels-last, but for float64, which cuDNN serves in C order."""
    return channels_last(ndim) if dtype == np.float32 else tuple(range(ndim))


def _barred() -> tuple:
    """What the settings forbid cuDNN."""
    asked = settings.cudnn
    return (_NOTES.TENSOR_CORE,) * (not asked.allow_tf32) + (_NOTES.NONDETERMINISTIC,) * bool(asked.deterministic)


@functools.lru_cache(maxsize=tuning.PLANS_PER_KERNEL)
def _launcher(op: str, shapes: tuple, dtype: np.dtype, steps: tuple, barred: tuple) -> tuple[Callable, int]:
    """A function of the addresses of an op's operands, its result and a workspace; and the size of that."""
    kind = cudnn.data_type.FLOAT if dtype == np.float32 else cudnn.data_type.DOUBLE
    graph = cudnn.pygraph(io_data_type=kind, compute_data_type=kind, handle=runtime.this_thread.lane.dnn)
    # cuDNN has no convolution along one axis.
    flat = len(shapes[0]) == 3
    dims = [[*shape[:2], *[1] * flat, *shape[2:]] for shape in shapes]
    strides = [list(dense_strides(dim, _order(len(dim), dtype))) for dim in dims]
    padding, stride, dilation = (
        [neutral] * flat + list(along) for neutral, along in zip((0, 1, 1), steps, strict=True)
    )
    operands = [graph.tensor(dims[i], strides[i], kind, uid=i + 1) for i in range(2)]
    result = getattr(graph, op)(*operands, padding=padding, stride=stride, dilation=dilation)
    result.set_output(True).set_dim(dims[2]).set_stride(strides[2]).set_data_type(kind).set_uid(3)
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([*_ALWAYS_BARRED, *barred])
        graph.check_support()
        graph.build_plans()
    except cudnn.cudnnGraphNotSupportedError as error:
        raise NotImplementedError(f"cuDNN has no {dtype} {op} for the shapes {shapes}") from error

    def convolve(first: int, second: int, result: int, workspace: int) -> None:
        graph.execute({1: first, 2: second, 3: result}, workspace, runtime.this_thread.lane.dnn)

    convolve.library, convolve.__name__ = "dnn", op  # type: ignore[attr-defined]
    return convolve, graph.get_workspace_size()


def _add_convolution(plan: Plan, op: str, arrays: list[Buffer], geometry: Convolution, barred: tuple) -> None:
    """Add one of cuDNN's ops on (input, weight, output), of which one is its fresh result."""
    order, roles, x = _order(arrays[0].ndim, arrays[0].dtype), _ROLES[op], arrays[0]
    if not x.size:
        add_fill(plan, arrays[roles[2]])
        return
    # Few of its methods pad one side more than the other.
    even = [min(pair) for pair in geometry.padding]
    margins = [(before - n, after - n) for (before, after), n in zip(geometry.padding, even, strict=True)]
    if uneven := any(map(any, margins)):
        arrays = [plan.scratch(padded_shape(x, margins), x.dtype, order), *arrays[1:]]
        if roles[2]:
            add_padded(plan, arrays[0], x, margins)
    operands = [dense(plan, arrays[role], order) for role in roles]
    steps = tuple(even), geometry.stride, geometry.dilation
    launcher, workspace = _launcher(op, tuple(operand.shape for operand in operands), x.dtype, steps, barred)
    plan.call(launcher, *operands, plan.scratch((workspace + 1,), np.dtype(np.uint8)))
    if uneven and not roles[2]:
        add_copy(plan, x, inside(arrays[0], margins))


@planner
def _convolve(
    plan: Plan, x: Buffer, weight: Buffer, bias: Buffer | None, *, geometry: Convolution, back: bool, barred: tuple
) -> Buffer:
    channels = weight.shape[1] * geometry.groups if back else weight.shape[0]
    shape = (x.shape[0], channels, *(geometry.input_size if back else geometry.output_size))
    y = plan.output(shape, x.dtype, _order(x.ndim, x.dtype))
    sums = y if bias is None else plan.scratch(shape, x.dtype, _order(x.ndim, x.dtype))
    op, arrays = ("conv_dgrad", [sums, weight, x]) if back else ("conv_fprop", [x, weight, sums])
    _add_convolution(plan, op, arrays, geometry, barred)
    if bias is not None:
        add_loop(plan, ADD, [sums, normalization.along_channels(bias, y)], [y])
    return y


@planner
def _weight_gradient(plan: Plan, g: Buffer, x: Buffer, *, geometry: Convolution, barred: tuple) -> Buffer:
    shape = (g.shape[1], x.shape[1] // geometry.groups, *geometry.kernel)
    dweight = plan.output(shape, x.dtype, _order(x.ndim, x.dtype))
    _add_convolution(plan, "conv_wgrad", [x, dweight, g], geometry, barred)
    return dweight


def conv(x: Array, weight: Array, bias: Array | None, *, geometry: Convolution) -> Array:
    return _convolve(x, weight, bias, geometry=geometry, back=False, barred=_barred())


def fused_conv(x: Any, weight: Any, bias: Array | None, *after: Any, geometry: Convolution, **options: Any) -> Any:
    return normalization.epilogue(conv(x, weight, bias, geometry=geometry), *after, **options)


def conv_input_gradient(g: Array, weight: Array, bias: Array | None, *, geometry: Convolution) -> Array:
    return _convolve(g, weight, bias, geometry=geometry, back=True, barred=_barred())


def conv_weight_gradient(g: Array, x: Array, *, geometry: Convolution) -> Array:
    return _weight_gradient(g, x, geometry=geometry, barred=_barred())

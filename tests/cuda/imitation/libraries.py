"""cuBLAS and cuDNN, as far as the back end calls them. They never use TF32."""

import ctypes
import enum
import functools
from types import SimpleNamespace

import numpy as np

from autodiff.kernels.reference import convolution
from autodiff.kernels.windows import Convolution
from tests.cuda.imitation.device import Stream, array_at

_DTYPES = {0: np.dtype(np.float32), 1: np.dtype(np.float64)}
_quiet = np.errstate(all="ignore")


def _use_workspace(address):
    array_at(address, (1,), np.uint8)[...] = 0xFF


class Blas:
    """Each function returns its status, 0."""

    def __init__(self):
        self.handles = []

    def cublasCreate_v2(self, handle):
        ctypes.cast(handle, ctypes.POINTER(ctypes.c_void_p))[0] = len(self.handles) + 1
        self.handles.append(SimpleNamespace())
        return 0

    def cublasSetStream_v2(self, handle, stream):
        self.handles[handle.value - 1].stream = stream.value or 0
        return 0

    def cublasSetWorkspace_v2(self, handle, address, size):
        self.handles[handle.value - 1].workspace = address.value
        return 0

    def cublasGemmEx(self, *args):
        none = ctypes.c_longlong(0)
        return self.cublasGemmStridedBatchedEx(*args[:10], none, *args[10:13], none, *args[13:17], none, 1, *args[17:])

    def cublasGemmStridedBatchedEx(self, handle, turn_a, turn_b, m, n, k, one, *args):
        a, b, c, count, state = args[:4], args[4:8], args[9:13], args[13], self.handles[handle.value - 1]

        def matrices(address, code, line, step, rows, columns, turn):
            """cuBLAS counts by columns."""
            assert line >= (columns if turn else rows)
            steps = (step.value, line, 1) if turn else (step.value, 1, line)
            dtype = _DTYPES[code]
            return array_at(address.value, (count, rows, columns), dtype, tuple(x * dtype.itemsize for x in steps))

        @_quiet
        def run():
            _use_workspace(state.workspace)
            matrices(*c, m, n, False)[...] = matrices(*a, m, k, turn_a) @ matrices(*b, k, n, turn_b)

        Stream.by_pointer[state.stream].work.append(run)
        return 0


class _Tensor:
    """Where one of a graph's operands lies."""

    def __init__(self, dim=None, stride=None, data_type=None, uid=None):
        self.dim, self.stride, self.data_type, self.uid = dim, stride, data_type, uid

    def __getattr__(self, setter):
        return lambda value: setattr(self, setter.removeprefix("set_"), value) or self

    def at(self, addresses):
        strides = tuple(step * self.data_type.itemsize for step in self.stride)
        return array_at(addresses[self.uid], self.dim, self.data_type, strides)


class _Graph:
    """One convolution, or one of its gradients."""

    tensor = _Tensor

    def __init__(self, io_data_type, compute_data_type, handle):
        self.result = _Tensor()

    def _set_op(self, op, first, second, **steps):
        self.op, self.operands, self.steps = op, (first, second), steps
        return self.result

    conv_fprop = functools.partialmethod(_set_op, "fprop")
    conv_dgrad = functools.partialmethod(_set_op, "dgrad")
    conv_wgrad = functools.partialmethod(_set_op, "wgrad")

    def validate(self, *args):
        pass

    build_operation_graph = create_execution_plans = deselect_numeric_notes = check_support = build_plans = validate

    def get_workspace_size(self):
        return 1

    def execute(self, addresses, workspace, handle):
        @_quiet
        def run():
            _use_workspace(workspace)
            a, b, result = (x.at(addresses) for x in (*self.operands, self.result))
            x, weight = {"fprop": (a, b), "dgrad": (result, b), "wgrad": (a, result)}[self.op]
            stride, padding, dilation = (tuple(self.steps[name]) for name in ("stride", "padding", "dilation"))
            padding, groups = tuple(zip(padding, padding, strict=True)), x.shape[1] // weight.shape[1]
            geometry = Convolution(x.shape[2:], weight.shape[2:], stride, padding, dilation, groups, False)
            if self.op == "wgrad":
                result[...] = convolution.conv_weight_gradient(b, a, geometry=geometry)
            else:
                function = convolution.conv if self.op == "fprop" else convolution.conv_input_gradient
                result[...] = function(a, b, None, geometry=geometry)

        Stream.by_pointer[handle.stream].work.append(run)


CUDNN = {
    "create_handle": SimpleNamespace,
    "set_stream": lambda handle, stream: setattr(handle, "stream", stream),
    "pygraph": _Graph,
    "data_type": SimpleNamespace(FLOAT=_DTYPES[0], DOUBLE=_DTYPES[1]),
    "heur_mode": enum.Enum("heur_mode", "A FALLBACK"),
    "numerical_note": enum.Enum("numerical_note", "TENSOR_CORE NONDETERMINISTIC DOWN_CONVERT_INPUTS FFT WINOGRAD"),
    "cudnnGraphNotSupportedError": type("cudnnGraphNotSupportedError", (RuntimeError,), {}),
}

"""True answers about machinery that we lack, such as TorchScript. None of them changes what a program computes."""

import contextlib
import importlib
import re
from collections.abc import Callable
from typing import Any, Final

from autodiff import cuda, devices
from autodiff.compat.alias.dtype_objects import BY_NAME


class _Version(str):
    """A string that compares as a version does, with strings, tuples and parsed versions, as PyTorch's does."""

    @staticmethod
    def _numbers(version: Any) -> list[int]:
        text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
        release = re.match(r"v?([\d.]*)", text)[1]  # type: ignore[index]
        return [*map(int, filter(None, release.split("."))), 0, 0, 0][:3]

    def _order(self, other: Any) -> int:
        ours, theirs = self._numbers(self), self._numbers(other)
        return (ours > theirs) - (ours < theirs)

    def __lt__(self, other: Any) -> bool:
        return self._order(other) < 0

    def __le__(self, other: Any) -> bool:
        return self._order(other) <= 0

    def __gt__(self, other: Any) -> bool:
        return self._order(other) > 0

    def __ge__(self, other: Any) -> bool:
        return self._order(other) >= 0


# The release of PyTorch whose behaviour the tests compare with.
VERSION = _Version("2.13.0+tapegrad")


def always(value: Any) -> Callable:
    """A function that gives `value` whatever it is asked."""
    return lambda *args, **kwargs: value


def unchanged(function: Any = None, *args: Any, **options: Any) -> Any:
    """A decorator, with or without options, that leaves its function as it is."""
    return function if callable(function) else unchanged


class NoEffect(contextlib.ContextDecorator):
    """A `with` block or a decorator that does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> "NoEffect":
        return self

    def __exit__(self, *error: object) -> None:
        pass


no, nothing = always(False), always(None)
_NO_DEVICE = {"is_available": no, "is_built": no, "is_initialized": no, "device_count": always(0)}
_NO_DEVICE |= dict.fromkeys(["empty_cache", "manual_seed", "manual_seed_all"], nothing)


def _current_accelerator(check_available: bool = False) -> devices.device | None:
    return devices.device("cuda") if devices.has_gpu() else None


def _device_and_dtype(args: tuple, named: dict[str, Any]) -> tuple:
    dtype, device = devices.parse_to(args, **named)
    return device, dtype and BY_NAME[dtype.name]


def _device_module(device: Any = None) -> Any:
    return importlib.import_module(
        f"torch.{devices.device(_current_accelerator() or 'cpu' if device is None else device).type}"
    )


# For each path below `torch`, its names.
ANSWERS: dict[str, dict[str, Any]] = {
    "version": {"__version__": VERSION, "git_version": "", "debug": False, "cuda": None, "hip": None, "xpu": None},
    "torch_version": {"TorchVersion": _Version, "__version__": VERSION},
    # Compilers. Python runs as Python here.
    "jit": {
        **dict.fromkeys(["is_scripting", "is_tracing"], no),
        **dict.fromkeys(["script", "script_if_tracing", "script_method", "export", "ignore", "unused"], unchanged),
        **dict.fromkeys(["interface", "_overload", "_overload_method", "_script_if_tracing"], unchanged),
        "annotate": lambda the_type, the_value: the_value,
        "Final": Final,
    },
    "compiler": {
        **dict.fromkeys(["is_compiling", "is_dynamo_compiling", "is_exporting"], no),
        **dict.fromkeys(["disable", "allow_in_graph", "assume_constant_result"], unchanged),
        **dict.fromkeys(["reset", "cudagraph_mark_step_begin"], nothing),
    },
    "_dynamo": {
        "is_compiling": no,
        **dict.fromkeys(["disable", "allow_in_graph", "assume_constant_result"], unchanged),
        **dict.fromkeys(["reset", "graph_break", "mark_static_address", "mark_dynamic", "mark_static"], nothing),
    },
    # It lets `vmap` index by a mapped tensor, which ours always can.
    "_dynamo._trace_wrapped_higher_order_op": {"TransformGetItemToIndex": NoEffect},
    "nn.attention.flex_attention": {"_DEFAULT_SPARSE_BLOCK_SIZE": 128},
    "_dynamo.config": {},
    "utils._python_dispatch": {"is_traceable_wrapper_subclass": no},
    "_inductor.config": {},
    "fx": {"wrap": lambda function_or_name: function_or_name},
    "fx._symbolic_trace": {"is_fx_tracing": no, "is_fx_symbolic_tracing": no},
    "onnx": {"is_in_onnx_export": no, "register_custom_op_symbolic": nothing},
    "onnx.symbolic_helper": {"parse_args": always(unchanged)},
    "_dynamo.utils": {"is_compile_supported": no},
    "jit.annotations": {f"BroadcastingList{n}": list for n in (1, 2, 3)} | {"List": list},
    "_C": {
        "_get_tracing_state": nothing,
        "_log_api_usage_once": nothing,
        "_get_accelerator": lambda: _current_accelerator() or devices.CPU,
    },
    # Devices.
    "": {"get_device_module": _device_module, "legacy_contiguous_format": devices.contiguous_format},
    "accelerator": {
        "is_available": devices.has_gpu,
        "device_count": lambda: int(devices.has_gpu()),
        "current_accelerator": _current_accelerator,
        "current_device_index": cuda.current_device,
        **{name: getattr(cuda, name) for name in ("empty_cache", "memory_allocated", "memory_reserved", "synchronize")},
    },
    "_C._nn": {"_parse_to": lambda *args, non_blocking=False, **named: (*_device_and_dtype(args, named), False, None)},
    **dict.fromkeys(["mps", "xpu", "mtia", "backends.mps", "backends.mkl", "backends.mkldnn"], _NO_DEVICE),
    "backends.cudnn": {"version": nothing, "flags": NoEffect},
    "backends.cuda": {"is_built": devices.has_gpu},
    "cuda": {"is_initialized": devices.gpu_in_use, "is_current_stream_capturing": no},
    # Modules.
    "nn.modules.module": {"_EXTRA_STATE_KEY_SUFFIX": "_extra_state"},
    # Several processes.
    "distributed": {"is_available": no, "is_initialized": no},
    # Profiling.
    "autograd.profiler": {"record_function": NoEffect},
}

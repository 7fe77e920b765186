"""True answers about machinery that we lack, such as TorchScript. None of them changes what a program computes."""

import contextlib
import dataclasses
import functools
import importlib
import operator
import re
import types
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Final, Union, get_args, get_origin

from autodiff import cuda, devices, random
from autodiff.compat.alias.dtype_objects import BY_NAME
from autodiff.compat.typed_tensors import ON_GPU
from autodiff.compiler.compiled import MOST_RECORDINGS
from autodiff.core import mode
from autodiff.core.levels import levels
from autodiff.kernels import get_num_threads
from autodiff.onnx import Dim, is_in_onnx_export, sizes
from autodiff.ops.effects import is_recording
from autodiff.transforms.batching import Batch


class TorchVersion(str):
    """A string that compares as a version does, with strings, tuples and parsed versions, as PyTorch's does."""

    __module__ = "torch.torch_version"  # checkpoints hold it, and PyTorch must be able to open them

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
VERSION = TorchVersion("2.13.0+tapegrad")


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
_NO_DEVICE |= dict.fromkeys(["empty_cache", "manual_seed", "manual_seed_all", "synchronize"], nothing)


def _is_instance(value: Any, annotation: Any) -> bool:
    """`isinstance`, for TorchScript's annotations, such as `List[Tensor]`."""
    kind, parts = get_origin(annotation), get_args(annotation)
    if kind is None:
        return annotation is Any or isinstance(value, annotation)
    if kind in (Union, types.UnionType):
        return any(_is_instance(value, part) for part in parts)
    if not isinstance(value, kind) or not parts:
        return isinstance(value, kind)
    if kind is tuple and ... not in parts:
        return len(value) == len(parts) and all(map(_is_instance, value, parts))
    return all(_is_instance(item, tuple[parts] if kind is dict else parts[0]) for item in _items(value))  # type: ignore[valid-type]


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else container


# Ways to lay a tensor over ranks, which libraries list as they load. No tensor here has one.
_PLACEMENTS = {
    "Shard": dataclasses.make_dataclass("Shard", [("dim", int, 0)], frozen=True),
    "Replicate": dataclasses.make_dataclass("Replicate", [], frozen=True),
    "Partial": dataclasses.make_dataclass("Partial", [("reduce_op", str, "sum")], frozen=True),
}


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
    "serialization": {"MAP_LOCATION": Any},  # an annotation
    "version": {
        "__version__": VERSION,
        "git_version": "",
        "debug": False,
        "cuda": None,
        "hip": None,
        "rocm": None,
        "xpu": None,
    },
    "torch_version": {"TorchVersion": TorchVersion, "__version__": VERSION},
    # Compilers. Python runs as Python here.
    "jit": {
        **dict.fromkeys(["is_scripting", "is_tracing"], no),
        **dict.fromkeys(["script", "script_if_tracing", "script_method", "export", "ignore", "unused"], unchanged),
        **dict.fromkeys(["interface", "_overload", "_overload_method", "_script_if_tracing"], unchanged),
        **dict.fromkeys(["trace", "trace_module", "freeze", "optimize_for_inference"], unchanged),
        **dict.fromkeys(["set_fusion_strategy", "enable_onednn_fusion"], nothing),
        "optimized_execution": NoEffect,
        "Attribute": lambda value, type: value,
        "isinstance": _is_instance,
        "fork": lambda function, *args, **kwargs: function(*args, **kwargs),
        "wait": lambda result: result,
        "annotate": lambda the_type, the_value: the_value,
        "Final": Final,
    },
    "compiler": {
        "is_compiling": lambda: is_recording() or is_in_onnx_export(),
        "is_dynamo_compiling": is_recording,
        "is_exporting": is_in_onnx_export,
        **dict.fromkeys(["disable", "allow_in_graph", "assume_constant_result"], unchanged),
        **dict.fromkeys(["reset", "cudagraph_mark_step_begin"], nothing),
        "set_stance": NoEffect,
        "list_backends": always(["inductor"]),
    },
    "_dynamo": {
        "is_compiling": is_recording,
        "list_backends": always(["inductor"]),
        **dict.fromkeys(["disable", "allow_in_graph", "assume_constant_result"], unchanged),
        **dict.fromkeys(["reset", "graph_break", "mark_static_address", "mark_dynamic", "mark_static"], nothing),
    },
    # It lets `vmap` index by a mapped tensor, which ours always can.
    "_dynamo._trace_wrapped_higher_order_op": {"TransformGetItemToIndex": NoEffect},
    "nn.attention.flex_attention": {"_DEFAULT_SPARSE_BLOCK_SIZE": 128},
    "_dynamo.config": {"cache_size_limit": MOST_RECORDINGS, "recompile_limit": MOST_RECORDINGS},
    "__config__": dict.fromkeys(["show", "parallel_info"], lambda: f"tapegrad, on {get_num_threads()} threads\n"),
    "utils._python_dispatch": {"is_traceable_wrapper_subclass": no},
    **{path: {} for path in ("_inductor.config", "_inductor.config.triton", "_functorch.config")},
    "fx": {"wrap": lambda function_or_name: function_or_name},
    "fx._symbolic_trace": {"is_fx_tracing": no, "is_fx_symbolic_tracing": no},
    "export": {"Dim": Dim},
    "onnx": {"register_custom_op_symbolic": nothing},
    "onnx.symbolic_helper": {"parse_args": always(unchanged)},
    "_dynamo.utils": {"is_compile_supported": no},
    "jit.annotations": {f"BroadcastingList{n}": list for n in (1, 2, 3)} | {"List": list},
    "_C": {
        "_are_functorch_transforms_active": lambda: bool(levels() or mode.differentiating),
        "_TensorMeta": type,
        "_len_torch_dispatch_stack": always(0),
        "_get_tracing_state": nothing,
        **dict.fromkeys(
            ["_jit_set_profiling_executor", "_jit_set_profiling_mode", "_jit_set_nvfuser_enabled"], nothing
        ),
        "_log_api_usage_once": nothing,
        "_get_accelerator": lambda: _current_accelerator() or devices.CPU,
    },
    "_C._functorch": {
        "is_functorch_wrapped_tensor": lambda x: x._trace is not None,
        "is_batchedtensor": lambda x: x._trace is not None and isinstance(x._trace.level, Batch),
        "is_legacy_batchedtensor": no,
        "TransformType": SimpleNamespace(Vmap=Batch),
        "get_interpreter_stack": lambda: [SimpleNamespace(key=always(type(level))) for level in levels()] or None,
        "get_unwrapped": lambda x: x._trace.value,
    },
    "utils.data._utils.collate": {"np_str_obj_array_pattern": re.compile("[SaUO]")},
    # Devices.
    "": {
        "sym_int": sizes.whole,
        "sym_float": lambda x: x * 1.0 if sizes.is_size(x) else float(x),
        "sym_max": functools.partial(sizes.extreme_of, "max"),
        "sym_min": functools.partial(sizes.extreme_of, "min"),
        "sym_not": operator.not_,
        "sym_ite": lambda b, t, f: t if b else f,
        "get_device_module": _device_module,
        "legacy_contiguous_format": devices.contiguous_format,
    },
    "accelerator": {
        "is_available": devices.has_gpu,
        "device_count": lambda: int(devices.has_gpu()),
        "current_accelerator": _current_accelerator,
        "current_device_index": cuda.current_device,
        "set_device_index": cuda.set_device,
        "device_index": cuda.device,
        **{name: getattr(cuda, name) for name in ("synchronize", "empty_cache", "memory_allocated", "memory_reserved")},
    },
    "_C._nn": {"_parse_to": lambda *args, non_blocking=False, **named: (*_device_and_dtype(args, named), False, None)},
    **dict.fromkeys(["mps", "xpu", "mtia", "backends.mps", "backends.mkl", "backends.mkldnn"], _NO_DEVICE),
    **{f"backends.{name}": {"fp32_precision": "none"} for name in ("cudnn.conv", "cudnn.rnn", "cuda.matmul")},
    "backends.cudnn": {"version": nothing, "flags": NoEffect},
    "backends.mha": {"get_fastpath_enabled": no, "set_fastpath_enabled": nothing},
    "utils.deterministic": {"fill_uninitialized_memory": False},  # a program must not read such memory in any case
    "backends.nnpack": {"is_available": no, "set_flags": always((False,)), "flags": NoEffect},
    "backends.openmp": {"is_available": no},
    "backends.opt_einsum": {"is_available": no},
    "backends.cuda": {
        # One kernel serves for attention, whichever is asked for.
        **{f"enable_{name}_sdp": nothing for name in ("flash", "math", "mem_efficient", "cudnn")},
        **{f"{name}_sdp_enabled": no for name in ("flash", "math", "mem_efficient", "cudnn")},
        "sdp_kernel": NoEffect,
        "is_flash_attention_available": no,
        "is_built": devices.has_gpu,
    },
    "cuda": {"is_initialized": devices.gpu_in_use, "is_current_stream_capturing": no, **ON_GPU}
    | {"ipc_collect": nothing, "memory_cached": cuda.memory_reserved, "max_memory_cached": cuda.max_memory_reserved}
    | dict.fromkeys(["reset_max_memory_allocated", "reset_max_memory_cached"], cuda.reset_peak_memory_stats)
    | {"seed": nothing, "seed_all": nothing, "initial_seed": random.initial_seed},
    "cuda.nvtx": {"range": NoEffect, **dict.fromkeys(["range_push", "range_pop", "mark"], nothing)},
    # Annotations.
    "types": {"Device": devices.Device, "Number": int | float | bool, "_size": tuple | list}
    | dict.fromkeys(["_device", "_dtype"], Any),
    "nn.common_types": {
        **{f"_size_{n}_{kind}": int | tuple for n in (1, 2, 3, 4, 5, 6, "any") for kind in ("t", "opt_t")},
        **{f"_ratio_{n}_t": float | tuple for n in (2, 3, "any")},
    },
    # Modules.
    "nn.modules.module": {"_EXTRA_STATE_KEY_SUFFIX": "_extra_state"},
    # Several processes.
    **dict.fromkeys(["distributed.tensor", "distributed.tensor.placement_types"], _PLACEMENTS),
    "distributed.elastic.multiprocessing.errors": {"record": unchanged},
}

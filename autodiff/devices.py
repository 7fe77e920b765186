"""Where tensors live: in main memory, or on one NVIDIA GPU."""

import enum
import functools
import importlib.util
from typing import Any, TypeAlias

import numpy as np

from autodiff.dtypes import StandIn
from autodiff.kernels import load

__all__ = ["channels_last", "channels_last_3d", "contiguous_format", "memory_format", "preserve_format"]
__all__ += ["device", "get_default_device", "set_default_device"]


class device:
    """A device, named as "cpu" or "cuda:0"."""

    def __init__(self, type: "str | device", index: int | None = None) -> None:
        self.type, _, number = str(type).partition(":")
        if self.type not in ("cpu", "cuda", "mps") or (number and not number.isdecimal()):
            raise ValueError(f"device: expected a name such as 'cpu', got {type!r}")
        self.index = int(number) if number else index

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device('{self}')"

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, device | str) and str(self) == str(other))

    def __hash__(self) -> int:
        return hash(str(self))


CPU, CUDA = device("cpu"), device("cuda:0")
_NAMES = (str, int, device)
# What a `device` argument may be.
Device: TypeAlias = device | str | int | None


class memory_format(enum.Enum):
    """Layouts that PyTorch code asks for. They are accepted and change nothing: layout is the kernels' choice."""

    contiguous_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()
    preserve_format = enum.auto()


contiguous_format, channels_last, channels_last_3d, preserve_format = memory_format
# What a `memory_format` argument may be.
MemoryFormat: TypeAlias = memory_format | None


@functools.cache
def _obstacle() -> str | None:
    """Why the GPU cannot be used, if it cannot."""
    if not all(map(importlib.util.find_spec, ("cupy", "cudnn"))):
        return "it needs an NVIDIA GPU and the cuda extra: pip install 'tapegrad[cuda]'"
    import cupy

    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA finds no GPU"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CUDA finds no GPU ({error})"


def has_gpu() -> bool:
    """Whether tensors can move to "cuda"."""
    return _obstacle() is None


@functools.cache
def _start_gpu() -> None:
    load("cuda.runtime")


def gpu_in_use() -> bool:
    """Whether this process has asked for the GPU yet. Asking this does not start it."""
    return bool(_start_gpu.cache_info().currsize)


def resolved(wanted: Any) -> device:
    """`CPU` or `CUDA`, for None or a device or its name; or an error that says why it cannot be used."""
    if wanted is None or wanted is CPU:
        return CPU
    named = device("cuda", wanted) if type(wanted) is int else device(wanted)
    if named.type == "cpu":
        return CPU
    if obstacle := "tapegrad runs on 'cpu' and 'cuda'" if named.type != "cuda" else _obstacle():
        raise RuntimeError(f"device {named} is not available: {obstacle}")
    if named.index:
        raise RuntimeError(
            f"device {named} is not available: a process uses one GPU; choose it by CUDA_VISIBLE_DEVICES"
        )
    _start_gpu()
    return CUDA


def placed(values: Any, wanted: Any) -> Any:
    """Fresh NumPy values, on the device that `wanted` names."""
    return values if wanted is None or resolved(wanted) is CPU else load("cuda.elementwise").from_host(values)


def get_default_device() -> device:
    """Where new tensors are made: the CPU."""
    return CPU


def set_default_device(device: Device) -> None:
    """Accept the CPU, and raise for any other device."""
    if resolved(device) is not CPU:
        raise NotImplementedError('set_default_device: pass device="cuda" to each factory, or use .to("cuda")')


def parse_to(args: tuple, dtype: Any = None, device: Any = None, memory_format: Any = None) -> tuple[Any, Any]:
    """The dtype and the device that the arguments of `to` ask for, or Nones. Layout is the kernels' choice."""
    for arg in args:
        if isinstance(arg, type | np.dtype | StandIn):
            dtype = arg
        elif type(arg) in _NAMES:
            device = arg
        elif arg is not None and not isinstance(arg, bool | enum.Enum):
            dtype, device = arg.dtype, arg.device
    return None if dtype is None else np.dtype(dtype), None if device is None else resolved(device)

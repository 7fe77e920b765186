"""Where tensors live: in main memory, on one NVIDIA GPU, or on "meta", where they have a shape and no values."""

import enum
import functools
import importlib.util
import threading
from typing import Any, Self, TypeAlias

import numpy as np

from autodiff.blocks import Block
from autodiff.conventions import pytorch
from autodiff.dtypes import StandIn
from autodiff.errors import InputError
from autodiff.kernels import load

__all__ = ["channels_last", "channels_last_3d", "contiguous_format", "memory_format", "preserve_format"]
__all__ += ["device", "get_default_device", "layout", "set_default_device", "strided"]
__all__ += ["sparse_bsc", "sparse_bsr", "sparse_coo", "sparse_csc", "sparse_csr"]


# PyTorch's kinds of device. Any may be named, and only the first three used.
_TYPES = ("cpu", "cuda", "meta", "mps", "xpu", "hpu", "xla", "mtia", "ipu", "hip", "vulkan", "lazy", "privateuseone")


class _Default(threading.local):
    # Where this thread's factories make tensors, if that has been chosen.
    device: "device | None" = None


default = _Default()


class device(Block):
    """A device, named as "cpu", "cuda:0" or "meta". In its `with` block, it is where new tensors are made."""

    state = default

    def __init__(self, type: "str | int | device", index: int | None = None) -> None:
        self.type, _, number = (f"cuda:{type}" if isinstance(type, int) else str(type)).partition(":")
        if self.type not in _TYPES or (number and not number.isdecimal()):
            raise InputError(f"device: expected a name such as 'cpu', got {type!r}")
        self.index = int(number) if number else index

    def __enter__(self) -> Self:
        return self._begin({"device": self})

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        if pytorch.own_types:
            return f"device(type={self.type!r}{'' if self.index is None else f', index={self.index}'})"
        return f"device('{self}')"

    def __eq__(self, other: object) -> bool:
        kinds = device if pytorch.devices_are_no_strings else (device, str)
        return other is self or (isinstance(other, kinds) and str(self) == str(other))

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple:
        return device, (self.type,) if self.index is None else (self.type, self.index)


CPU, CUDA, META = device("cpu"), device("cuda:0"), device("meta")
BY_TYPE = {"cpu": CPU, "cuda": CUDA, "meta": META}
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


class layout(enum.Enum):
    """How a tensor stores its elements: all of them, or only some, as in `autodiff.sparse`."""

    strided = enum.auto()
    sparse_coo = enum.auto()
    sparse_csr = enum.auto()
    sparse_csc = enum.auto()
    # Programs compare with these, but no tensor has them here.
    sparse_bsr = enum.auto()
    sparse_bsc = enum.auto()

    def __repr__(self) -> str:
        return f"torch.{self.name}"

    __str__ = __repr__


strided, sparse_coo, sparse_csr, sparse_csc, sparse_bsr, sparse_bsc = layout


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
    """`CPU`, `CUDA` or `META`, for None or a device or its name; or an error that says why it cannot be used."""
    if wanted is None or wanted is CPU or (type(wanted) is str and wanted == "cpu"):
        return CPU
    named = wanted if type(wanted) is device else device(wanted)
    if named.type in ("cpu", "meta"):
        return BY_TYPE[named.type]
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
    if wanted is None or (target := resolved(wanted)) is CPU:
        return values
    return load("meta.runtime").constant(values) if target is META else load("cuda.elementwise").from_host(values)


def for_new_tensor(wanted: Any) -> device:
    """Where a factory makes its tensor, given its `device` argument."""
    return resolved(default.device if wanted is None else wanted)


def get_default_device() -> device:
    """Where this thread's factories make tensors: the CPU, unless `set_default_device` or `with device` says so."""
    return for_new_tensor(None)


def set_default_device(device: Device) -> None:
    """Choose where this thread's factories make tensors, when they are given no `device`."""
    default.device = None if resolved(device) is CPU else resolved(device)


def parse_to(args: tuple, dtype: Any = None, device: Any = None, memory_format: Any = None) -> tuple[Any, Any]:
    """The dtype and the device that the arguments of `to` ask for, or Nones. Layout is the kernels' choice."""
    for arg in args:
        if type(arg) in _NAMES:
            device = arg
        elif isinstance(arg, (StandIn, type, np.dtype)):
            dtype = arg
        elif arg is not None and not isinstance(arg, (bool, enum.Enum)):
            dtype, device = arg.dtype, arg.device
    dtype = dtype.dtype if isinstance(dtype, StandIn) else dtype
    return None if dtype is None else np.dtype(dtype), None if device is None else resolved(device)

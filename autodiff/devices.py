"""Where tensors live. There is one device, the CPU."""

import enum
from typing import Any

import numpy as np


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
        return isinstance(other, device | str) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


CPU = device("cpu")


class memory_format(enum.Enum):
    """Layouts that PyTorch code asks for. They are accepted and change nothing: layout is the kernels' choice."""

    contiguous_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()
    preserve_format = enum.auto()


contiguous_format, channels_last, channels_last_3d, preserve_format = memory_format


def check_device(wanted: Any) -> None:
    """Raise unless `wanted` is None or names the CPU."""
    if wanted is not None and wanted is not CPU and device(wanted).type != "cpu":
        raise RuntimeError(f"device {wanted} is not available: tapegrad runs on the CPU")


def get_default_device() -> device:
    """Where new tensors are made: the CPU."""
    return CPU


def set_default_device(device: Any) -> None:
    """Accept the CPU, and raise for any other device."""
    check_device(device)


def parse_to(args: tuple, dtype: Any = None, device: Any = None, memory_format: Any = None) -> np.dtype | None:
    """The dtype that the arguments of `to` ask for, if any. Layout is the kernels' choice, so a format is ignored."""
    check_device(device)
    for arg in args:
        if isinstance(arg, str | type(CPU)):
            check_device(arg)
        elif arg is not None and not isinstance(arg, bool | enum.Enum):
            dtype = arg if isinstance(arg, type | np.dtype) else arg.dtype
    return None if dtype is None else np.dtype(dtype)

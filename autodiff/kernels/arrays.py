"""What kernels take: NumPy's arrays and scalars, and arrays on other devices. Each names its own `device`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from autodiff.dtypes import bfloat16

# The other kinds have as much of NumPy's interface as ops use, so annotations name only this one.
Array: TypeAlias = np.ndarray
# The types of what NumPy itself can read, and of an absent operand. A planned array is not one, whatever its device.
ON_HOST = frozenset({np.ndarray, type(None), bfloat16.type, *(np.dtype(code).type for code in np.typecodes["All"])})
# With this base, type checkers let a device's array pass for NumPy's.
_ArrayLike: Any = object


class DeviceArray(_ArrayLike):
    """An array outside main memory. A back end's subclass answers NumPy's functions, and has these besides."""

    __slots__ = ()

    device: str
    address: int
    # A copy in main memory; a copy with the same strides; and the view at (offset, shape, strides, dtype).
    to_host: Callable[[], np.ndarray]
    same_layout_copy: Callable[[], Any]
    at: Callable[..., Any]
    # `scipy.<module>.<name>(*args)` on this device, for (module, name, *args).
    call_scipy: Callable[..., Any]
    # Whether every one of these integers is in [low, stop).
    lies_within: Callable[[int, int], bool]


def is_on_gpu(array: Any) -> bool:
    """Whether it is an array, planned or real, outside main memory."""
    return getattr(array, "device", "cpu") != "cpu"


def as_array(value: Any) -> Any:
    """A NumPy scalar as an array without axes. An array, on any device, stays as it is."""
    return value if isinstance(value, DeviceArray) else np.asarray(value)


def to_host(array: Any) -> Any:
    """An array in main memory: itself, or a copy from its device."""
    return array.to_host() if isinstance(array, DeviceArray) else array


def is_one_number(host: Array) -> bool:
    """Whether a NumPy value has no axes, or only repeats one number. Those may mix with arrays on any device."""
    return not host.ndim or (host.size > 1 and not any(step for step in host.strides))


def mixed_devices(name: str, host: Array) -> RuntimeError:
    """The error for a NumPy array among arrays on the GPU."""
    return RuntimeError(
        f"{name}: expected all tensors on one device, but one of shape {host.shape} is on the cpu and another on "
        'cuda; move them with .to("cuda") or .cpu()'
    )


def no_gpu_form(name: str) -> NotImplementedError:
    """The error for work that only the CPU can do."""
    return NotImplementedError(f"{name} has no GPU form: move the tensor to main memory with .cpu()")

"""Switching autocast on and off, and asking about it. `ops/casting.py` says what it does to each function."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import numpy as np

from autodiff import devices, dtypes
from autodiff.core import Tensor, mode, using
from autodiff.dtypes import DType
from autodiff.ops.casting import Region, is_castable, thread
from autodiff.trees import map_leaves

__all__ = [
    "autocast", "clear_autocast_cache", "get_autocast_cpu_dtype", "get_autocast_dtype", "get_autocast_gpu_dtype",
    "is_autocast_cache_enabled", "is_autocast_cpu_enabled", "is_autocast_enabled", "set_autocast_cache_enabled",
    "set_autocast_dtype", "set_autocast_enabled",
]  # fmt: skip

F = TypeVar("F", bound=Callable)
# Scripts name the last two as well, where they have no such device.
_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


def type_of(device: Any, name: str) -> str:
    """The type of a device, which is given as such or by its name."""
    if (kind := str(device).partition(":")[0]) not in _DEVICE_TYPES:
        raise ValueError(f"{name}: expected a type of device, such as 'cpu' or 'cuda', got {device!r}")
    return kind


def _dtype_setting(device_type: str, name: str) -> str:
    return "cpu_dtype" if type_of(device_type, name) == "cpu" else "gpu_dtype"


def _can_enable(device_type: str, dtype: np.dtype) -> bool:
    """Whether autocast can lower to this dtype there. If it cannot, the user is told."""
    if device_type == "cpu" and dtype in dtypes.NARROW_FLOATS:
        return True
    if device_type == "cpu":
        problem = f"it lowers to bfloat16 or float16, not to {dtype}"
    elif device_type != "cuda" or not devices.has_gpu():
        problem = f"there is no {device_type} device; autocast('cpu') lowers the precision on the CPU"
    elif dtype == dtypes.bfloat16:
        raise RuntimeError("autocast: the GPU does not take bfloat16; pass enabled=False to compute in float32")
    else:
        problem = "it is not implemented on the GPU, where ops keep the dtypes of their inputs"
    warnings.warn(f"autocast is disabled: {problem}", stacklevel=3)
    return False


class autocast(Region):
    """A block, or a decorator, in which products and convolutions run in 16 bits, and losses in float32.

    `dtype` is bfloat16 or float16; by default that of the region around this one, or else bfloat16. `enabled=False`
    switches it off inside another region. It holds for this thread's tensors on the CPU, and not in a backward pass.
    A tensor that is used several times is cast once, unless `cache_enabled` is false.
    """

    def __init__(
        self, device_type: str = "cpu", dtype: DType = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        self.device = type_of(device_type, "autocast")
        self.fast_dtype = get_autocast_dtype(self.device) if dtype is None else np.dtype(dtype)
        self._enabled = bool(enabled) and _can_enable(self.device, self.fast_dtype)
        self._changes: dict[str, Any] = {_dtype_setting(self.device, "autocast"): self.fast_dtype}
        if cache_enabled is not None:
            self._changes["shares_casts"] = bool(cache_enabled)

    def __enter__(self) -> Self:
        dtype = mode.autocast if self.device != "cpu" else self.fast_dtype if self._enabled else None
        return self._open(dtype, thread.settings._replace(**self._changes))

    def __call__(self, function: F) -> F:
        if not callable(function):
            raise TypeError(f"autocast: expected a function to decorate, got a {type(function).__name__}")

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(F, call)


def is_autocast_available(device_type: str) -> bool:
    """Whether autocast lowers the precision on this type of device. Only on the CPU does it."""
    return type_of(device_type, "is_autocast_available") == "cpu"


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether autocast is on for a type of device. As in PyTorch, the default asks about the GPU."""
    return type_of(device_type, "is_autocast_enabled") == "cpu" and mode.autocast is not None


def get_autocast_dtype(device_type: str) -> np.dtype:
    """The dtype that autocast lowers to on a type of device, or would if it were on."""
    return getattr(thread.settings, _dtype_setting(device_type, "get_autocast_dtype"))


def is_autocast_cache_enabled() -> bool:
    """Whether the uses of a tensor share one cast."""
    return thread.settings.shares_casts


def set_autocast_enabled(device_type: str, enabled: bool) -> None:
    """Switch autocast on or off for this thread, until the innermost region ends."""
    kind, dtype = type_of(device_type, "set_autocast_enabled"), get_autocast_dtype(device_type)
    is_on = enabled and _can_enable(kind, dtype)
    if kind == "cpu":
        mode.autocast = dtype if is_on else None


def set_autocast_dtype(device_type: str, dtype: DType) -> None:
    """Choose the dtype that autocast lowers to on this thread, until the innermost region ends."""
    changes: dict[str, Any] = {_dtype_setting(device_type, "set_autocast_dtype"): np.dtype(dtype)}
    thread.settings = thread.settings._replace(**changes)
    set_autocast_enabled("cpu", is_autocast_enabled("cpu"))


def set_autocast_cache_enabled(enabled: bool) -> None:
    """Choose whether the uses of a tensor share one cast, until the innermost region ends."""
    thread.settings = thread.settings._replace(shares_casts=bool(enabled))


def clear_autocast_cache() -> None:
    """Free the casts that this thread's region keeps. No result depends on that, since none is ever stale."""
    if thread.casts is not None:
        thread.casts.clear()


def is_autocast_cpu_enabled() -> bool:
    """An older spelling of `is_autocast_enabled("cpu")`."""
    return is_autocast_enabled("cpu")


def get_autocast_cpu_dtype() -> np.dtype:
    """An older spelling of `get_autocast_dtype("cpu")`."""
    return get_autocast_dtype("cpu")


def get_autocast_gpu_dtype() -> np.dtype:
    """An older spelling of `get_autocast_dtype("cuda")`."""
    return get_autocast_dtype("cuda")


def custom_fwd(fwd: Callable | None = None, *, device_type: str, cast_inputs: DType = None) -> Any:
    """Decorate the `forward(ctx, ...)` of a `Function` whose `backward` has `custom_bwd`.

    With `cast_inputs`, a call under autocast gets its float tensors in that dtype, and runs with autocast off.
    """
    kind = type_of(device_type, "custom_fwd")
    if fwd is None:
        return functools.partial(custom_fwd, device_type=kind, cast_inputs=cast_inputs)

    def converted(x: Any) -> Any:
        return x.to(cast_inputs) if isinstance(x, Tensor) and is_castable(x) else x

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        is_on = is_autocast_enabled(kind)
        ctx._dtype, ctx._fwd_used_autocast = get_autocast_dtype(kind), is_on and cast_inputs is None
        if not is_on or cast_inputs is None:
            return fwd(ctx, *args, **kwargs)
        with using(autocast=None):
            return fwd(ctx, *map_leaves(converted, args), **map_leaves(converted, kwargs))

    return forward


def custom_bwd(bwd: Callable | None = None, *, device_type: str) -> Any:
    """Decorate the `backward` of a `Function`, so that it runs under autocast if its `custom_fwd` did."""
    kind = type_of(device_type, "custom_bwd")
    if bwd is None:
        return functools.partial(custom_bwd, device_type=kind)

    @functools.wraps(bwd)
    def backward(ctx: Any, *gradients: Any) -> Any:
        if not hasattr(ctx, "_fwd_used_autocast"):
            raise RuntimeError("custom_bwd: the Function's forward needs the decorator custom_fwd")
        with autocast(kind, ctx._dtype, ctx._fwd_used_autocast):
            return bwd(ctx, *gradients)

    return backward

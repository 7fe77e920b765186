"""Older spellings of `amp`, for the GPU."""

from collections.abc import Callable
from typing import Any

from autodiff import dtypes
from autodiff.amp import regions, scaling
from autodiff.dtypes import DType

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


class autocast(regions.autocast):
    """`amp.autocast("cuda", ...)`."""

    def __init__(self, enabled: bool = True, dtype: DType = dtypes.float16, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(scaling.GradScaler):
    """`amp.GradScaler("cuda", ...)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)


def custom_fwd(fwd: Callable | None = None, *, cast_inputs: DType = None) -> Any:
    """`amp.custom_fwd` with `device_type="cuda"`."""
    return regions.custom_fwd(fwd, device_type="cuda", cast_inputs=cast_inputs)


def custom_bwd(bwd: Callable) -> Any:
    """`amp.custom_bwd` with `device_type="cuda"`."""
    return regions.custom_bwd(bwd, device_type="cuda")

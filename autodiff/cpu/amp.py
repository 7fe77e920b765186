"""Older spellings of `amp`, for the CPU."""

from typing import Any

from autodiff import dtypes
from autodiff.amp import regions, scaling
from autodiff.dtypes import DType

__all__ = ["GradScaler", "autocast"]


class autocast(regions.autocast):
    """`amp.autocast("cpu", ...)`."""

    def __init__(self, enabled: bool = True, dtype: DType = dtypes.bfloat16, cache_enabled: bool = True) -> None:
        super().__init__("cpu", dtype, enabled, cache_enabled)


class GradScaler(scaling.GradScaler):
    """`amp.GradScaler("cpu", ...)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cpu", *args, **kwargs)

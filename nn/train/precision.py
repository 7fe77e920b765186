"""The `precision` of `fit` and `evaluate`."""

import contextlib
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, dtypes
from autodiff.dtypes import DType
from autodiff.trees import leaves, map_leaves

from ..module import Module

_CHOICES = (dtypes.float32, dtypes.bfloat16, dtypes.float16)


def checked_precision(name: str, precision: DType, model: Module) -> np.dtype | None:
    """The dtype that `precision` names, or None."""
    if precision is None:
        return None
    dtype = next((choice for choice in _CHOICES if str(precision) == choice.name or precision is choice.type), None)
    if dtype is None:
        raise ValueError(f"{name}: precision must be 'float32', 'bfloat16' or 'float16', got {precision!r}")
    if dtype in dtypes.NARROW_FLOATS:
        for key, x in model.named_parameters():
            if x.is_cuda or x.dtype == dtypes.float64:
                raise ValueError(f"{name}: {dtype} needs float32 weights on the CPU; {key} is {x.dtype} on {x.device}")
    return dtype


def computing_in(precision: np.dtype | None) -> contextlib.AbstractContextManager:
    """The block for a model and its loss. With None, the caller's autocast holds."""
    if precision is None:
        return contextlib.nullcontext()
    return ad.autocast("cpu", precision) if precision in dtypes.NARROW_FLOATS else ad.autocast("cpu", enabled=False)


def _is_narrow(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in dtypes.NARROW_FLOATS


def for_metrics(output: Any) -> Any:
    """A model's output with float32 in place of 16-bit floats, in which sums and coordinates would be too coarse."""
    if not any(map(_is_narrow, leaves(output))):
        return output  # in containers of its own classes
    return map_leaves(lambda x: x.float() if _is_narrow(x) else x, output)

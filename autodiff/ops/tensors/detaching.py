"""Aliases without a history: `detach` and `data`."""

from typing import Any

from autodiff import dtypes
from autodiff.core import Tensor, refresh, share, storage_of, tape, wrap
from autodiff.ops.aliasing import detached
from autodiff.ops.declare import method, op


@op
def detach(input: Tensor) -> Tensor:
    """An alias of the same memory that has no history and takes no gradient."""
    refresh(input)
    if input._trace is not None:
        return detached(input)
    storage_of(input).has_twin = True
    alias = wrap(input._array)
    share(alias, input, input._recipe)
    return alias


@method
def detach_(tensor: Tensor) -> Tensor:
    """Drop this tensor's history, and return it."""
    refresh(tensor)
    if tensor._trace is not None:
        raise RuntimeError("detach_ cannot run inside a transform: use detach()")
    tensor._node = tensor._base = None
    return tensor


def _set_data(tensor: Tensor, value: Any) -> None:
    value = detach(value)
    refresh(tensor)
    if tensor._trace is not None or value._trace is not None:
        raise RuntimeError("data cannot be assigned inside a transform")
    new, old = value._array, tensor._array
    changes = new.shape != old.shape or new.dtype != old.dtype or value.device is not tensor.device
    node = tensor._node
    if changes and node is not None and (node.op is not None or value.dtype not in dtypes.INEXACT):
        raise RuntimeError(f"data: a tensor that requires grad cannot become {value.dtype} of shape {value.shape}")
    tensor._array, tensor._base = value._array, None
    share(tensor, value, value._recipe)
    if changes and tensor._grad is not None:
        tensor._grad = None
    if changes and node is not None:
        tensor._node = tape.leaf(tensor)
        tensor._node.hooks = node.hooks


Tensor.data = property(detach, _set_data, doc="`detach()`. Assigning to it swaps the values, and keeps the history.")  # type: ignore[assignment]

"""Building a module without initialising it, and PyTorch's requests for a layout of its weights."""

from typing import Any, TypeVar

from ..module import Module

__all__ = ["convert_conv2d_weight_memory_format", "convert_conv3d_weight_memory_format", "skip_init"]
_M = TypeVar("_M", bound=Module)


def skip_init(module_cls: type[_M], *args: Any, **kwargs: Any) -> _M:
    """A module whose parameters and buffers have memory, but no values yet. Its constructor must take `device`."""
    device = kwargs.pop("device", None) or "cpu"
    return module_cls(*args, **kwargs, device="meta").to_empty(device=device)


def convert_conv2d_weight_memory_format(module: _M, memory_format: Any) -> _M:
    """`module.to(memory_format=memory_format)`, which changes nothing: the kernels choose their own layouts."""
    return module.to(memory_format=memory_format)


convert_conv3d_weight_memory_format = convert_conv2d_weight_memory_format

"""Building a module without initialising it, and PyTorch's requests for a layout of its weights."""

from typing import Any, TypeVar

from ..module import Module

__all__ = ["convert_conv2d_weight_memory_format", "convert_conv3d_weight_memory_format", "skip_init"]
_M = TypeVar("_M", bound=Module)


def factory_kwargs(kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """The `device`, `dtype` and `memory_format` for a constructor's tensors, given directly or as `factory_kwargs`."""
    direct = dict(kwargs or {})
    nested = direct.pop("factory_kwargs", {})
    if wrong := (direct.keys() - {"device", "dtype", "memory_format"}) | (direct.keys() & nested.keys()):
        raise TypeError(f"factory_kwargs: {sorted(wrong)} are unknown, or given twice")
    return nested | direct


def skip_init(module_cls: type[_M], *args: Any, **kwargs: Any) -> _M:
    """A module whose parameters and buffers have memory, but no values yet. Its constructor must take `device`."""
    device = kwargs.pop("device", None) or "cpu"
    return module_cls(*args, **kwargs, device="meta").to_empty(device=device)


def convert_conv2d_weight_memory_format(module: _M, memory_format: Any) -> _M:
    """`module.to(memory_format=memory_format)`, which changes nothing: the kernels choose their own layouts."""
    return module.to(memory_format=memory_format)


convert_conv3d_weight_memory_format = convert_conv2d_weight_memory_format
"""`convert_conv2d_weight_memory_format`, for 3-D convolutions."""

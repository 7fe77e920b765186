"""What torchvision's compiled libraries would define, answered by `nn.ops` and `nn.data.io`."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from autodiff.library import Operator


def _ours(package: str, name: str) -> Callable:
    """A function that loads at its first call, so that importing torchvision stays fast."""
    return lambda *args, **kwargs: getattr(importlib.import_module(f"autodiff.nn.{package}"), name)(*args, **kwargs)


def _pooling(name: str, has_second_result: bool = True) -> Callable:
    def pool(input: Any, rois: Any, scale: float, height: int, width: int, *options: Any) -> Any:
        pooled = _ours("ops", name)(input, rois.detach(), (height, width), scale, *options)
        return (pooled, None) if has_second_result else pooled  # only torchvision's own gradient reads the second

    return pool


def _deform_conv2d(input: Any, weight: Any, offset: Any, mask: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, mask = options[:2], options[2:4], options[4:6], mask if options[-1] else None
    return _ours("ops", "deform_conv2d")(input, offset, weight, bias, stride, padding, dilation, mask)


_KERNELS: dict[str, Callable | None] = {
    "torchvision::_cuda_version": lambda: -1,
    "torchvision::deform_conv2d": _deform_conv2d,
    "torchvision::roi_align": _pooling("roi_align", has_second_result=False),
    **{f"torchvision::{name}": _pooling(name) for name in ("roi_pool", "ps_roi_align", "ps_roi_pool")},
    **{f"torchvision::{name}": _ours("ops", name) for name in ("nms", "box_iou_rotated")},
    **{f"image::{name}": _ours("data.io", name) for name in ("read_file", "write_file", "encode_jpeg", "encode_png")},
    **{f"image::decode_{kind}": _ours("data.io", f"decode_{kind}") for kind in ("image", "jpeg", "png", "gif", "webp")},
}
# torchvision attaches rules to these as it loads. Ours have their own gradients, and there are no quantised tensors.
_KERNELS |= {f"torchvision::_{name}_backward": None for name in ("roi_align", "roi_pool", "deform_conv2d")}
_KERNELS |= {f"torchvision::{name}": None for name in ("_ps_roi_align_backward", "_ps_roi_pool_backward")}
_KERNELS |= {"torchvision::qnms": None, "torchvision::qroi_align": None}

for _name, _kernel in _KERNELS.items():
    _operator = Operator(_name, inspect.signature(lambda *args: None))
    if _kernel is not None:
        _operator.register_kernel("Autograd", _kernel)

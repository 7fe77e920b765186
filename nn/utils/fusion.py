"""Folding an evaluating batch norm into the layer before it."""

import copy
from typing import Any

import autodiff as ad
from autodiff import Tensor

from ..parameter import Parameter

__all__ = ["fuse_conv_bn_eval", "fuse_conv_bn_weights", "fuse_linear_bn_eval", "fuse_linear_bn_weights"]


@ad.no_grad()
def _folded(
    weight: Tensor, bias: Tensor | None, norm: tuple, transpose: bool, groups: int = 1
) -> tuple[Parameter, Parameter]:
    mean, variance, eps, gain, shift = norm
    scale = (variance + eps).rsqrt() * (1 if gain is None else gain)
    # A transposed weight is (in, out / groups, ...), and each group of inputs serves its own outputs.
    factors = scale.reshape(groups, -1).repeat_interleave(len(weight) // groups, 0) if transpose else scale
    new_weight = weight * factors.reshape(*factors.shape, *[1] * (weight.ndim - factors.ndim))
    new_bias = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
    return (
        Parameter(new_weight.to(weight.dtype), weight.requires_grad),
        Parameter(new_bias.to((weight if bias is None else bias).dtype), bias is not None and bias.requires_grad),
    )


def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    """The weight and bias of a convolution that includes a batch norm of running mean `bn_rm` and variance `bn_rv`."""
    return _folded(conv_w, conv_b, (bn_rm, bn_rv, bn_eps, bn_w, bn_b), transpose)


def fuse_linear_bn_weights(
    linear_w: Tensor, linear_b: Tensor | None, bn_rm: Tensor, bn_rv: Tensor, bn_eps: float, bn_w: Tensor, bn_b: Tensor
) -> tuple[Parameter, Parameter]:
    """`fuse_conv_bn_weights` for a dense layer."""
    return _folded(linear_w, linear_b, (bn_rm, bn_rv, bn_eps, bn_w, bn_b), False)


def fuse_conv_bn_eval(conv: Any, bn: Any, transpose: bool = False) -> Any:
    """A copy of `conv` that gives `bn(conv(x))`. Both must be in evaluation mode."""
    if conv.training or bn.training or bn.running_mean is None:
        raise ValueError("only a batch norm with running statistics can be fused, and only in evaluation mode")
    fused, norm = copy.deepcopy(conv), (bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias)
    transpose = transpose or getattr(conv, "transposed", False)
    fused.weight, fused.bias = _folded(conv.weight, conv.bias, norm, transpose, getattr(conv, "groups", 1))
    return fused


def fuse_linear_bn_eval(linear: Any, bn: Any) -> Any:
    """A copy of `linear` that gives `bn(linear(x))` for x of shape (N, features). Both must be in evaluation mode."""
    return fuse_conv_bn_eval(linear, bn)

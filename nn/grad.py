"""The gradients of convolutions, as functions, for the `backward` of a custom `Function`."""

from collections.abc import Callable, Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor

from .functional.convolution import conv1d, conv2d, conv3d

__all__ = ["conv1d_input", "conv1d_weight", "conv2d_input", "conv2d_weight", "conv3d_input", "conv3d_weight"]


def _transposed(linear: Callable[[Tensor], Tensor], shape: Sequence[int], g: Tensor, other: Tensor) -> Tensor:
    """The transpose of a linear function on tensors of `shape`, applied to g."""
    is_tracked = ad.is_grad_enabled() and (g.requires_grad or other.requires_grad)
    with ad.enable_grad():
        x = g.new_zeros(tuple(shape)).requires_grad_()
        return ad.autograd.grad(linear(x), x, g, create_graph=is_tracked)[0]


def _gradients_of(conv: Callable) -> tuple[Callable, Callable]:
    def of_input(input_size: Sequence[int], weight: Tensor, grad_output: Tensor, *args: Any, **options: Any) -> Tensor:
        """The input's gradient. Further arguments are `stride`, `padding`, `dilation` and `groups`."""
        return _transposed(lambda x: conv(x, weight, None, *args, **options), input_size, grad_output, weight)

    def of_weight(input: Tensor, weight_size: Sequence[int], grad_output: Tensor, *args: Any, **options: Any) -> Tensor:
        """The weight's gradient. Further arguments are `stride`, `padding`, `dilation` and `groups`."""
        return _transposed(lambda w: conv(input, w, None, *args, **options), weight_size, grad_output, input)

    return of_input, of_weight


conv1d_input, conv1d_weight = _gradients_of(conv1d)
conv2d_input, conv2d_weight = _gradients_of(conv2d)
conv3d_input, conv3d_weight = _gradients_of(conv3d)

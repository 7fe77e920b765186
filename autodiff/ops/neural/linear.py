"""The dense layer."""

from autodiff import kernels
from autodiff.core import Array, Tensor, primitive
from autodiff.ops.neural.kept_weights import packed_for_linear


def linear_composite(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight.T if bias is None else x @ weight.T + bias


@primitive(
    composite=linear_composite,
    first_order=lambda g, x, weight, needs: kernels.linear_backward(g, x, weight, needs=needs),
)
def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    return kernels.linear(x, packed_for_linear(x, weight), bias)

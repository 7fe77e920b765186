"""The dense layer."""

import math

from autodiff import kernels
from autodiff.core import Array, Tensor, primitive
from autodiff.ops.neural.kept_weights import packed_for_linear


def linear_composite(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` in other ops. A 16-bit x may meet float32 parameters, and keeps its dtype."""
    product = x @ weight.to(x.dtype).T
    return product if bias is None else (product + bias).to(x.dtype)


def _as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@primitive(
    x=lambda g, weight: g @ weight,
    weight=lambda g, x: _as_rows(g).mT @ _as_rows(x),
    bias=lambda g: g,
    composite=linear_composite,
    first_order=lambda g, x, weight, needs: kernels.linear_backward(g, x, weight, needs=needs),
)
def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    return kernels.linear(x, packed_for_linear(x, weight), bias)

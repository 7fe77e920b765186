"""Kernels that go on to add a `skip` and to apply an activation, as the ops that patterns make of several.

The tape never sees these: it has the ops that they replace, whose bits they give. Only 16-bit floats
differ, since they are rounded once.
"""

import functools
from typing import Any

from autodiff import kernels
from autodiff.core import Array, Tensor, array_op
from autodiff.kernels import Formula
from autodiff.kernels.formula import IDENTITY, Activation
from autodiff.ops.neural.activation import gelu, gelu_tanh, hardsigmoid, hardswish, mish, relu6, silu
from autodiff.ops.neural.kept_weights import packed_for_conv, packed_for_linear
from autodiff.ops.pointwise.conditional import relu
from autodiff.ops.pointwise.transcendental import sigmoid, tanh

ACTIVATIONS: dict[str, Any] = {
    function.__name__: function
    for function in (relu, relu6, silu, hardswish, gelu, gelu_tanh, mish, sigmoid, hardsigmoid, tanh)
}


def activated(y: Tensor, activation: str | None) -> Tensor:
    """The activation of this name, or y itself for None."""
    return y if activation is None else ACTIVATIONS[activation](y)


@functools.cache
def kernel_activation(activation: str | Formula | None) -> Activation:
    """An activation, from its op's own declaration, for a kernel to apply. A formula serves only going forward."""
    if not isinstance(activation, str):
        return IDENTITY._replace(value=activation) if activation else IDENTITY
    op = ACTIVATIONS[activation].op
    return Activation(op.formula, Formula(lambda g, x: op.rule(0)(g, (x, op.formula.function(x), None), {}), 2))


@array_op("fused_conv")
def fused_conv(skip: Any, x: Array, weight: Array, bias: Any, *norm: Any, activation: Any, **options: Any) -> Array:
    """activation(batch_norm_eval(conv(x, weight, bias), *norm) + skip). `norm` may be empty, and `skip` None."""
    weight = packed_for_conv(x, weight, options["geometry"])
    return kernels.fused_conv(x, weight, bias, skip, *norm, activation=kernel_activation(activation), **options)


@array_op("fused_linear")
def fused_linear(skip: Any, x: Array, weight: Array, bias: Any, *norm: Any, activation: Any, **options: Any) -> Array:
    """The same for `linear`."""
    weight = packed_for_linear(x, weight)
    return kernels.fused_linear(x, weight, bias, skip, *norm, activation=kernel_activation(activation), **options)


@array_op("fused_matmul")
def fused_matmul(skip: Any, a: Array, b: Array, *norm: Any, activation: Any, **options: Any) -> Array:
    """The same for the product of two matrices."""
    return kernels.fused_linear(
        a, b.transpose(), None, skip, *norm, activation=kernel_activation(activation), **options
    )


@array_op("fused_norm")
def fused_norm(skip: Any, x: Array, *norm: Any, activation: Any, eps: float) -> Array:
    """The same for x itself, and a normalisation by given moments: of the batch, or of groups."""
    return kernels.normalize(x, *norm, skip, eps=eps, activation=kernel_activation(activation))

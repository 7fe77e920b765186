"""Dense layers."""

from autodiff.core import Tensor, as_operand
from autodiff.errors import InputError
from autodiff.kernels import REGISTRY, tuning
from autodiff.ops.casting import listed
from autodiff.ops.declare import accumulating
from autodiff.ops.neural import linear as ops
from autodiff.ops.routes.records import remembered
from autodiff.ops.tensors.conversion import layer_operands, operands_like

__all__ = ["bilinear", "linear"]


@remembered
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias: (..., in), (out, in) and (out,) give (..., out)."""
    x, weight, bias = layer_operands((input,), weight if isinstance(weight, Tensor) else as_operand(weight), bias)
    shape = weight._array.shape
    if len(shape) not in (1, 2) or x._array.shape[-1:] != shape[-1:]:
        raise InputError(f"linear: an input of shape {x.shape} does not fit a weight of shape {shape}")
    has_usual_shapes = len(shape) == 2 and (bias is None or bias._array.shape == shape[:1])
    if has_usual_shapes and weight._array.dtype in REGISTRY["linear"].dtypes:
        if x._array.size * shape[0] <= tuning.FUSED_PRODUCT_ELEMENTS * shape[1]:
            return ops.linear(x, weight, bias)
        return ops.linear.deferred((*x._array.shape[:-1], shape[0]), x, weight, bias)
    return ops.linear_composite(x, weight, bias)


@listed
@accumulating(like="weight")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input1ᵀ W input2 + bias for each output: (..., in1), (..., in2) and (out, in1, in2) give (..., out)."""
    weight = as_operand(weight)
    x, y = operands_like(weight, input1, input2)
    if weight.shape[1:] != x.shape[-1:] + y.shape[-1:] or x.shape[:-1] != y.shape[:-1]:
        raise InputError(f"bilinear: inputs of shapes {x.shape} and {y.shape} do not fit a weight of {weight.shape}")
    return linear((x[..., :, None] * y[..., None, :]).flatten(-2), weight.flatten(1), bias)

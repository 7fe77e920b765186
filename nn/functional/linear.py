"""Dense layers and lookups."""

from typing import Any

import autodiff as ad
from autodiff import Tensor
from autodiff.core.tensor import as_operand
from autodiff.kernels.general import FLOATS
from autodiff.kernels.lookups import Lookup
from autodiff.ops.index.gathering import as_index
from autodiff.ops.index.lookups import gather_along
from autodiff.ops.neural import linear as ops
from autodiff.ops.neural.losses import checked_labels
from autodiff.ops.tensors.conversion import operands_like

__all__ = ["bilinear", "embedding", "linear", "one_hot"]
_EMBEDDING = Lookup("embedding", 0)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias: (..., in), (out, in) and (out,) give (..., out)."""
    weight = as_operand(weight)
    x, bias = operands_like(weight, input, bias)
    shape = weight._array.shape
    if len(shape) not in (1, 2) or x._array.shape[-1:] != shape[-1:]:
        raise ValueError(f"linear: an input of shape {x.shape} does not fit a weight of shape {shape}")
    if len(shape) == 2 and weight._array.dtype in FLOATS and (bias is None or bias._array.shape == shape[:1]):
        return ops.linear(x, weight, bias)
    return ops.linear_composite(x, weight, bias)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input1ᵀ W input2 + bias for each output: (..., in1), (..., in2) and (out, in1, in2) give (..., out)."""
    weight = as_operand(weight)
    x, y = operands_like(weight, input1, input2)
    if weight.shape[1:] != x.shape[-1:] + y.shape[-1:] or x.shape[:-1] != y.shape[:-1]:
        raise ValueError(f"bilinear: inputs of shapes {x.shape} and {y.shape} do not fit a weight of {weight.shape}")
    return linear((x[..., :, None] * y[..., None, :]).flatten(-2), weight.flatten(1), bias)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` (count, width) at the indices `input` (...), as (..., width).

    Row `padding_idx` gets no gradient. With `max_norm`, the rows used are first shrunk to it in place. With
    `scale_grad_by_freq`, a row's gradient is divided by its number of uses. Gradients are dense, whatever `sparse` is.
    """
    weight = as_operand(weight)
    if weight.ndim != 2:
        raise ValueError(f"embedding: expected a weight of shape (count, width), got {weight.shape}")
    count = weight.shape[0]
    if padding_idx is not None and not -count <= padding_idx < count:
        raise IndexError(f"embedding: padding_idx {padding_idx} is out of range for {count} rows")
    index = as_index(input, "embedding")
    if max_norm is not None:
        with ad.no_grad():
            rows = gather_along(weight, index, how=_EMBEDDING)
            norms = rows.norm(norm_type, -1, keepdim=True)
            weight[index] = ad.where(norms > max_norm, rows * max_norm / (norms + 1e-7), rows)
    rows = gather_along(weight, index, how=_EMBEDDING)
    if scale_grad_by_freq:
        uses = ad.bincount(index.flatten(), minlength=count)[index]
        rows = rows.detach() + (rows - rows.detach()) / uses[..., None]
    return rows if padding_idx is None else ad.where((index == padding_idx % count)[..., None], rows.detach(), rows)


def one_hot(tensor: Any, num_classes: int = -1) -> Tensor:
    """Indices (...) as int64 rows (..., num_classes) with a 1 at the index; by default, as wide as needed."""
    tensor = as_operand(tensor)
    count = int(tensor.amax()) + 1 if num_classes == -1 else num_classes
    return (
        checked_labels(tensor, count=count, name="one_hot")[..., None] == ad.arange(count, device=tensor.device)
    ).long()

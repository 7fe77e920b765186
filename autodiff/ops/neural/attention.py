"""Scaled dot-product attention: fused, and in separate ops that keep hidden keys out of the sums."""

import math
from collections.abc import Callable

from autodiff import kernels
from autodiff.core import Array, Tensor, primitive
from autodiff.ops.declare import accumulating
from autodiff.ops.neural.softmax import softmax
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.views import swap_last
from autodiff.ops.tensors.creation import arange


def with_causal_mask(mask: Tensor | None, q: Tensor, keys: int) -> Tensor:
    """An additive mask that also hides from each query of q (..., L, E) the keys that come after it."""
    later = arange(keys, device=q.device) > arange(q.shape[-2], device=q.device)[:, None]
    return where(later, -math.inf, q.new_zeros(()) if mask is None else mask)


@primitive(
    x=lambda g, y, mask: visible_sum(g, y, mask),
    y=lambda g, x, mask: visible_sum(swap_last(g), x, swap_last(mask)),
    structure="bilinear",
    batching="expand",
    on_arrays=True,
)
def visible_scores(x: Array, y: Array, mask: Array) -> Array:
    """x yᵀ, but some finite number where the mask is -inf. The gradient that it gets must be 0 or NaN there."""
    return kernels.masked_matmul(x, swap_last(y), mask, hides_results=True)


@primitive(
    weights=lambda g, x, mask: visible_scores(g, x, mask),
    x=lambda g, weights, mask: visible_sum(swap_last(weights), g, swap_last(mask)),
    structure="bilinear",
    batching="expand",
    on_arrays=True,
)
def visible_sum(weights: Array, x: Array, mask: Array) -> Array:
    """weights x, without the terms where the mask is -inf. The weights must be 0 or NaN there."""
    return kernels.masked_matmul(weights, x, mask, hides_results=False)


@accumulating(like="q")
def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool, dropout: Callable = lambda x: x
) -> tuple[Tensor, Tensor]:
    """Attention in separate ops: the output (..., L, F), and the weights (..., L, S). The leading axes are alike."""
    mask = with_causal_mask(mask, q, k.shape[-2]) if causal else mask
    if mask is None:
        weights = dropout(softmax(q * scale @ k.mT, -1))
        return weights @ v, weights
    hidden = mask.detach().reshape((1,) * (q.ndim - mask.ndim) + mask.shape)
    weights = dropout(softmax(visible_scores(q * scale, k, hidden) + mask, -1))
    return visible_sum(weights, v, hidden), weights


def _attention_gradients(
    g: Array, q: Array, k: Array, v: Array, mask: Array | None, scale: float, causal: bool
) -> tuple:
    return *kernels.attention_backward(g, q, k, v, mask, scale=scale, causal=causal), None


@primitive(
    composite=lambda q, k, v, mask, scale, causal: attend(q, k, v, mask, scale, causal)[0],
    first_order=_attention_gradients,
)
def attention(q: Array, k: Array, v: Array, mask: Array | None, *, scale: float, causal: bool) -> Array:
    return kernels.attention(q, k, v, mask, scale=scale, causal=causal)

"""Scaled dot-product attention."""

import numpy as np

from autodiff.kernels.arrays import Array
from autodiff.kernels.reference.softmax import softmax, softmax_backward


def _weights(q: Array, k: Array, mask: Array | None, scale: float, causal: bool) -> Array:
    scores = scale * q @ k.swapaxes(-1, -2) + (0 if mask is None else mask)
    visible = np.tri(*scores.shape[-2:], dtype=np.bool_) if causal else True
    return softmax(np.where(visible, scores, -np.inf), axis=-1, log=False)


def attention(q: Array, k: Array, v: Array, mask: Array | None, *, scale: float, causal: bool) -> Array:
    """softmax(scale q kᵀ + mask) v. If `causal`, query i sees keys 0 to i."""
    return _weights(q, k, mask, scale, causal) @ v


def attention_backward(
    g: Array, q: Array, k: Array, v: Array, mask: Array | None, *, scale: float, causal: bool
) -> tuple:
    """The gradients of `attention` for q, k and v."""
    weights = _weights(q, k, mask, scale, causal)
    slopes = scale * softmax_backward(g @ v.swapaxes(-1, -2), weights, axis=-1, log=False)
    return slopes @ k, slopes.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ g

"""Scaled dot-product attention."""

import contextlib
import functools
import math

import numpy as np

from autodiff import Tensor, dtypes
from autodiff.core import Operand, as_operand
from autodiff.errors import DtypeError, InputError
from autodiff.kernels import REGISTRY
from autodiff.ops.casting import listed
from autodiff.ops.neural import attention as ops
from autodiff.ops.routes.records import remembered
from autodiff.ops.tensors.conversion import operands_like

from .dropouts import dropout

__all__ = ["scaled_dot_product_attention"]


def additive_mask(mask: Operand, dtype: np.dtype, name: str, true_hides: bool = False) -> Tensor:
    """A mask as numbers to add to the scores. A boolean one gives -inf where it is false, or with `true_hides` true."""
    mask = as_operand(mask)
    if mask.dtype not in dtypes.BOOLEAN and mask.dtype not in dtypes.FLOATING:
        raise DtypeError(f"{name}: a mask must be boolean or float, got {mask.dtype}")
    if mask.dtype in dtypes.FLOATING:
        # A float32 mask beside 16-bit floats keeps its range and digits, since the scores are in float32 too.
        return mask if mask.dtype == dtype else mask.to(dtypes.FALLBACK[dtype])
    return mask.new_zeros(mask.shape, dtype=dtype).masked_fill(mask if true_hides else ~mask, -math.inf)


def _shared_heads(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values, with each head repeated for its group of query heads."""
    if min(x.ndim, q.ndim) < 3 or not x.shape[-3] or q.shape[-3] % x.shape[-3]:
        raise InputError(
            f"scaled_dot_product_attention: with enable_gqa, the heads (axis -3) of {x.shape} must divide {q.shape}'s"
        )
    return x if x.shape[-3] in (1, q.shape[-3]) else x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)


@functools.lru_cache(maxsize=256)
def _leading_shape(q: tuple, k: tuple, v: tuple, mask: tuple | None) -> tuple[int, ...]:
    """What the leading axes of the shapes q, k and v broadcast to, or an error if they do not fit together."""
    if min(len(q), len(k), len(v)) >= 2 and q[-1] == k[-1] and k[-2] == v[-2]:
        with contextlib.suppress(ValueError):
            stack = np.broadcast_shapes(q[:-2], k[:-2], v[:-2])
            scores = (*stack, q[-2], k[-2])
            if mask is None or np.broadcast_shapes(mask, scores) == scores:
                return stack
    raise InputError(
        "scaled_dot_product_attention: expected (..., L, E), (..., S, E), (..., S, F) and a mask that broadcasts to "
        f"(..., L, S), got {q}, {k}, {v} and {mask}"
    )


@remembered
@listed
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale query keyᵀ + attn_mask) value: (..., L, E), (..., S, E) and (..., S, F) give (..., L, F).

    A boolean mask is true where a query may see a key. With `is_causal`, query i also sees keys 0 to i only. A query
    that sees no key gives 0, and nothing passes between a query and a key that is hidden from it, not even a NaN.
    `scale` defaults to 1/√E. With `enable_gqa`, each head (axis -3) of key and value serves
    a group of query heads. The weights (..., L, S) are stored only for dropout, or for the gradient of a mask.
    """
    q = as_operand(query)
    if q.dtype not in dtypes.FLOATING:
        raise DtypeError(f"scaled_dot_product_attention: expected a float query, got {q.dtype}")
    k, v = operands_like(q, key, value)
    if enable_gqa:
        k, v = _shared_heads(k, q), _shared_heads(v, q)
    mask = None if attn_mask is None else additive_mask(attn_mask, q.dtype, "scaled_dot_product_attention")
    stack = _leading_shape(q.shape, k.shape, v.shape, None if mask is None else mask.shape)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)
    q, k, v = (x if x.shape[:-2] == stack else x.expand(*stack, *x.shape[-2:]) for x in (q, k, v))
    stores_weights = dropout_p or (mask is not None and mask.requires_grad)
    if stores_weights or q.dtype not in REGISTRY["attention"].dtypes or 0 in q.shape + v.shape:
        return ops.attend(q, k, v, mask, scale, is_causal, functools.partial(dropout, p=dropout_p))[0]
    return ops.attention(q, k, v, mask, scale=scale, causal=bool(is_causal))

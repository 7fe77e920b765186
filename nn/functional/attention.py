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


def _grouped(q: tuple, k: tuple, v: tuple) -> tuple | None:
    """For one query in each head, as in decoding: its shape with a head for each group, and that of the result."""
    alike = len(q) == len(k) > 2 and q[:-3] == k[:-3] and k[:-1] == v[:-1] and 0 not in q + k
    return ((*k[:-2], -1, q[-1]), (*q[:-1], v[-1])) if alike and q[-2] == 1 and q[-3] % k[-3] == 0 else None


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
    if (dtype := q._array.dtype) not in dtypes.FLOATING:
        raise DtypeError(f"scaled_dot_product_attention: expected a float query, got {q.dtype}")
    k, v = operands_like(q, key, value)
    may_group = enable_gqa and attn_mask is None and not is_causal
    if may_group and (shapes := _grouped(q._array.shape, k._array.shape, v._array.shape)):
        # The heads of a group become the queries of one head, so that keys and values are not copied for each.
        return _attended(q.reshape(shapes[0]), k, v, None, dropout_p, False, scale).reshape(shapes[1])
    if enable_gqa:
        k, v = _shared_heads(k, q), _shared_heads(v, q)
    mask = None if attn_mask is None else additive_mask(attn_mask, dtype, "scaled_dot_product_attention")
    return _attended(q, k, v, mask, dropout_p, is_causal, scale)


def _attended(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None
) -> Tensor:
    q_shape, k_shape, v_shape = q._array.shape, k._array.shape, v._array.shape
    stack = _leading_shape(q_shape, k_shape, v_shape, None if mask is None else mask._array.shape)
    scale = max(q_shape[-1], 1) ** -0.5 if scale is None else float(scale)
    if not q_shape[:-2] == k_shape[:-2] == v_shape[:-2]:
        q, k, v = (x if x.shape[:-2] == stack else x.expand(*stack, *x.shape[-2:]) for x in (q, k, v))
    stores_weights = dropout_p or (mask is not None and mask.requires_grad)
    if stores_weights or q._array.dtype not in REGISTRY["attention"].dtypes or 0 in stack + q_shape + v_shape:
        return ops.attend(q, k, v, mask, scale, is_causal, functools.partial(dropout, p=dropout_p))[0]
    return ops.attention(q, k, v, mask, scale=scale, causal=bool(is_causal))

"""Multi-head attention."""

import math
from typing import Any

import autodiff as ad
from autodiff.core import Tensor, as_operand
from autodiff.devices import Device
from autodiff.dtypes import DType
from autodiff.ops.neural.attention import attend, with_causal_mask

from .. import functional as F
from .. import init
from ..functional.attention import additive_mask
from ..module import Module
from .linear import Linear

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Module):
    """`num_heads` attentions side by side, each on its own projections of the queries, keys and values.

    `kdim` and `vdim` are the features of the keys and values, by default `embed_dim`. `add_bias_kv` appends a learned
    key and value to every sequence, and `add_zero_attn` a pair of zeros.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"MultiheadAttention: embed_dim {embed_dim} must be a multiple of num_heads {num_heads}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def parameter(wanted: bool, *shape: int) -> Any:
            return init.new_parameter(*shape, device=device, dtype=dtype) if wanted else None

        joined = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = parameter(joined, 3 * embed_dim, embed_dim)
        self.q_proj_weight = parameter(not joined, embed_dim, embed_dim)
        self.k_proj_weight = parameter(not joined, embed_dim, self.kdim)
        self.v_proj_weight = parameter(not joined, embed_dim, self.vdim)
        self.in_proj_bias = parameter(bias, 3 * embed_dim)
        self.bias_k, self.bias_v = parameter(add_bias_kv, 1, 1, embed_dim), parameter(add_bias_kv, 1, 1, embed_dim)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device=device, dtype=dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        starts = {
            init.xavier_uniform_: (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight),
            init.zeros_: (self.in_proj_bias, self.out_proj.bias),
            init.xavier_normal_: (self.bias_k, self.bias_v),
        }
        for fill, parameters in starts.items():
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        shapes, batch = (query.shape, key.shape, value.shape), 0 if self.batch_first else 1
        if (
            query.ndim not in (2, 3)
            or query.ndim != key.ndim
            or key.shape[:-1] != value.shape[:-1]
            or (query.ndim == 3 and query.shape[batch] != key.shape[batch])
            or [shape[-1] for shape in shapes] != [self.embed_dim, self.kdim, self.vdim]
        ):
            raise ValueError(
                f"MultiheadAttention: with batch_first={self.batch_first} and {self.embed_dim}, {self.kdim} and "
                f"{self.vdim} features, a query, key and value cannot have the shapes {shapes}"
            )

    def _heads(self, x: Tensor) -> Tensor:
        """A sequence, or a batch of them, as (B, heads, length, head_dim) or (heads, length, head_dim)."""
        order = (1, 0, 2) if x.ndim == 2 else (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
        return x.reshape(*x.shape[:-1], x.shape[-1] // self.head_dim, self.head_dim).permute(order)

    def _joined(self, y: Tensor) -> Tensor:
        """The reverse of `_heads`."""
        return y.permute((1, 0, 2) if y.ndim == 3 else (0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)).flatten(-2)

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        joined, bias = self.in_proj_weight, self.in_proj_bias
        if joined is not None and inputs[0] is inputs[1] is inputs[2]:
            return list(self._heads(F.linear(inputs[0], joined, bias)).chunk(3, -3))
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if joined is None else joined.chunk(3)
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        return [self._heads(F.linear(*operands)) for operands in zip(inputs, weights, biases, strict=True)]

    def _mask(self, q: Tensor, keys: int, attn_mask: Tensor | None, key_padding_mask: Tensor | None) -> Tensor | None:
        """The sum of both masks, which broadcasts to (B, heads, L, S)."""
        if attn_mask is None and key_padding_mask is None:
            return None
        *batch, heads, queries, _ = q.shape
        pairs: tuple[int, ...] = (queries, keys)
        per_head = {(math.prod(batch) * heads, *pairs): (*batch, heads, *pairs)}
        total = None
        # Each shape that a mask may have, with the shape that it is read as.
        for name, mask, shapes in (
            ("attn_mask", attn_mask, {pairs: pairs} | per_head),
            ("key_padding_mask", key_padding_mask, {(*batch, keys): (*batch, 1, 1, keys)}),
        ):
            if mask is not None:
                mask = additive_mask(mask, q.dtype, "MultiheadAttention", true_hides=True)
                if mask.shape not in shapes:
                    raise ValueError(f"MultiheadAttention: {name} needs a shape among {list(shapes)}, got {mask.shape}")
                mask = mask.reshape(shapes[mask.shape])
                total = mask if total is None else total + mask
        return total

    def _extended(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Keys or values, followed by those of `add_bias_kv` and `add_zero_attn`."""
        shape = (*x.shape[:-2], 1, self.head_dim)
        learned = [] if bias is None else [bias.reshape(shape[-3:]).expand(shape)]
        return ad.cat([x, *learned, *[x.new_zeros(shape)] * self.add_zero_attn], -2)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output (L, B, embed_dim) and the weights, from (L, B, embed_dim), (S, B, kdim) and (S, B, vdim).

        B comes first if `batch_first`, and may be left out. `key_padding_mask` is (B, S), and `attn_mask` is (L, S) or
        (B * num_heads, L, S); each is added to the scores or, if boolean, is true where a key is hidden. `is_causal`
        hides later keys too. The weights are (B, L, S), or (B, num_heads, L, S) without `average_attn_weights`.
        Without `need_weights` they are None, which is faster.
        """
        inputs = as_operand(query), as_operand(key), as_operand(value)
        self._check(*inputs)
        q, k, v = self._project(*inputs)
        keys = k.shape[-2]
        mask = self._mask(q, keys, attn_mask, key_padding_mask)
        if self.bias_k is not None or self.add_zero_attn:
            k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
            # Every query sees the added keys, although they come last.
            mask = q.new_zeros(keys) if mask is None else mask
            mask = with_causal_mask(mask, q, keys) if is_causal else mask
            mask, is_causal = F.pad(mask, (0, k.shape[-2] - keys)), False
        rate = self.dropout if self.training else 0.0
        if not need_weights:
            return self.out_proj(self._joined(F.scaled_dot_product_attention(q, k, v, mask, rate, is_causal))), None
        y, weights = attend(q, k, v, mask, self.head_dim**-0.5, is_causal, lambda x: F.dropout(x, rate))
        return self.out_proj(self._joined(y)), weights.mean(-3) if average_attn_weights else weights

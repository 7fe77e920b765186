"""Multi-head attention."""

from autodiff.conventions import pytorch
from autodiff.core import Tensor
from autodiff.devices import Device
from autodiff.dtypes import DType

from .. import functional as F
from .. import init
from ..functional.multi_head import Heads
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

        joined = self._qkv_same_embed_dim = self.kdim == self.vdim == embed_dim
        shapes = {
            "in_proj_weight": joined and (3 * embed_dim, embed_dim),
            "q_proj_weight": not joined and (embed_dim, embed_dim),
            "k_proj_weight": not joined and (embed_dim, self.kdim),
            "v_proj_weight": not joined and (embed_dim, self.vdim),
            "in_proj_bias": bias and (3 * embed_dim,),
            "bias_k": add_bias_kv and (1, 1, embed_dim),
            "bias_v": add_bias_kv and (1, 1, embed_dim),
        }
        for name, shape in shapes.items():
            self.register_parameter(name, init.new_parameter(*shape, device=device, dtype=dtype) if shape else None)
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
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        heads = Heads(self.num_heads, self.head_dim, self.batch_first)
        q, k, v = heads.project((query, key, value), self.in_proj_weight, separate, self.in_proj_bias)
        masks, added = (attn_mask, key_padding_mask, is_causal), (self.bias_k, self.bias_v, self.add_zero_attn)
        rate = self.dropout if self.training else 0.0
        y, weights = heads.attend(q, k, v, *masks, *added, rate, need_weights, average_attn_weights)
        if not pytorch.lenient_layers:
            return self.out_proj(y), weights
        # Code that adds to this weight for one call takes that out again through `.data`, before backward reads it.
        own, bias = self.out_proj.weight, self.out_proj.bias
        weight = own if own.is_leaf else own.clone()
        if pytorch.mersenne_twister and self.training and self.batch_first and y.ndim == 3:
            # PyTorch's result is such a view, which decides what a dropout after it drops.
            return F.linear(y.transpose(0, 1), weight, bias).transpose(0, 1), weights
        return F.linear(y, weight, bias), weights

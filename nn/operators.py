"""The layers as PyTorch has them at its top level, such as `torch.layer_norm`, where that differs from `functional`.

These are its older, positional forms. `autodiff` loads them on first use. `cudnn_enabled` changes nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import autodiff as ad
from autodiff import marks
from autodiff.core import Tensor
from autodiff.ops.neural.recurrent import recurrent_layer
from autodiff.ops.overriding import overridable
from autodiff.trees import leaves

from . import functional as F
from .layers.recurrent import GRU, LSTM, RNNBase

marks.library(__file__, trusted=True)

Optional = Tensor | None
# What the whole numbers among their options stand for.
_REDUCTIONS = "none", "mean", "sum"
_INTERPOLATIONS, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def batch_norm(
    input: Tensor,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`F.batch_norm` of (N, C, ...), with the parameters before the statistics."""
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def instance_norm(
    input: Tensor,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`F.instance_norm` of (N, C, ...), with the parameters before the statistics."""
    return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """`F.layer_norm` of (..., *normalized_shape)."""
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """`F.group_norm` of (N, C, ...)."""
    return F.group_norm(input, num_groups, weight, bias, eps)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """v with each slice along `dim` scaled to the length in g."""
    return v * (g / ad.norm_except_dim(v, 2, dim))


def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """`F.dropout`."""
    return F.dropout(input, p, train)


def dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    """`F.dropout`, in place."""
    return F.dropout(input, p, train, inplace=True)


def alpha_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """`F.alpha_dropout`."""
    return F.alpha_dropout(input, p, train)


def feature_alpha_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """`F.feature_alpha_dropout` of (N, C, ...)."""
    return F.feature_alpha_dropout(input, p, train)


def feature_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """Dropout of whole channels of (N, C, ...)."""
    return input * F.dropout(input.new_ones(input.shape[:2] + (1,) * (input.ndim - 2)), p, train)


def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    """`F.embedding`, with the table (V, D) first. A negative `padding_idx` means none."""
    padding = None if padding_idx < 0 else padding_idx
    return F.embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Optional,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """The convolution, or the transposed one, of (N, C, ...) over 1, 2 or 3 axes, as the weight implies."""
    rank = weight.ndim - 2
    if transposed:
        return getattr(F, f"conv_transpose{rank}d")(
            input, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return getattr(F, f"conv{rank}d")(input, weight, bias, stride, padding, dilation, groups)


def constant_pad_nd(input: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    """`F.pad` with one number."""
    return F.pad(input, pad, value=value)


def adaptive_max_pool1d(input: Tensor, output_size: Any) -> tuple[Tensor, Tensor]:
    """`F.adaptive_max_pool1d` of (N, C, L), with the indices."""
    return F.adaptive_max_pool1d(input, output_size, return_indices=True)


def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`F.grid_sample`, with numbers for the modes: bilinear, nearest or bicubic; zeros, border or reflection."""
    return F.grid_sample(input, grid, _INTERPOLATIONS[interpolation_mode], _PADDINGS[padding_mode], align_corners)


def binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Optional = None, pos_weight: Optional = None, reduction: int = 0
) -> Tensor:
    """That of `F`, where `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    how = _REDUCTIONS[reduction]
    return F.binary_cross_entropy_with_logits(input, target, weight, reduction=how, pos_weight=pos_weight)


def kl_div(input: Tensor, target: Tensor, reduction: int = 0, *, log_target: bool = False) -> Tensor:
    """`F.kl_div`, where `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    terms = F.kl_div(input, target, reduction="none", log_target=log_target)
    return terms if _REDUCTIONS[reduction] == "none" else getattr(terms, _REDUCTIONS[reduction])()


def lstm_cell(
    input: Tensor, hx: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Optional = None, b_hh: Optional = None
) -> tuple[Tensor, Tensor]:
    """The next (h, c), each (B, H), of an `LSTMCell` with these weights."""
    return recurrent_layer("lstm", "lstm_cell", input, hx[0], hx[1], (w_ih, w_hh, b_ih, b_hh, None))[1:]


def gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Optional = None, b_hh: Optional = None
) -> Tensor:
    """The next state (B, H) of a `GRUCell` with these weights."""
    return recurrent_layer("gru", "gru_cell", input, hx, None, (w_ih, w_hh, b_ih, b_hh, None))[1]


overridable({name: value for name, value in globals().items() if getattr(value, "__module__", None) == __name__})


def _layers(
    kind: Callable[..., RNNBase],
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """The output and the final states of a recurrent module that is given `params`, in the order of its own."""
    width, state_width = len(params[0]) // (4 if kind is LSTM else 3), params[1].shape[1]
    options = {"proj_size": state_width} if state_width != width else {}
    layer = kind(
        params[0].shape[1], width, num_layers, has_biases, batch_first, dropout, bidirectional, **options, device="meta"
    )
    for (name, _), weight in zip([*layer.named_parameters()], params, strict=True):
        delattr(layer, name)
        layer.register_buffer(name, weight)
    return tuple(leaves(layer.train(train)(input, hx)))


def lstm(
    input: Tensor, hx: Sequence[Tensor], params: Sequence[Tensor], *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    """(output, h, c) from input, (h, c), params, has_biases, num_layers, dropout, train, bidirectional, batch_first."""
    return _layers(LSTM, input, hx, params, *args, **kwargs)


def gru(input: Tensor, hx: Tensor, params: Sequence[Tensor], *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """(output, h) from input, h, params, has_biases, num_layers, dropout, train, bidirectional and batch_first."""
    return _layers(GRU, input, hx, params, *args, **kwargs)

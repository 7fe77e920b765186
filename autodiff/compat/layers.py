"""The layers that PyTorch also has at its top level, such as `torch.conv2d`. They load with `nn`, on first use."""

import importlib

from autodiff.core import Operand, Tensor
from autodiff.ops.declare import method

_FUNCTIONAL = """
    adaptive_avg_pool1d avg_pool1d bilinear celu celu_ channel_shuffle conv1d conv2d conv3d conv_tbc
    conv_transpose1d
    conv_transpose2d conv_transpose3d cosine_similarity hardshrink max_pool1d max_pool2d max_pool3d pairwise_distance
    pixel_shuffle pixel_unshuffle prelu relu_ rms_norm rrelu rrelu_ selu selu_ threshold threshold_
"""
_WITH_OTHER_ARGUMENTS = """
    _weight_norm adaptive_max_pool1d alpha_dropout batch_norm binary_cross_entropy_with_logits constant_pad_nd
    convolution dropout dropout_ embedding feature_alpha_dropout feature_dropout grid_sampler group_norm gru_cell
    instance_norm kl_div layer_norm gru lstm lstm_cell
"""
HOMES = {name: f"autodiff.nn.functional:{name}" for name in _FUNCTIONAL.split()}
HOMES |= {name: f"autodiff.nn.operators:{name}" for name in _WITH_OTHER_ARGUMENTS.split()}


@method
def hardshrink(tensor: Tensor, lambd: float = 0.5) -> Tensor:
    """The tensor with 0 for each element that lies within `lambd` of 0."""
    return importlib.import_module("autodiff.nn.functional").hardshrink(tensor, lambd)


@method
def prelu(tensor: Tensor, weight: Operand) -> Tensor:
    """The tensor (N, C, ...) with its negative elements scaled by `weight`, one number or one for each channel."""
    return importlib.import_module("autodiff.nn.functional").prelu(tensor, weight)

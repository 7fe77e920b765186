"""The settings that PyTorch shows when it prints a module."""

import inspect
import re
from typing import Any

from autodiff.nn import Module

_CONVOLUTION = "{in_channels} {out_channels} kernel_size stride padding? dilation? output_padding? groups? bias?"
_NORM = "{num_features} eps momentum affine bias track_running_stats"
_RECURRENT = "{input_size} {hidden_size} proj_size? num_layers? bias? batch_first? dropout? bidirectional?"
# For each class, without its 1d, 2d or 3d: `{name}` shows a value, `name` shows name=value, and `name?` does so unless
# it is the default.
_SHOWN = {
    "Linear": "in_features out_features bias",
    "Bilinear": "in1_features in2_features out_features bias",
    **dict.fromkeys(["Conv", "ConvTranspose"], f"{_CONVOLUTION} padding_mode?"),
    **dict.fromkeys(["BatchNorm", "InstanceNorm", "SyncBatchNorm"], _NORM),
    "LayerNorm": "{normalized_shape} eps elementwise_affine bias",
    "RMSNorm": "{normalized_shape} eps elementwise_affine",
    "GroupNorm": "{num_groups} {num_channels} eps affine bias",
    "LocalResponseNorm": "{size} alpha beta k",
    **dict.fromkeys(["RNN", "LSTM", "GRU"], _RECURRENT),
    **dict.fromkeys(["RNNCell", "LSTMCell", "GRUCell"], "{input_size} {hidden_size} bias? nonlinearity?"),
    "Embedding": "{num_embeddings} {embedding_dim} padding_idx? max_norm? norm_type? scale_grad_by_freq? sparse?",
    "EmbeddingBag": "{num_embeddings} {embedding_dim} max_norm? norm_type? scale_grad_by_freq? mode padding_idx?",
    **dict.fromkeys(["Dropout", "AlphaDropout", "FeatureAlphaDropout"], "p inplace"),
    "MaxPool": "kernel_size stride padding dilation ceil_mode",
    **dict.fromkeys(["AvgPool", "MaxUnpool"], "kernel_size stride padding"),
    "LPPool": "norm_type kernel_size stride ceil_mode",
    **dict.fromkeys(["AdaptiveAvgPool", "AdaptiveMaxPool"], "output_size"),
    **dict.fromkeys(["ReLU", "ReLU6", "SELU", "SiLU", "Mish"], "inplace?"),
    **dict.fromkeys(["ELU", "CELU"], "alpha inplace?"),
    **dict.fromkeys(["Softmax", "LogSoftmax", "Softmin", "GLU"], "dim"),
    **dict.fromkeys(["Hardshrink", "Softshrink"], "{lambd}"),
    **dict.fromkeys(["ZeroPad", "ReflectionPad", "ReplicationPad", "CircularPad"], "{padding}"),
    "ConstantPad": "padding value",
    "LeakyReLU": "negative_slope inplace?",
    "RReLU": "lower upper inplace?",
    "Hardtanh": "min_val max_val inplace?",
    "Threshold": "threshold value inplace?",
    "PReLU": "num_parameters",
    "GELU": "approximate",
    "Softplus": "beta threshold",
    "Flatten": "start_dim end_dim",
    "Unflatten": "dim unflattened_size",
    "Upsample": "scale_factor? size? mode",
    "PixelShuffle": "upscale_factor",
    "PixelUnshuffle": "downscale_factor",
    "ChannelShuffle": "groups",
    "Fold": "output_size kernel_size dilation padding stride",
    "Unfold": "kernel_size dilation padding stride",
}
_QUOTED = "approximate", "mode"


def _setting(module: Module, layer: type, field: str) -> str | None:
    name = field.strip("{}?")
    value: Any = getattr(module, name, None)
    if name == "bias" and not isinstance(value, bool):
        value = value is not None
    if field.endswith("?"):
        option = inspect.signature(layer).parameters.get(name)
        if option is None or value == option.default or (type(value) is tuple and set(value) == {option.default}):
            return None
    return f"{value}" if field.startswith("{") else f"{name}={value!r}" if name in _QUOTED else f"{name}={value}"


def extra_repr(module: Module) -> str:
    """The settings of the built-in layer that a module is or derives from. Other modules show none."""
    for layer in type(module).__mro__:
        family = re.sub(r"[123]d$", "", layer.__name__)
        if layer.__module__.startswith("autodiff.") and family in _SHOWN:
            return ", ".join(filter(None, (_setting(module, layer, field) for field in _SHOWN[family].split())))
    return ""

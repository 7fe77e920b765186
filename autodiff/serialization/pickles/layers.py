"""Attributes that PyTorch's layers read and ours lack. A pickled layer gets them, so that PyTorch can call it."""

from collections.abc import Callable
from typing import Any


def _convolution(layer: Any, transposed: bool = False) -> dict[str, Any]:
    """The padding before and after each axis, from the last axis to the first."""
    if isinstance(layer.padding, str):
        spans = [step * (size - 1) for step, size in zip(layer.dilation, layer.kernel_size, strict=True)]
        pairs = [(n // 2, n - n // 2) if layer.padding == "same" else (0, 0) for n in spans]
    else:
        pairs = [(n, n) for n in layer.padding]
    return {"_reversed_padding_repeated_twice": [n for pair in pairs[::-1] for n in pair], "transposed": transposed}


def _recurrent(layer: Any) -> dict[str, Any]:
    """The names of the weights of each layer and direction, and the weights themselves."""
    kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * layer.bias, *["weight_hr"] * (layer.proj_size > 0)]
    names = [[kind + suffix for kind in kinds] for n in range(layer.num_layers) for suffix in layer._suffixes(n)]
    flat = [name for some in names for name in some]
    mode = f"RNN_{layer._kind.upper()}" if hasattr(layer, "nonlinearity") else layer._kind.upper()
    weights = [getattr(layer, name) for name in flat]
    return {"mode": mode, "_all_weights": names, "_flat_weights_names": flat, "_flat_weights": weights}


_EXTRAS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "RNNBase": _recurrent,
    "ReLU6": lambda layer: {"min_val": 0.0, "max_val": 6.0},
    "ParameterList": lambda layer: {"_size": len(layer)},
    "MultiheadAttention": lambda layer: {"_qkv_same_embed_dim": layer.in_proj_weight is not None},
    # These turn off PyTorch's fast paths.
    "TransformerEncoderLayer": lambda layer: {"activation_relu_or_gelu": 0},
    "TransformerEncoder": lambda layer: {"enable_nested_tensor": False, "use_nested_tensor": False, "mask_check": True},
}
for _axes in "123":
    _EXTRAS[f"Conv{_axes}d"] = _convolution
    _EXTRAS[f"ConvTranspose{_axes}d"] = lambda layer: _convolution(layer, transposed=True)
    _EXTRAS[f"ZeroPad{_axes}d"] = lambda layer: {"value": 0.0}


def extra_attributes(value: Any) -> dict[str, Any]:
    """What to add to the pickled state of any object: nothing, unless it is one of these layers."""
    for kind in type(value).__mro__:
        if kind.__name__ in _EXTRAS and kind.__module__.startswith("autodiff.nn."):
            return _EXTRAS[kind.__name__](value)
    return {}

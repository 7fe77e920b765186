"""Attributes that PyTorch's layers read and ours lack. A pickled layer gets them, so that PyTorch can call it."""

from collections.abc import Callable
from typing import Any


def _convolution(layer: Any) -> dict[str, Any]:
    return {"_reversed_padding_repeated_twice": layer._pad_widths(), "transposed": layer.transposed}


def _recurrent(layer: Any) -> dict[str, Any]:
    """The names of the weights of each layer and direction, and the weights themselves."""
    names = {name: getattr(layer, name) for name in ("mode", "_all_weights", "_flat_weights_names")}
    return names | {"_flat_weights": list(layer._flat_weights)}


_EXTRAS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "_ConvNd": _convolution,
    "RNNBase": _recurrent,
    "ReLU6": lambda layer: {"min_val": 0.0, "max_val": 6.0},
    "ParameterList": lambda layer: {"_size": len(layer)},
    "MultiheadAttention": lambda layer: {"_qkv_same_embed_dim": layer.in_proj_weight is not None},
    # These turn off PyTorch's fast paths.
    "TransformerEncoderLayer": lambda layer: {"activation_relu_or_gelu": 0},
    "TransformerEncoder": lambda layer: {"enable_nested_tensor": False, "use_nested_tensor": False, "mask_check": True},
}
for _axes in "123":
    _EXTRAS[f"ZeroPad{_axes}d"] = lambda layer: {"value": 0.0}


def extra_attributes(value: Any) -> dict[str, Any]:
    """What to add to the pickled state of any object: nothing, unless it is one of these layers."""
    for kind in type(value).__mro__:
        if kind.__name__ in _EXTRAS and kind.__module__.startswith("autodiff.nn."):
            return _EXTRAS[kind.__name__](value)
    return {}

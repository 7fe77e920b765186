"""Neighbouring layers that run with fewer passes over memory, for the same result and gradients."""

from collections.abc import Sequence
from typing import Any

from autodiff.core import Tensor, mode

from ..functional.convolution import normalized_conv
from ..functional.normalization import batch_norm
from ..module import Module
from .activation import Hardswish, ReLU, ReLU6, SiLU
from .convolution import Conv1d, Conv2d, Conv3d
from .normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d
from .pooling import MaxPool1d, MaxPool2d, MaxPool3d

# Subclasses may compute something else, so they are not included.
_NORM_AFTER: dict[type, type] = {Conv1d: BatchNorm1d, Conv2d: BatchNorm2d, Conv3d: BatchNorm3d}
_NORMS = set(_NORM_AFTER.values())
_ACTIVATIONS: dict[type, str] = {ReLU: "relu", ReLU6: "relu6", SiLU: "silu", Hardswish: "hardswish"}
_POOLS: set[type] = {MaxPool1d, MaxPool2d, MaxPool3d}
_LEADERS = {*_NORM_AFTER, *_NORMS, ReLU}
_KINDS: set[Any] = {*_LEADERS, *_ACTIVATIONS, *_POOLS}
_OWN_FORWARDS = {kind: kind.forward for kind in _KINDS}
_OWN_CALL, _OWN_CONVOLUTION, _OWN_CHECK = Module.__call__, Conv2d._conv_forward, BatchNorm2d._check_input_dim


def _is_unobserved(layer: Any) -> bool:
    """Whether it has no hook, and no replacement of `forward` or `__call__` on the object or on its class."""
    if mode.intercepting and not all(handler.allows_fusion for handler in mode.intercepting):
        return False
    if layer._hooks is not None and layer._hooks.watch_calls():
        return False
    kind = type(layer)
    return "forward" not in vars(layer) and kind.forward is _OWN_FORWARDS[kind] and kind.__call__ is _OWN_CALL


def _is_replaced(layer: Any, name: str, method: Any) -> bool:
    return name in vars(layer) or getattr(type(layer), name) is not method


def _folds(conv: Any, norm: Any, input: Any) -> bool:
    """Whether the norm only scales and shifts the convolution's channels, and nothing is recorded."""
    if mode.grad or norm.training or _NORM_AFTER.get(type(conv)) is not type(norm) or not _is_unobserved(conv):
        return False
    # Code written for PyTorch replaces these methods, as to pad in a way of its own.
    if _is_replaced(conv, "_conv_forward", _OWN_CONVOLUTION) or _is_replaced(norm, "_check_input_dim", _OWN_CHECK):
        return False
    return conv.padding_mode == "zeros" and isinstance(input, Tensor) and input.ndim == conv.rank + 2


def normalized(input: Any, conv: Any, norm: Any, activation: Any = None, skip: Any = None) -> Any:
    """activation(norm(conv(input)) + skip) for any layers, in as few ops as they allow. None leaves a part out."""
    fuses = type(norm) in _NORMS and _is_unobserved(norm)
    name = _ACTIVATIONS.get(type(activation)) if fuses else None
    name, y = name if name and _is_unobserved(activation) else None, None
    if fuses and _folds(conv, norm, input):
        state = norm.weight, norm.bias, norm.running_mean, norm.running_var
        y = normalized_conv(conv, input, state, norm.eps, skip, name)
    if y is None:
        y = input if conv is None else conv(input)
        if fuses:
            y = norm._run(batch_norm, y, skip=skip, activation=name)
        else:
            y = norm(y) if skip is None else norm(y) + skip
    return y if name or activation is None else activation(y)


def _pools_first(relu: Any, pool: Any) -> bool:
    # A write and an index can be seen from outside.
    hidden = type(relu) is ReLU and type(pool) in _POOLS and not relu.inplace and not pool.return_indices
    return hidden and _is_unobserved(relu) and _is_unobserved(pool)


def _run_some(input: Any, first: Any, second: Any = None, third: Any = None) -> tuple[Any, int]:
    """The output of the first few layers, and how many they are."""
    if _pools_first(first, second):
        return first(second(input)), 2
    if type(first) in _NORMS and type(second) in _ACTIVATIONS:
        return normalized(input, None, first, second), 2
    if type(first) in _NORM_AFTER and type(second) in _NORMS:
        activation = third if type(third) in _ACTIVATIONS else None
        return normalized(input, first, second, activation), 2 if activation is None else 3
    return first(input), 1


def run_sequence(layers: Sequence[Any], input: Any) -> Any:
    """The output of layers that each take that of the one before."""
    done = 0
    for at, layer in enumerate(layers):
        if at < done:
            continue
        if type(layer) in _LEADERS:
            input, count = _run_some(input, *layers[at : at + 3])
            done = at + count
        else:
            input = layer(input)
    return input

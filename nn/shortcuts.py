"""Pairs of layers that `Sequential` runs with fewer passes over memory, for the same result and gradients."""

import math
from collections.abc import Callable
from typing import Any

from autodiff.core.modes import mode
from nn.layers.activation import ReLU, ReLU6
from nn.layers.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d
from nn.layers.pooling import MaxPool1d, MaxPool2d, MaxPool3d
from nn.module import Module

_CEILINGS: dict[type, float] = {ReLU: math.inf, ReLU6: 6.0}


def _rectify_in_the_norm(norm: Any, rectifier: Any, input: Any) -> Any:
    return norm._limited(input, _CEILINGS[type(rectifier)])


def _pool_first(relu: Any, pool: Any, input: Any) -> Any:
    # A write and an index can be seen from outside.
    if relu.inplace or pool.return_indices:
        return pool(relu(input))
    return relu(pool(input))


# By the first layer's class and then the second's. Subclasses may compute something else, so they are not included.
SHORTCUTS: dict[type[Module], dict[Any, Callable]] = {
    **{norm: dict.fromkeys(_CEILINGS, _rectify_in_the_norm) for norm in (BatchNorm1d, BatchNorm2d, BatchNorm3d)},
    ReLU: dict.fromkeys((MaxPool1d, MaxPool2d, MaxPool3d), _pool_first),
}
_OWN_FORWARDS = {kind: kind.forward for first, seconds in SHORTCUTS.items() for kind in (first, *seconds)}


def _is_unobserved(module: Module) -> bool:
    """Whether it has no hook, and no replacement of `forward` on the object or on its class."""
    if mode.observers and any(observer.separates_layers for observer in mode.observers):
        return False
    kind: Any = type(module)
    return module._hooks is None and "forward" not in vars(module) and kind.forward is _OWN_FORWARDS[kind]


def shortcut(first: Module, second: Module) -> Callable | None:
    """A function of (first, second, input) for `second(first(input))`, if no hook or display would notice."""
    found = SHORTCUTS[type(first)].get(type(second))
    return found if found and _is_unobserved(first) and _is_unobserved(second) else None

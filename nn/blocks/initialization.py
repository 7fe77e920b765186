"""Giving the layers of a whole model their first weights."""

from collections.abc import Callable
from typing import Any, TypeVar

from autodiff import Tensor

from .. import init
from ..layers import Conv2d, ConvTranspose2d, Linear
from ..module import Module

Fill = Callable[[Tensor], Any]
M = TypeVar("M", bound=Module)


def he_by_outputs(weight: Tensor) -> None:
    """He's normal initialisation, in the form that keeps the variance of gradients."""
    init.kaiming_normal_(weight, mode="fan_out")


def small_normal(weight: Tensor) -> None:
    """A deviation of 0.01."""
    init.normal_(weight, std=0.01)


def keep(weight: Tensor) -> None:
    """The layer's own initialisation."""


def initialize(model: Module, conv: Fill | None = he_by_outputs, linear: Fill | None = None, bias: float = 0.0) -> None:
    """Fill the weights of the convolutions and the dense layers, and set their biases. None leaves a kind alone."""
    for layer in model.modules():
        fill = conv if isinstance(layer, Conv2d | ConvTranspose2d) else linear if isinstance(layer, Linear) else None
        if fill is not None:
            fill(layer.weight)
            if layer.bias is not None:
                init.constant_(layer.bias, bias)


def zeroed(module: M) -> M:
    """`module` with all its parameters at zero, so that at first it adds nothing."""
    for parameter in module.parameters():
        init.zeros_(parameter)
    return module

"""Small things that several families use."""

from collections.abc import Callable
from typing import Any

import autodiff as ad
from autodiff import Tensor

from ... import init
from ...blocks.stacks import Maker
from ...layers.activation import ReLU
from ...layers.containers import Sequential
from ...layers.convolution import Conv2d
from ...layers.dropouts import Dropout
from ...layers.linear import Linear
from ...module import Module

Fill = Callable[[Tensor], Any]


class Residual(Sequential):
    """Adds its input to what its layers make of it."""

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def round_channels(width: float, multiple: int = 8) -> int:
    """The nearest multiple, or the next one if the nearest loses more than a tenth."""
    nearest = max(int(width / multiple + 0.5), 1) * multiple
    return nearest + multiple if nearest < 0.9 * width else nearest


def dense_head(features: int, hidden: int, num_classes: int, dropout: float, activation: Maker = ReLU) -> Sequential:
    """VGG's two hidden layers and its output layer."""
    return Sequential(
        Linear(features, hidden), activation(), Dropout(dropout),
        Linear(hidden, hidden), activation(), Dropout(dropout),
        Linear(hidden, num_classes),
    )  # fmt: skip


def he_by_outputs(weight: Tensor) -> None:
    """He's normal initialisation, in the form that keeps the variance of gradients."""
    init.kaiming_normal_(weight, mode="fan_out")


def small_normal(weight: Tensor) -> None:
    """A deviation of 0.01."""
    init.normal_(weight, std=0.01)


def keep(weight: Tensor) -> None:
    """The layer's own initialisation."""


def initialize(model: Module, conv: Fill | None = he_by_outputs, linear: Fill | None = None) -> None:
    """Fill the weights of the convolutions and the dense layers, and zero their biases. None leaves a kind alone."""
    for layer in model.modules():
        fill = conv if isinstance(layer, Conv2d) else linear if isinstance(layer, Linear) else None
        if fill is not None:
            fill(layer.weight)
            if layer.bias is not None:
                init.zeros_(layer.bias)


def random_patches(maps: Tensor, size: int, count: int) -> Tensor:
    """(count, C, size, size), each cut from a random place of a random one of `maps` (N, C, H, W)."""
    samples, _, height, width = maps.shape
    if samples == 0 or min(height, width) < size:
        raise ValueError(f"cannot cut {size}x{size} patches from maps of shape {maps.shape}; use more or larger images")
    sample, top, left = (ad.randint(n, (count, 1, 1)) for n in (samples, height - size + 1, width - size + 1))
    offsets = ad.arange(size)
    return maps.movedim(1, -1)[sample, top + offsets[:, None], left + offsets].movedim(-1, 1)

"""Layers and widths that several families of classifiers are built with."""

from autodiff import Tensor

from ...blocks import Maker
from ...layers import Dropout, Linear, ReLU, Sequential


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

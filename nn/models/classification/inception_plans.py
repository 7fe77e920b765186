"""The words in which the Inception networks are written down, and the network that such a plan makes.

A step is a function of the input's channels and a width multiplier. It gives a layer, and that layer's channels.
"""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor

from ... import functional as F
from ... import init
from ...blocks import BasicConv2d
from ...functional.spatial import Size, per_axis
from ...layers import AdaptiveAvgPool2d, AvgPool2d, Conv2d, Dropout, Linear, MaxPool2d
from ...module import Module
from ..backbone import Classifier, check_images

__all__ = ["InceptionNet"]

Step = Callable[[int, float], tuple[Module, int]]
# Steps in turn. A tuple of steps is a fork: they read the same input, and their outputs are joined.
Tower = Sequence[Step | tuple[Step, ...]]

InceptionOutputs = namedtuple("InceptionOutputs", "logits aux_logits")
GoogLeNetOutputs = namedtuple("GoogLeNetOutputs", "logits aux_logits2 aux_logits1")


def scaled(width: int, width_mult: float) -> int:
    """`width` times the multiplier."""
    return max(round(width * width_mult), 1)


def conv(width: int, kernel: Size = 1, stride: int = 1, padded: bool | None = None, bias: bool = False) -> Step:
    """A `BasicConv2d`. By default it is padded unless it has a stride."""
    padded = stride == 1 if padded is None else padded
    options = {"stride": stride, "padding": [taps // 2 * padded for taps in per_axis(kernel, 2, "conv: kernel", 1)]}
    return lambda channels, width_mult: (
        BasicConv2d(channels, scaled(width, width_mult), kernel, bias, **options),
        scaled(width, width_mult),
    )


def max_pool(kernel: int = 3, stride: int = 2, **options: Any) -> Step:
    """A `MaxPool2d`."""
    return lambda channels, _: (MaxPool2d(kernel, stride, **options), channels)


def average(count_include_pad: bool = True) -> Step:
    """The mean of each 3x3 neighbourhood."""
    return lambda channels, _: (AvgPool2d(3, 1, 1, count_include_pad=count_include_pad), channels)


class _Mixed(Module):
    """Towers side by side, joined along the channels. The layers have torchvision's flat names, as "branch3x3_2a"."""

    def __init__(self, towers: Mapping[str, Tower], in_channels: int, width_mult: float) -> None:
        self.towers: list[list[list[str]]] = []
        self.out_channels = 0
        for name, tower in towers.items():
            levels, channels = [], in_channels
            for depth, level in enumerate(tower, 1):
                steps = dict(zip("ab", level, strict=True)) if isinstance(level, tuple) else {"": level}
                built = {f"{name}_{depth}{letter}": step(channels, width_mult) for letter, step in steps.items()}
                if len(tower) == 1 or (name == "branch_pool" and depth == 2):  # a tower's only convolution
                    built = {name: built.popitem()[1]}
                for key, (layer, _) in built.items():
                    self.add_module(key, layer)
                levels.append(list(built))
                channels = sum(width for _, width in built.values())
            self.towers.append(levels)
            self.out_channels += channels

    def _climb(self, levels: list[list[str]], x: Tensor) -> Tensor:
        for names in levels:
            maps = [getattr(self, name)(x) for name in names]
            x = maps[0] if len(maps) == 1 else ad.cat(maps, 1)
        return x

    def forward(self, x: Tensor) -> Tensor:
        return ad.cat([self._climb(levels, x) for levels in self.towers], 1)


class _ResidualMixed(Module):
    def __init__(self, branches: _Mixed, channels: int, scale: float, rectified: bool) -> None:
        self.branches, self.project = branches, Conv2d(branches.out_channels, channels, 1)
        self.scale, self.rectified = scale, rectified

    def forward(self, x: Tensor) -> Tensor:
        y = x + self.scale * self.project(self.branches(x))
        return F.relu(y) if self.rectified else y


def _numbered(towers: Sequence[Tower]) -> dict[str, Tower]:
    return {f"branch{number}": tower for number, tower in enumerate(towers)}


def mixed(*towers: Tower, **named_towers: Tower) -> Step:
    """An Inception module: towers on the same input, joined along the channels."""

    def build(channels: int, width_mult: float) -> tuple[Module, int]:
        layer = _Mixed(_numbered(towers) | named_towers, channels, width_mult)
        return layer, layer.out_channels

    return build


def residual(*towers: Tower, scale: float, rectified: bool = True) -> Step:
    """The input, plus `scale` times a projection of the joined towers."""
    return lambda channels, width_mult: (
        _ResidualMixed(_Mixed(_numbered(towers), channels, width_mult), channels, scale, rectified),
        channels,
    )


def in_order(*steps: Step) -> dict[str, Step]:
    """A plan whose layers need no names of their own."""
    return {f"layer{number}": step for number, step in enumerate(steps)}


class InceptionNet(Classifier):
    """The named steps of `plan` in turn, at `width_mult` times their widths, then global pooling and a dense layer.

    `auxiliary` maps the name of a step to the name and the class of a side head that reads its output. With
    `aux_logits`, training returns a named tuple: the logits, then those of the side heads, deepest first.
    `init_std` draws all weights with one deviation.
    """

    def __init__(
        self,
        plan: Mapping[str, Step],
        auxiliary: Mapping[str, tuple[str, Callable[[int, int], Module]]] | None = None,
        num_classes: int = 1000,
        aux_logits: bool | None = None,
        dropout: float = 0.2,
        in_channels: int = 3,
        width_mult: float = 1.0,
        init_std: float | None = None,
    ) -> None:
        if aux_logits and not auxiliary:
            raise ValueError("InceptionNet: aux_logits=True, but this network has no auxiliary heads")
        self.body, channels = tuple(plan), in_channels
        self.aux_logits = bool(auxiliary) and aux_logits is not False
        self._side_heads: dict[str, str] = {}
        for name, step in plan.items():
            layer, channels = step(channels, width_mult)
            self.add_module(name, layer)
            if auxiliary and self.aux_logits and name in auxiliary:
                self._side_heads[name], make = auxiliary[name]
                self.add_module(self._side_heads[name], make(channels, num_classes))
        self.avgpool, self.dropout, self.fc = AdaptiveAvgPool2d(1), Dropout(dropout), Linear(channels, num_classes)
        if init_std is not None:
            for weight in self.parameters():
                if weight.ndim > 1:
                    init.normal_(weight, std=init_std)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(self.dropout(self.avgpool(features).flatten(1)))

    def forward(self, x: Tensor) -> Any:
        if not (self.training and self.aux_logits):
            return super().forward(x)
        check_images(self, x)
        guesses = []
        for name in self.body:
            x = getattr(self, name)(x)
            if name in self._side_heads:
                guesses.append(getattr(self, self._side_heads[name])(x))
        return (InceptionOutputs if len(guesses) == 1 else GoogLeNetOutputs)(self.classify(x), *guesses[::-1])

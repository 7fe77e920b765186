"""Backbones for segmenters. In most, dilation takes the place of the last strides, so that the maps stay fine."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from autodiff import Tensor

from ...layers import Conv2d, MaxPool2d, ModuleList, Sequential
from ...layers.containers import run_sequence
from ...module import Module
from ..backbone import Backbone, Classifier, checked_backbone
from ..pretrained import Pretrained
from ..registry import create, create_part

__all__ = ["DilatedResNet", "dilated_vgg", "pooled_vgg"]
# A module that returns a dict of maps, finest first, and has their `channels`; a classifier's name; or a function of
# `in_channels`, and of `pretrained` if it is to have weights, that builds such a module.
BackboneChoice = Module | str | Callable[..., Module]


def build_backbone(
    choice: BackboneChoice, in_channels: int, least_maps: int, by_stride: bool = False, pretrained: Pretrained = False
) -> Module:
    """The module that `choice` stands for. With `by_stride`, the keys of its maps must be their strides."""
    if isinstance(choice, str):
        choice = partial(create, choice, features_only=True)
    weights: dict[str, Any] = {} if pretrained is False else {"pretrained": pretrained}
    if weights and isinstance(choice, Module):
        raise ValueError("pretrained_backbone needs a backbone that is given by name, and not one that is built")
    backbone = checked_backbone(choice if isinstance(choice, Module) else choice(in_channels=in_channels, **weights))
    if len(backbone.channels) < least_maps:
        raise ValueError(f"this model needs a backbone with {least_maps} maps, got the channels {backbone.channels}")
    if by_stride and not all(isinstance(key, int) for key in backbone.channels):
        raise ValueError(f"this model needs a backbone with a map for each stride, got {list(backbone.channels)}")
    return backbone


class Contraction(ModuleList):
    """Stages of `widths` channels as a backbone, which returns {stride: map}. Each after the first halves the size."""

    def __init__(self, stages: Iterable[Module], widths: Sequence[int], first_stride: int = 1) -> None:
        super().__init__(stages)
        self.channels = {first_stride * 2**level: width for level, width in enumerate(widths)}

    def forward(self, x: Tensor) -> dict[int, Tensor]:
        maps = {}
        for stride, stage in zip(self.channels, self, strict=True):
            x = maps[stride] = stage(x)
        return maps


class DilatedResNet(Module):
    """A ResNet's body, whose stages after the first keep their size where `dilate` says so.

    Several stages then share a stride, so the maps are named "layer1", "layer2" and so on. `options`, such as
    `pretrained`, go to `create`.
    """

    def __init__(self, name: str = "resnet50", dilate: Sequence[bool] = (False, True, True), **options: Any) -> None:
        parts = dict(create(name, features_only=True, replace_stride_with_dilation=dilate, **options).named_children())
        self._body, self.channels = tuple(parts), {}
        for part, child in parts.items():
            self.add_module(part, child)
            if part.startswith("layer"):
                self.channels[part] = [m for m in child[-1].modules() if isinstance(m, Conv2d)][-1].out_channels

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps, waiting = {}, []
        for part in self._body:
            waiting.append(getattr(self, part))
            if part in self.channels:
                x = maps[part] = run_sequence(waiting, x)
                waiting = []
        return maps


# A VGG's dense layers are dropped, so they are built tiny.
_TINY_HEAD: dict[str, Any] = {"hidden": 1, "pooled": 1}


def pooled_vgg(name: str = "vgg16", **options: Any) -> Contraction:
    """A VGG's body that returns the map after each pooling, as FCN-8s reads them. `options` go to `create`."""
    layers = list(create(name, features_only=True, **_TINY_HEAD | options).features)
    ends = [end for end, layer in enumerate(layers, 1) if isinstance(layer, MaxPool2d)]
    stages = [Sequential(*layers[start:end]) for start, end in itertools.pairwise([0, *ends])]
    return Contraction(stages, [stage[0].out_channels for stage in stages], first_stride=2)


def dilated_vgg(name: str = "vgg16", stride: int = 8, pretrained: Pretrained = False, **options: Any) -> Backbone:
    """A VGG's body with DeepLab's 3x3 pooling, which stops shrinking the map at `stride`. `options` go to `create`."""
    return create_part(name, partial(_dilated, stride=stride), pretrained, _TINY_HEAD | options)


def _dilated(vgg: Classifier, stride: int) -> Backbone:
    reach = 1
    for position, layer in enumerate(list(vgg.features)):
        if isinstance(layer, MaxPool2d):
            vgg.features[position], reach = MaxPool2d(3, 2 if reach < stride else 1, 1), 2 * reach
        elif isinstance(layer, Conv2d) and reach > stride:
            gap = reach // stride
            dilated = vgg.features[position] = Conv2d(layer.in_channels, layer.out_channels, 3, 1, gap, gap)
            dilated.weight, dilated.bias = layer.weight, layer.bias
    return Backbone(vgg)


# The small forms' backbone: strides 2, 4, 8 and 8.
MINI_RESNET = partial(DilatedResNet, "resnet_mini", (False, False, True), layers=(1, 1, 1, 1), width=12)

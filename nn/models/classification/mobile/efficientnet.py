"""EfficientNet (Tan and Le, 2019) and EfficientNet V2 (2021)."""

import functools
import math
from collections.abc import Sequence

from autodiff import Tensor

from .... import init
from ....blocks import Conv2dNormActivation, Maker, MBConv, SqueezeExcitation
from ....blocks.initialization import initialize
from ....layers import BatchNorm2d, Dropout, Linear, Sequential, SiLU
from ...backbone import Classifier
from ...registry import register
from ..parts import round_channels

__all__ = ["EfficientNet"]

# Expansion, kernel, stride, channels, blocks.
_B0 = (
    (1, 3, 1, 16, 1), (6, 3, 2, 24, 2), (6, 5, 2, 40, 2), (6, 3, 2, 80, 3), (6, 5, 1, 112, 3), (6, 5, 2, 192, 4),
    (6, 3, 1, 320, 1),
)  # fmt: skip
_V2_S = (
    (1, 3, 1, 24, 2), (4, 3, 2, 48, 4), (4, 3, 2, 64, 4), (4, 3, 2, 128, 6), (6, 3, 1, 160, 9), (6, 3, 2, 256, 15),
)  # fmt: skip
_V2_M = (
    (1, 3, 1, 24, 3), (4, 3, 2, 48, 5), (4, 3, 2, 80, 5), (4, 3, 2, 160, 7), (6, 3, 1, 176, 14), (6, 3, 2, 304, 18),
    (6, 3, 1, 512, 5),
)  # fmt: skip
_V2_L = (
    (1, 3, 1, 32, 4), (4, 3, 2, 64, 7), (4, 3, 2, 96, 7), (4, 3, 2, 192, 10), (6, 3, 1, 224, 19), (6, 3, 2, 384, 25),
    (6, 3, 1, 640, 7),
)  # fmt: skip


def _uniform_by_outputs(weight: Tensor) -> None:
    init.uniform_(weight, -(len(weight) ** -0.5), len(weight) ** -0.5)


class EfficientNet(Classifier):
    """`MBConv` stages, each (expansion, kernel, stride, channels, blocks), scaled by `width_mult` and `depth_mult`.

    The first `fused_stages` use full convolutions and no squeeze-and-excitation, as in V2. The chance of skipping a
    block in training grows with depth towards `stochastic_depth_prob`.
    """

    head_layers = 1

    def __init__(
        self,
        stages: Sequence[Sequence[int]] = _B0,
        width_mult: float = 1.0,
        depth_mult: float = 1.0,
        dropout: float = 0.2,
        stochastic_depth_prob: float = 0.2,
        num_classes: int = 1000,
        norm_layer: Maker | None = None,
        last_channel: int | None = None,
        in_channels: int = 3,
        stem_width: int = 32,
        fused_stages: int = 0,
    ) -> None:
        norm = norm_layer or BatchNorm2d
        conv = functools.partial(Conv2dNormActivation, norm_layer=norm, activation_layer=SiLU)
        channels, depths = round_channels(stem_width * width_mult), [math.ceil(row[4] * depth_mult) for row in stages]
        self.features = Sequential(conv(in_channels, channels, 3, 2))
        for number, (expansion, kernel, stride, width, _) in enumerate(stages):
            stage, outputs, fused = Sequential(), round_channels(width * width_mult), number < fused_stages
            for position in range(depths[number]):
                hidden = round_channels(channels * expansion)
                gate = None if fused else SqueezeExcitation(hidden, channels // 4, SiLU)
                skip = stochastic_depth_prob * (sum(depths[:number]) + position) / sum(depths)
                stage.append(MBConv(channels, hidden, outputs, kernel, stride, gate, SiLU, norm, skip, fused))
                channels, stride = outputs, 1
            self.features.append(stage)
        last_channel = last_channel or 4 * channels
        self.features.append(conv(channels, last_channel, 1))
        self.classifier = Sequential(Dropout(dropout), Linear(last_channel, num_classes))
        initialize(self, linear=_uniform_by_outputs)


_NORM = functools.partial(BatchNorm2d, eps=0.001)
_SLOW_NORM = functools.partial(_NORM, momentum=0.01)
_V2 = {"fused_stages": 3, "stem_width": 24, "last_channel": 1280, "norm_layer": _NORM}
_MINI = {"stem_width": 16, "dropout": 0.0, "stochastic_depth_prob": 0.0, "num_classes": 10}

register("classification", EfficientNet, {
    "efficientnet_b0": {},
    "efficientnet_b1": {"depth_mult": 1.1},
    "efficientnet_b2": {"width_mult": 1.1, "depth_mult": 1.2, "dropout": 0.3},
    "efficientnet_b3": {"width_mult": 1.2, "depth_mult": 1.4, "dropout": 0.3},
    "efficientnet_b4": {"width_mult": 1.4, "depth_mult": 1.8, "dropout": 0.4},
    "efficientnet_b5": {"width_mult": 1.6, "depth_mult": 2.2, "dropout": 0.4, "norm_layer": _SLOW_NORM},
    "efficientnet_b6": {"width_mult": 1.8, "depth_mult": 2.6, "dropout": 0.5, "norm_layer": _SLOW_NORM},
    "efficientnet_b7": {"width_mult": 2.0, "depth_mult": 3.1, "dropout": 0.5, "norm_layer": _SLOW_NORM},
    "efficientnet_mini": _MINI | {"stages": ((2, 3, 2, 16, 1), (4, 5, 1, 16, 1), (4, 3, 2, 32, 1))},
    "efficientnet_v2_s": _V2 | {"stages": _V2_S},
    "efficientnet_v2_m": _V2 | {"stages": _V2_M, "dropout": 0.3},
    "efficientnet_v2_l": _V2 | {"stages": _V2_L, "dropout": 0.4, "stem_width": 32},
    "efficientnet_v2_mini": _MINI | {"stages": ((2, 3, 2, 16, 2), (4, 3, 2, 32, 1)), "fused_stages": 1},
})  # fmt: skip

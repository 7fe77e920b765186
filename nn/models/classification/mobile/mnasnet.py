"""MnasNet-B1, and A1 with squeeze-and-excitation (Tan et al., 2018)."""

import functools
import itertools
from collections.abc import Sequence

from autodiff import Tensor

from .... import init
from ....blocks import Conv2dNormActivation, Maker, MBConv, SqueezeExcitation
from ....blocks.initialization import initialize
from ....layers import BatchNorm2d, Dropout, Linear, Sequential
from ....module import Module
from ...backbone import Classifier
from ...registry import register
from ..parts import round_channels

__all__ = ["MNASNet"]

# Expansion, kernel, stride, channels, blocks, squeeze-and-excitation.
_B1 = (
    (3, 3, 2, 24, 3, False), (3, 5, 2, 40, 3, False), (6, 5, 2, 80, 3, False), (6, 3, 1, 96, 2, False),
    (6, 5, 2, 192, 4, False), (6, 3, 1, 320, 1, False),
)  # fmt: skip
_A1 = (
    (6, 3, 2, 24, 2, False), (3, 5, 2, 40, 3, True), (6, 3, 2, 80, 4, False), (6, 3, 1, 112, 2, True),
    (6, 5, 2, 160, 3, True), (6, 3, 1, 320, 1, False),
)  # fmt: skip


class _Block(Module):
    """`MBConv`, with torchvision's flat keys."""

    def __init__(self, block: MBConv) -> None:
        parts = (part if isinstance(part, Sequential) else [part] for part in block.block)
        self.layers, self.apply_residual = Sequential(*itertools.chain(*parts)), block.use_res_connect

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.apply_residual else self.layers(x)


class MNASNet(Classifier):
    """Searched `stages`, each (expansion, kernel, stride, channels, blocks, excited), at `alpha` times their widths."""

    body, head_layers = ("layers",), 3

    def __init__(
        self,
        alpha: float = 1.0,
        num_classes: int = 1000,
        dropout: float = 0.2,
        stages: Sequence[tuple] = _B1,
        norm_layer: Maker | None = None,
        in_channels: int = 3,
        last_channel: int = 1280,
    ) -> None:
        norm = norm_layer or functools.partial(BatchNorm2d, momentum=0.0003)
        conv = functools.partial(Conv2dNormActivation, norm_layer=norm)
        first, channels = round_channels(32 * alpha), round_channels(16 * alpha)
        self.layers = Sequential(
            *conv(in_channels, first, 3, 2),
            *conv(first, first, 3, groups=first),
            *conv(first, channels, 1, activation_layer=None),
        )
        for expansion, kernel, stride, width, depth, excited in stages:
            stage, outputs = Sequential(), round_channels(width * alpha)
            for _ in range(depth):
                gate = SqueezeExcitation(channels * expansion, channels // 4) if excited else None
                block = MBConv(channels, channels * expansion, outputs, kernel, stride, gate, norm_layer=norm)
                stage.append(_Block(block))
                channels, stride = outputs, 1
            self.layers.append(stage)
        self.layers.extend(conv(channels, last_channel, 1))
        self.classifier = Sequential(Dropout(dropout), Linear(last_channel, num_classes))
        initialize(self, linear=functools.partial(init.kaiming_uniform_, mode="fan_out", nonlinearity="sigmoid"))


register("classification", MNASNet, {
    "mnasnet0_5": {"alpha": 0.5},
    "mnasnet0_75": {"alpha": 0.75},
    "mnasnet1_0": {},
    "mnasnet1_3": {"alpha": 1.3},
    "semnasnet_100": {"stages": _A1, "norm_layer": BatchNorm2d},
    "mnasnet_mini": {
        "alpha": 0.5, "stages": ((4, 3, 2, 32, 2, False), (4, 5, 2, 64, 1, True)), "norm_layer": BatchNorm2d,
        "last_channel": 128, "dropout": 0.0, "num_classes": 10,
    },
})  # fmt: skip

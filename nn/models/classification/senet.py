"""ResNets with attention to channels and to kernels: SENet (Hu et al., 2017) and SKNet (Li et al., 2019)."""

from typing import Any

from autodiff import Tensor

from ...blocks import Bottleneck, Maker, SelectiveKernel, SqueezeExcitation
from ...layers import BatchNorm2d, Conv2d, Sequential
from ...layers.containers import run_sequence
from ...module import Module
from ..registry import register
from .resnet import MINI, ResNet

__all__ = ["SEBottleneck", "SKBottleneck"]


class SEBottleneck(Bottleneck):
    """A `Bottleneck` whose branch ends in `SqueezeExcitation` through a sixteenth of its channels."""

    def __init__(self, inplanes: int, planes: int, *args: Any, **options: Any) -> None:
        super().__init__(inplanes, planes, *args, **options)
        self.se = SqueezeExcitation(planes * self.expansion, max(planes * self.expansion // 16, 1))

    def forward(self, x: Tensor) -> Tensor:
        y = run_sequence((self.conv1, self.bn1, self.relu, self.conv2, self.bn2, self.relu, self.conv3, self.bn3), x)
        return self.relu(self.se(y) + self._shortcut(x))


class _SENet154Block(SEBottleneck):
    """Its first convolution is half as wide, and a shortcut that strides has a 3x3 kernel."""

    _narrowing = 2

    def __init__(self, inplanes: int, planes: int, *args: Any, **options: Any) -> None:
        super().__init__(inplanes, planes, *args, **options)
        if isinstance(self.downsample, Sequential) and self.stride > 1:
            self.downsample[0] = Conv2d(inplanes, planes * self.expansion, 3, self.stride, 1, bias=False)


class SKBottleneck(Bottleneck):
    """A `Bottleneck` with a `SelectiveKernel` in place of its 3x3 convolution."""

    conv2: Any

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: Maker | None = None,
    ) -> None:
        super().__init__(inplanes, planes, stride, downsample, groups, base_width, dilation, norm_layer)
        width, gaps = self.conv2.out_channels, (dilation, 2 * dilation)
        self.conv2 = SelectiveKernel(width, width, stride, gaps, groups, norm_layer=norm_layer or BatchNorm2d)
        delattr(self, "bn2")

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.relu(self.bn1(self.conv1(x))))
        return self.relu(self.bn3(self.conv3(y)) + self._shortcut(x))


_RESNEXT50 = {"layers": (3, 4, 6, 3), "groups": 32, "width_per_group": 4}

register("classification", ResNet, {
    "seresnet50": {"block": SEBottleneck, "layers": (3, 4, 6, 3)},
    "seresnext50_32x4d": _RESNEXT50 | {"block": SEBottleneck},
    "senet154": {"block": _SENet154Block, "layers": (3, 8, 36, 3), "groups": 64, "width_per_group": 4, "stem": "deep"},
    "senet_mini": MINI | {"block": SEBottleneck},
    "skresnext50_32x4d": _RESNEXT50 | {"block": SKBottleneck},
    "sknet_mini": MINI | {"block": SKBottleneck},
})  # fmt: skip

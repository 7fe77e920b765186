"""Blocks that add their input to their output."""

import functools
from collections.abc import Callable

from autodiff import Tensor

from .. import functional as F
from .. import init
from ..functional.dropouts import check_probability
from ..layers import BatchNorm2d, Conv2d, Linear, ReLU, ReLU6, Sequential
from ..module import Module
from .stacks import Conv2dNormActivation, Maker

__all__ = [
    "BasicBlock", "Bottleneck", "Highway", "InvertedResidual", "MBConv", "PreActBasicBlock", "PreActBottleneck",
    "StochasticDepth",
]  # fmt: skip


class Highway(Module):
    """t * activation(transform(x)) + (1 - t) * x with t = sigmoid(gate(x)), on (..., features).

    A negative `gate_bias` makes the layer start close to the identity. Given `kernel_size`, `transform` and `gate` are
    convolutions, of (N, features, H, W).
    """

    def __init__(
        self,
        features: int,
        activation: Callable[[Tensor], Tensor] = F.relu,
        gate_bias: float = -2.0,
        kernel_size: int | None = None,
    ) -> None:
        layer: Maker = Linear
        if kernel_size is not None:
            layer = functools.partial(Conv2d, kernel_size=kernel_size, padding="same")
        self.transform, self.gate, self.activation = layer(features, features), layer(features, features), activation
        init.constant_(self.gate.bias, gate_bias)

    def forward(self, input: Tensor) -> Tensor:
        return input + self.gate(input).sigmoid() * (self.activation(self.transform(input)) - input)


class _Residual(Module):
    """Convolutions `conv1`, `conv2`, ..., each with its normalisation `bn1`, `bn2`, ..., and a shortcut."""

    expansion: int
    preactivated = False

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
        norm_layer, outputs = norm_layer or BatchNorm2d, planes * self.expansion
        convs = self._convolutions(inplanes, planes, stride, groups, base_width, dilation)
        for number, conv in enumerate(convs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norm_layer(conv.in_channels if self.preactivated else conv.out_channels))
        if downsample is None and (stride != 1 or inplanes != outputs):
            downsample = Sequential(Conv2d(inplanes, outputs, 1, stride, bias=False))
            downsample.extend([] if self.preactivated else [norm_layer(outputs)])
        self.relu, self.downsample, self.stride = ReLU(), downsample, stride

    def _convolutions(
        self, inplanes: int, planes: int, stride: int, groups: int, base_width: int, dilation: int
    ) -> list[Conv2d]:
        raise NotImplementedError

    def last_scale(self) -> Tensor:
        """The weight that ends the residual branch: at zero, the block gives only its shortcut."""
        last = 3 if hasattr(self, "conv3") else 2
        return getattr(self, f"conv{last}" if self.preactivated else f"bn{last}").weight

    def _shortcut(self, x: Tensor, activated: Tensor | None = None) -> Tensor:
        return x if self.downsample is None else self.downsample(x if activated is None else activated)


class BasicBlock(_Residual):
    """ResNet's two 3x3 convolutions, from (N, inplanes, H, W) to (N, planes, H / stride, W / stride).

    Where the shape changes, the shortcut is `downsample`: by default a 1x1 convolution and a normalisation.
    """

    expansion = 1

    def _convolutions(
        self, inplanes: int, planes: int, stride: int, groups: int, base_width: int, dilation: int
    ) -> list[Conv2d]:
        if (groups, base_width) != (1, 64):
            raise ValueError(f"{type(self).__name__}: groups={groups} and base_width={base_width} need a Bottleneck")
        return [
            Conv2d(inplanes, planes, 3, stride, dilation, dilation, bias=False),
            Conv2d(planes, planes, 3, 1, dilation, dilation, bias=False),
        ]

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        return self.relu(self.bn2(self.conv2(y)) + self._shortcut(x))


class Bottleneck(_Residual):
    """ResNet's 1x1, 3x3 and 1x1 convolutions, from (N, inplanes, H, W) to (N, 4 planes, H / stride, W / stride).

    The 3x3 one has `groups` groups of planes * base_width / 64 channels, as in ResNeXt. The shortcut is `BasicBlock`'s.
    """

    expansion = 4
    # How many times narrower the first convolution is than the second.
    _narrowing = 1

    def _convolutions(
        self, inplanes: int, planes: int, stride: int, groups: int, base_width: int, dilation: int
    ) -> list[Conv2d]:
        width = planes * base_width // 64 * groups
        return [
            Conv2d(inplanes, width // self._narrowing, 1, bias=False),
            Conv2d(width // self._narrowing, width, 3, stride, dilation, dilation, groups, bias=False),
            Conv2d(width, planes * self.expansion, 1, bias=False),
        ]

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        return self.relu(self.bn3(self.conv3(y)) + self._shortcut(x))


class PreActBasicBlock(BasicBlock):
    """`BasicBlock` with normalisation and ReLU before each convolution, and nothing after the addition."""

    preactivated = True

    def forward(self, x: Tensor) -> Tensor:
        activated = self.relu(self.bn1(x))
        return self.conv2(self.relu(self.bn2(self.conv1(activated)))) + self._shortcut(x, activated)


class PreActBottleneck(Bottleneck):
    """`Bottleneck` with normalisation and ReLU before each convolution, and nothing after the addition."""

    preactivated = True

    def forward(self, x: Tensor) -> Tensor:
        activated = self.relu(self.bn1(x))
        y = self.relu(self.bn2(self.conv1(activated)))
        return self.conv3(self.relu(self.bn3(self.conv2(y)))) + self._shortcut(x, activated)


class InvertedResidual(Module):
    """MobileNetV2's 1x1 expansion, depthwise 3x3 and linear 1x1 projection, from (N, inp, H, W) to `oup` channels.

    The input is added where the shape stays the same.
    """

    def __init__(self, inp: int, oup: int, stride: int, expand_ratio: float, norm_layer: Maker | None = None) -> None:
        norm_layer, hidden = norm_layer or BatchNorm2d, round(inp * expand_ratio)
        self.stride, self.out_channels, self.use_res_connect = stride, oup, stride == 1 and inp == oup
        stage = functools.partial(Conv2dNormActivation, norm_layer=norm_layer, activation_layer=ReLU6)
        expansion = [stage(inp, hidden, 1)] if expand_ratio != 1 else []
        depthwise = stage(hidden, hidden, 3, stride, groups=hidden)
        self.conv = Sequential(*expansion, depthwise, Conv2d(hidden, oup, 1, bias=False), norm_layer(oup))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x) if self.use_res_connect else self.conv(x)


class MBConv(Module):
    """The inverted residual of MobileNetV3 and EfficientNet, from (N, in_channels, H, W) to `out_channels`.

    A 1x1 expansion to `hidden` channels, a depthwise convolution, an optional `gate` such as `SqueezeExcitation`, and a
    linear 1x1 projection. If `fused`, one full convolution replaces the first two. Where the shape stays the same, the
    input is added, and training skips the branch with probability `stochastic_depth_prob`.
    """

    def __init__(
        self,
        in_channels: int,
        hidden: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        gate: Module | None = None,
        activation_layer: Maker = ReLU,
        norm_layer: Maker = BatchNorm2d,
        stochastic_depth_prob: float = 0.0,
        fused: bool = False,
    ) -> None:
        conv = functools.partial(Conv2dNormActivation, norm_layer=norm_layer, activation_layer=activation_layer)
        expands, self.block = hidden != in_channels, Sequential()
        projects = expands or gate is not None or not fused
        if fused:
            self.block.append(conv(in_channels, hidden if projects else out_channels, kernel_size, stride))
        else:
            self.block.extend([conv(in_channels, hidden, 1)] if expands else [])
            self.block.append(conv(hidden, hidden, kernel_size, stride, groups=hidden))
        self.block.extend([] if gate is None else [gate])
        if projects:
            self.block.append(conv(hidden, out_channels, 1, activation_layer=None))
        self.stochastic_depth = StochasticDepth(stochastic_depth_prob, "row")
        self.out_channels, self.use_res_connect = out_channels, stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        return x + self.stochastic_depth(self.block(x)) if self.use_res_connect else self.block(x)


def _check_depth_options(p: float, mode: str) -> None:
    check_probability(p, "StochasticDepth")
    if mode not in ("row", "batch"):
        raise ValueError(f"StochasticDepth: mode is 'row' or 'batch', not {mode!r}")


def stochastic_depth(input: Tensor, p: float, mode: str, training: bool = True) -> Tensor:
    """What `StochasticDepth` computes."""
    _check_depth_options(p, mode)
    if not training or not p:
        return input
    shape = (len(input), *(1,) * (input.ndim - 1)) if mode == "row" else ()
    return input * F.dropout(input.new_ones(shape), p)


class StochasticDepth(Module):
    """In training, zeroes a residual branch (N, ...) with probability `p`, or else divides it by 1 - p.

    `mode` "row" decides for each sample, and "batch" once for all.
    """

    def __init__(self, p: float, mode: str) -> None:
        _check_depth_options(p, mode)
        self.p, self.mode = p, mode

    def forward(self, input: Tensor) -> Tensor:
        return stochastic_depth(input, self.p, self.mode, self.training)

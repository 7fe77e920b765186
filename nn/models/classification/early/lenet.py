"""The first convolutional networks trained by backpropagation (LeCun et al., 1989 and 1998)."""

from collections.abc import Collection, Sequence

import autodiff as ad
from autodiff import Tensor

from .... import functional as F
from .... import init
from ....layers import Conv2d, Linear, MaxPool2d, ReLU, Sequential
from ....module import Module
from ....parameter import Buffer, Parameter
from ...backbone import Classifier, check_images
from ...registry import register

__all__ = ["LeCun1989", "LeNet5"]

# Which of six maps each of LeNet-5's sixteen C3 maps reads: runs of three, runs of four, split fours, and all.
_C3 = [
    {(first + step) % 6 for step in steps}
    for steps, count in (((0, 1, 2), 6), ((0, 1, 2, 3), 6), ((0, 1, 3, 4), 3), (range(6), 1))
    for first in range(count)
]


class _Squash(Module):
    """tanh, scaled so that ±1 are fixed points."""

    def forward(self, x: Tensor) -> Tensor:
        return 1.7159 * (2 / 3 * x).tanh()


class _SparseConv(Module):
    """A 5x5 convolution whose output i reads only the inputs in `table[i]`, and has weights only for those."""

    def __init__(self, table: Sequence[Collection[int]], in_channels: int, stride: int, bias: bool) -> None:
        joined = ad.tensor([[channel in row for channel in range(in_channels)] for row in table])
        self.joined, self.stride = Buffer(joined, persistent=False), stride
        self.weight = init.new_parameter(sum(map(len, table)), 5, 5)
        self.bias = init.new_parameter(len(table)) if bias else None
        bound = (len(table) / self.weight.numel()) ** 0.5
        init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        numbers = (self.joined.flatten().cumsum(0) - 1).view(self.joined.shape)
        return F.conv2d(x, self.weight[numbers] * self.joined[..., None, None], self.bias, self.stride)


class _Subsampling(Module):
    """The mean of each 2x2 square, with a learned scale and bias for each channel."""

    def __init__(self, channels: int) -> None:
        self.weight, self.bias = Parameter(ad.ones(channels, 1, 1)), init.new_parameter(channels, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 2) * self.weight + self.bias


class _Distances(Module):
    """Minus the squared distance to each class's fixed pattern of ±1."""

    def __init__(self, features: int, num_classes: int) -> None:
        self.patterns = Buffer(ad.where(ad.rand(num_classes, features) < 0.5, -1.0, 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return -(x[:, None] - self.patterns).square().sum(2)


def _check_size(model: Module, x: Tensor) -> None:
    check_images(model, x)
    if x.shape[2:] != (model.image_size,) * 2:
        raise ValueError(f"{type(model).__name__}: built for image_size={model.image_size}, got shape {tuple(x.shape)}")


class LeCun1989(Module):
    """The zip-code reader, from (N, in_channels, image_size, image_size) to (N, num_classes).

    Two strided convolutions with a bias for each position, and two dense layers, all squashed. The paper trains the
    outputs towards ±1 by their mean squared error.
    """

    def __init__(self, num_classes: int = 10, in_channels: int = 1, image_size: int = 16) -> None:
        half, quarter = (image_size + 1) // 2, (image_size + 3) // 4
        self.image_size, self.squash = image_size, _Squash()
        self.h1, self.h1_bias = Conv2d(in_channels, 12, 5, 2, bias=False), init.new_parameter(12, half, half)
        eights = [{(first // 4 * 4 + step) % 12 for step in range(8)} for first in range(12)]
        self.h2, self.h2_bias = _SparseConv(eights, 12, 2, bias=False), init.new_parameter(12, quarter, quarter)
        self.h3, self.output = Linear(12 * quarter**2, 30), Linear(30, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        _check_size(self, x)
        for conv, bias in ((self.h1, self.h1_bias), (self.h2, self.h2_bias)):
            x = self.squash(conv(F.pad(x, (2, 2, 2, 2), value=-1.0)) + bias)  # -1 is the background
        return self.squash(self.output(self.squash(self.h3(x.flatten(1)))))


class LeNet5(Classifier):
    """Two convolutions with pooling, then 120, 84 and `num_classes` units, for images of `image_size`, at most 32.

    The usual form has ReLUs and max pooling. The `original` has tanh, learned subsampling, a sparse second convolution,
    and outputs that are minus the distances to fixed patterns, which are random here and drawings in the paper.
    """

    def __init__(
        self, num_classes: int = 10, in_channels: int = 1, image_size: int = 32, original: bool = False
    ) -> None:
        if not 0 < image_size <= 32:
            raise ValueError(f"LeNet5: image_size must be from 1 to 32, got {image_size}")
        self.image_size, first = image_size, Conv2d(in_channels, 6, 5, padding=(33 - image_size) // 2)
        activation = _Squash if original else ReLU
        if original:
            layers = first, _Subsampling(6), _SparseConv(_C3, 6, 1, bias=True), _Subsampling(16)
            self.features = Sequential(*(part for layer in layers for part in (layer, _Squash())))
        else:
            self.features = Sequential(first, ReLU(), MaxPool2d(2), Conv2d(6, 16, 5), ReLU(), MaxPool2d(2))
        output = (_Distances if original else Linear)(84, num_classes)
        self.classifier = Sequential(Linear(16 * 5 * 5, 120), activation(), Linear(120, 84), activation(), output)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(features.flatten(1))

    def forward(self, x: Tensor) -> Tensor:
        _check_size(self, x)
        return super().forward(x)


register("classification", LeCun1989, {"lecun1989": {}, "lecun1989_mini": {"image_size": 28}})
register("classification", LeNet5, {"lenet5": {}, "lenet5_1998": {"original": True}, "lenet5_mini": {"image_size": 28}})

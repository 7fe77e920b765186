"""Fully convolutional networks (Long et al., 2015): FCN-8s, torchvision's form, and PSPNet (Zhao et al., 2017)."""

from collections.abc import Sequence
from functools import partial

import autodiff as ad
from autodiff import Tensor

from ...blocks import Conv2dNormActivation, PyramidPooling
from ...blocks.initialization import zeroed
from ...layers import Conv2d, ConvTranspose2d, Dropout, ModuleList, ReLU, Sequential
from ...module import Module
from ..pretrained import Pretrained
from ..registry import register
from .base import Segmenter, cropped_to, padded_to, resized_to
from .encoders import MINI_RESNET, BackboneChoice, DilatedResNet, build_backbone, pooled_vgg

__all__ = ["FCN", "FCN8s", "PSPNet"]


def fcn_head(in_channels: int, num_classes: int, width: int | None = None) -> Sequential:
    """A 3x3 convolution to `width` channels, by default a quarter of the input's, and a 1x1 one to the scores."""
    width = width or max(in_channels // 4, num_classes)
    return Sequential(*Conv2dNormActivation(in_channels, width), Dropout(0.1), Conv2d(width, num_classes, 1))


def large_field_head(
    in_channels: int, num_classes: int, width: int, kernel_size: int, rate: int, dropout: float
) -> Sequential:
    """VGG's three dense layers, as convolutions."""
    return Sequential(
        Conv2d(in_channels, width, kernel_size, padding="same", dilation=rate), ReLU(), Dropout(dropout),
        Conv2d(width, width, 1), ReLU(), Dropout(dropout),
        Conv2d(width, num_classes, 1),
    )  # fmt: skip


class HeadedSegmenter(Segmenter):
    """A `classifier` on the backbone's last map, and with `aux_loss` an FCN head on the one before it.

    `pretrained`, a subclass's `pretrained_backbone`, is `create`'s for the backbone, unless that is given as a module.
    """

    classifier: Module

    def __init__(
        self, backbone: BackboneChoice, num_classes: int, in_channels: int, aux_loss: bool, pretrained: Pretrained
    ) -> None:
        super().__init__(num_classes)
        self.backbone = build_backbone(backbone, in_channels, 2 if aux_loss else 1, pretrained=pretrained)
        self.widths = list(self.backbone.channels.values())
        self.aux_classifier = fcn_head(self.widths[-2], num_classes) if aux_loss else None

    def classify(self, maps: list[Tensor]) -> Tensor:
        """Coarse scores from the backbone's maps."""
        return self.classifier(maps[-1])

    def segment(self, images: Tensor) -> dict[str, Tensor]:
        maps = list(self.backbone(images).values())
        scores = {"out": self.classify(maps)}
        if self.aux_classifier is not None:
            scores["aux"] = self.aux_classifier(maps[-2])
        return {name: resized_to(x, images.shape[2:]) for name, x in scores.items()}


class FCN(HeadedSegmenter):
    """torchvision's FCN: two convolutions score the last map, and the scores are interpolated to the image's size."""

    def __init__(
        self,
        backbone: BackboneChoice,
        num_classes: int = 21,
        in_channels: int = 3,
        aux_loss: bool = False,
        width: int | None = None,
        pretrained_backbone: Pretrained = False,
    ) -> None:
        super().__init__(backbone, num_classes, in_channels, aux_loss, pretrained_backbone)
        self.classifier = fcn_head(self.widths[-1], num_classes, width)


class PSPNet(HeadedSegmenter):
    """Pyramid pooling of the last map over grids of the sizes `bins`, then an FCN head of `width` channels."""

    def __init__(
        self,
        backbone: BackboneChoice,
        num_classes: int = 21,
        in_channels: int = 3,
        aux_loss: bool = False,
        bins: Sequence[int] = (1, 2, 3, 6),
        width: int = 512,
        pretrained_backbone: Pretrained = False,
    ) -> None:
        super().__init__(backbone, num_classes, in_channels, aux_loss, pretrained_backbone)
        pooling = PyramidPooling(self.widths[-1], bins)
        self.classifier = Sequential(pooling, *fcn_head(pooling.out_channels, num_classes, width))


def _learned_upsampling(channels: int, factor: int) -> ConvTranspose2d:
    """It starts as bilinear interpolation of each channel."""
    taps = 2 * factor - factor % 2
    layer = ConvTranspose2d(channels, channels, taps, factor, factor // 2, bias=False)
    tent = 1 - (ad.arange(taps) - (taps - 1) / 2).abs() / factor
    with ad.no_grad():
        layer.weight.copy_(ad.eye(channels)[..., None, None] * ad.outer(tent, tent))
    return layer


class FCN8s(Segmenter):
    """The paper's network: dense layers become convolutions of `width` channels on the last map, and their scores
    are upsampled in three learned steps, adding those of the two maps before it on the way."""

    def __init__(
        self,
        backbone: BackboneChoice,
        num_classes: int = 21,
        in_channels: int = 3,
        width: int = 4096,
        kernel_size: int = 7,
        dropout: float = 0.5,
        pretrained_backbone: Pretrained = False,
    ) -> None:
        super().__init__(num_classes)
        self.backbone = build_backbone(backbone, in_channels, 3, by_stride=True, pretrained=pretrained_backbone)
        channels = self.backbone.channels
        self.strides = coarse, middle, fine = sorted(channels, reverse=True)[:3]
        self.classifier = large_field_head(channels[coarse], num_classes, width, kernel_size, 1, dropout)
        self.skips = ModuleList(zeroed(Conv2d(channels[stride], num_classes, 1)) for stride in (middle, fine))
        factors = coarse // middle, middle // fine, fine
        self.upsampling = ModuleList(_learned_upsampling(num_classes, factor) for factor in factors)

    def segment(self, images: Tensor) -> dict[str, Tensor]:
        size, (coarse, *finer) = images.shape[2:], self.strides
        maps = self.backbone(padded_to(images, [n + -n % coarse for n in size]))
        scores = self.upsampling[0](self.classifier(maps[coarse]))
        for stride, skip, upsample in zip(finer, self.skips, self.upsampling[1:], strict=True):
            scores = upsample(scores + skip(maps[stride]))
        return {"out": cropped_to(scores, size)}


_MINI_VGG = partial(pooled_vgg, "vgg_mini", depths=(1, 1, 2, 2), widths=(16, 32, 48, 64))

register("segmentation", FCN, {
    "fcn_resnet50": {"backbone": partial(DilatedResNet, "resnet50")},
    "fcn_resnet101": {"backbone": partial(DilatedResNet, "resnet101")},
    "fcn_mini": {"backbone": MINI_RESNET, "width": 48},
})  # fmt: skip
register("segmentation", FCN8s, {
    "fcn8s_vgg16": {"backbone": pooled_vgg},
    "fcn8s_mini": {"backbone": _MINI_VGG, "width": 64, "kernel_size": 3, "dropout": 0.0},
})  # fmt: skip
register("segmentation", PSPNet, {
    "pspnet_resnet50": {"backbone": partial(DilatedResNet, "resnet50", stem="deep")},
    "pspnet_resnet101": {"backbone": partial(DilatedResNet, "resnet101", stem="deep")},
    "pspnet_mini": {"backbone": MINI_RESNET, "width": 32, "aux_loss": True},
})  # fmt: skip

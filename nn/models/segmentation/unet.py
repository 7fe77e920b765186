"""U-Net (Ronneberger et al., 2015)."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import autodiff as ad
from autodiff import Tensor

from ... import init
from ...blocks import Conv2dNormActivation
from ...layers import BatchNorm2d, Conv2d, ConvTranspose2d, MaxPool2d, ModuleList, Sequential
from ...module import Module
from ..pretrained import Pretrained
from ..registry import register
from .base import Segmenter, cropped_to, padded_to, resized_to
from .encoders import BackboneChoice, Contraction, build_backbone

__all__ = ["UNet"]


class Expansion(Module):
    """One step of a decoder: `up` enlarges a map, which is joined with the encoder's, and `block` mixes the two."""

    def __init__(self, up: Module, block: Module, padded: bool = True) -> None:
        self.up, self.block, self.padded = up, block, padded

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = self.up(x)
        if self.padded:  # halving an odd size has rounded it, up or down
            size = skip.shape[2:]
            x = cropped_to(padded_to(x, list(map(max, x.shape[2:], size))), size)
        return self.block(ad.cat([cropped_to(skip, x.shape[2:], centred=True), x], 1))


class EncoderDecoder(Segmenter):
    """Expansions climb from the backbone's last map to its first, which `classifier` scores.

    An `aux_classifier` scores the last map too. Its loss reaches the encoder directly, which speeds up training.
    """

    backbone: Module
    decoder: ModuleList
    classifier: Module
    aux_classifier: Module | None

    def decode(self, images: Tensor) -> dict[str, Tensor]:
        """Scores of the sizes of their maps."""
        x, *skips = reversed(self.backbone(images).values())
        aux = {} if self.aux_classifier is None else {"aux": self.aux_classifier(x)}
        for expansion, skip in zip(self.decoder, skips, strict=True):
            x = expansion(x, skip)
        return {"out": self.classifier(x)} | aux

    def segment(self, images: Tensor) -> dict[str, Tensor]:
        return {name: resized_to(scores, images.shape[2:]) for name, scores in self.decode(images).items()}

    def steps_up(self) -> list[tuple[int, int]]:
        """For each expansion, its factor and the channels of the map that it joins."""
        channels = self.backbone.channels
        return [(coarse // fine, channels[fine]) for coarse, fine in itertools.pairwise(reversed(channels))]


def _two_convolutions(in_channels: int, out_channels: int, padded: bool, batch_norm: bool) -> Sequential:
    layer = partial(Conv2dNormActivation, padding=int(padded), norm_layer=BatchNorm2d if batch_norm else None)
    first, second = layer(in_channels, out_channels), layer(out_channels, out_channels)
    for convolution in () if batch_norm else (first[0], second[0]):
        init.kaiming_normal_(convolution.weight)  # nothing else keeps the scale through 18 layers
    return Sequential(*first, *second)


def _contraction(widths: Sequence[int], block: Callable[[int, int], Sequential], in_channels: int) -> Contraction:
    later = [Sequential(MaxPool2d(2, ceil_mode=True), *block(*pair)) for pair in itertools.pairwise(widths)]
    return Contraction([block(in_channels, widths[0]), *later], widths)


class UNet(EncoderDecoder):
    """Two 3x3 convolutions at each of the `widths`, down and up again. A `backbone` replaces the way down,
    and `pretrained_backbone` is `create`'s `pretrained` for it.

    Without `padded`, as in the paper, the scores are for the middle of the image only (388 of 572 pixels), and the
    loss crops the labels to match; in evaluation mode the image is first mirrored outwards, so that every pixel has
    scores. `aux_loss` adds a head on the coarsest map.
    """

    def __init__(
        self,
        num_classes: int = 2,
        in_channels: int = 3,
        widths: Sequence[int] = (64, 128, 256, 512, 1024),
        padded: bool = True,
        batch_norm: bool = True,
        backbone: BackboneChoice | None = None,
        aux_loss: bool = False,
        pretrained_backbone: Pretrained = False,
    ) -> None:
        if (backbone is not None or aux_loss) and not padded:
            raise ValueError("UNet: backbone and aux_loss need padded=True")
        if backbone is None and pretrained_backbone is not False:
            raise ValueError("UNet: pretrained_backbone needs a backbone that is given by name, such as 'resnet18'")
        super().__init__(num_classes)
        block, self.padded = partial(_two_convolutions, padded=padded, batch_norm=batch_norm), padded
        backbone = backbone or partial(_contraction, widths, block)
        self.backbone = build_backbone(backbone, in_channels, 2, by_stride=True, pretrained=pretrained_backbone)
        self.decoder, (*_, channels) = ModuleList(), self.backbone.channels.values()
        self.aux_classifier = Conv2d(channels, num_classes, 1) if aux_loss else None
        for factor, width in self.steps_up():
            up = ConvTranspose2d(channels, width, factor, factor)
            self.decoder.append(Expansion(up, block(2 * width, width), padded))
            channels = width
        self.classifier = Conv2d(channels, num_classes, 1)

    def segment(self, images: Tensor) -> dict[str, Tensor]:
        if self.padded:
            return super().segment(images)
        least = 12 * 2 ** len(self.decoder) - 4
        if min(images.shape[2:]) < least:
            raise ValueError(f"UNet: without padding, images need {least} pixels a side, got {tuple(images.shape[2:])}")
        return self.decode(images)

    def predict(self, images: Tensor) -> dict[str, Tensor]:
        if self.padded:
            return self.segment(images)
        size, stride = images.shape[2:], 2 ** len(self.decoder)
        margin = 6 * stride - 4  # what the convolutions take from each side
        for axis, n in enumerate(size, 2):
            spare = (4 - n) % stride  # so that every pooling meets an even size
            sources = np.pad(np.arange(n), (margin, margin + spare), "reflect")
            images = images.index_select(axis, ad.tensor(sources, device=images.device))
        return {"out": cropped_to(self.segment(images)["out"], size)}

    def losses(self, scores: dict[str, Tensor], labels: Tensor) -> dict[str, Tensor]:
        return super().losses(scores, cropped_to(labels, scores["out"].shape[2:], centred=True))


register("segmentation", UNet, {
    "unet": {},
    "unet_paper": {"in_channels": 1, "padded": False, "batch_norm": False},
    "unet_mini": {"widths": (16, 32, 48, 64, 64), "aux_loss": True},
})  # fmt: skip

"""SSD (Liu et al., 2016), which predicts from maps of several scales, and DSSD (Fu et al., 2017)."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor

from ... import functional as F
from ... import init, ops
from ...blocks import Conv2dNormActivation, Maker
from ...blocks.initialization import initialize
from ...functional.reduction import mean_over
from ...layers import BatchNorm2d, Conv2d, ConvTranspose2d, MaxPool2d, ModuleList, Sequential
from ...module import Module
from ...parameter import Parameter
from ..registry import register
from ..segmentation.base import resized_to
from ..segmentation.encoders import pooled_vgg
from .backbones import SMALL, BackboneLike, Maps, Pretrained, coarsest, dilated_backbone
from .base import Batch, Detections, Losses
from .retinanet import AnchorDetector, AnchorHead
from .rpn import regression_loss

__all__ = ["DSSD", "SSD"]

# The input that the published weights on VGG-16 expect: levels from 0 to 255, less their mean.
_CAFFE = {"image_mean": (0.48235, 0.45882, 0.40784), "image_std": (1 / 255,) * 3}
_SSD300_STEPS = (8, 16, 32, 64, 100, 300)
_plain = functools.partial(Conv2dNormActivation, norm_layer=None)
_linear = functools.partial(Conv2dNormActivation, activation_layer=None)


def _extra(in_channels: int, channels: int, stride: int = 2, norm_layer: Maker | None = None) -> Sequential:
    """Makes the next smaller map: by a stride or, without one, by not padding."""
    conv = functools.partial(Conv2dNormActivation, norm_layer=norm_layer)
    return Sequential(*conv(in_channels, channels // 2, 1), *conv(channels // 2, channels, 3, stride, stride - 1))


def _chain(x: Tensor, blocks: Iterable[Module]) -> list[Tensor]:
    return [x := block(x) for block in blocks]


class _VGGFeatures(Module):
    """conv4_3 at a learned length, the dense layers as convolutions, and the extra maps."""

    def __init__(self, pretrained: Pretrained, extra_channels: Sequence[int]) -> None:
        stages = list(pooled_vgg("vgg16", pretrained=pretrained))
        stages[2][-1] = MaxPool2d(2, ceil_mode=True)
        *lower, pool = itertools.chain(*stages[:4])
        self.scale_weight, self.features = Parameter(ad.full((512,), 20.0)), Sequential(*lower)
        dense = Sequential(MaxPool2d(3, 1, 1), *_plain(512, 1024, dilation=6), *_plain(1024, 1024, 1))
        self.widths = [512, 1024, *extra_channels]
        extras = [_extra(*pair, 2 if i < 2 else 1) for i, pair in enumerate(itertools.pairwise(self.widths[1:]))]
        initialize(Sequential(dense, *extras), init.xavier_uniform_)
        self.extra = ModuleList([Sequential(pool, *stages[4][:-1], dense), *extras])

    def forward(self, images: Tensor) -> Maps:
        x = self.features(images)
        return dict(enumerate([F.normalize(x) * self.scale_weight[:, None, None], *_chain(x, self.extra)]))


class _Features(Module):
    """The last two maps of any backbone, and extra maps that each halve the size."""

    def __init__(self, body: Module, extra_channels: Sequence[int]) -> None:
        own = list(coarsest(body.channels, 2).values())
        self.body, self.widths = body, [*own, *extra_channels]
        pairs = itertools.pairwise([own[-1], *extra_channels])
        self.extra = ModuleList(_extra(*pair, 2, BatchNorm2d) for pair in pairs)

    def forward(self, images: Tensor) -> Maps:
        maps = list(coarsest(self.body(images), 2).values())
        return dict(enumerate([*maps, *_chain(maps[-1], self.extra)]))


class _Predictors(Module):
    """A convolution for each level, with `width` outputs for each anchor."""

    def __init__(self, widths: Sequence[int], anchors: Sequence[int], width: int) -> None:
        self.module_list = ModuleList(Conv2d(c, n * width, 3, padding=1) for c, n in zip(widths, anchors, strict=True))
        self.width = width
        initialize(self, init.xavier_uniform_)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return ops.per_anchor([conv(x) for conv, x in zip(self.module_list, maps, strict=True)], self.width)


class SSDHead(AnchorHead):
    """From each level's map to logits (N, anchors, num_classes) and box codes (N, anchors, 4)."""

    def __init__(self, widths: Sequence[int], anchors: Sequence[int], num_classes: int) -> None:
        self.classification_head = _Predictors(widths, anchors, num_classes)
        self.regression_head = _Predictors(widths, anchors, 4)


def multibox_losses(
    logits: Tensor, labels: Tensor, codes: Tensor, wanted: Tensor, neg_to_pos_ratio: float = 3, box_weight: float = 1
) -> Losses:
    """SSD's losses per matched anchor: of `logits` (N, A, classes) for `labels` (N, A), and of `codes` (N, A, 4)."""
    positive = labels > 0
    count = positive.sum()
    return {
        "bbox_regression": mean_over(regression_loss(codes, wanted, positive, beta=1.0) * box_weight, count),
        "classification": mean_over(ops.mined_cross_entropy(logits, labels, neg_to_pos_ratio), count),
    }


class SSD(AnchorDetector):
    """Predicts from a backbone's last two maps, and from smaller ones of `extra_channels`, of images of `fixed_size`.

    A backbone by name ends at stride 16; VGG-16 and ResNet-50 to 152 keep their last stage, as in the papers.
    `aspect_ratios`, `scales` and `steps` go to `DefaultBoxGenerator`. `positive_fraction` of the anchors that learn a
    class are matched, and the others are the hardest background. `topk_candidates` is for each class.
    """

    coder = ops.BoxCoder((10.0, 10.0, 5.0, 5.0))

    def __init__(
        self,
        backbone: BackboneLike = "vgg16",
        num_classes: int = 91,
        *,
        pretrained_backbone: Pretrained = False,
        frozen_norm: bool | None = None,
        extra_channels: Sequence[int] = (512, 256, 256, 256),
        aspect_ratios: Sequence[Sequence[float]] = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,)),
        scales: Sequence[float] | None = (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05),
        steps: Sequence[float] | None = None,
        iou_thresh: float = 0.5,
        positive_fraction: float = 0.25,
        make_head: Callable[[list[int], list[int], int], Module] = SSDHead,
        **options: Any,
    ) -> None:
        name = type(self).__name__
        if not 0 < positive_fraction <= 1:
            raise ValueError(f"{name}: positive_fraction must be above 0 and at most 1, got {positive_fraction}")
        if backbone == "vgg16" and pretrained_backbone and not options.keys() >= _CAFFE.keys():
            raise ValueError(
                f"{name}: give the image_mean and image_std that pretrained_backbone was trained with. They are "
                f"(0.485, 0.456, 0.406) and (0.229, 0.224, 0.225) for torchvision's VGG-16, and {_CAFFE['image_mean']} "
                "and (1 / 255,) * 3 for weights from Caffe"
            )
        defaults: dict[str, Any] = {
            "fixed_size": (300, 300), "size_divisible": 1, "score_thresh": 0.01, "nms_thresh": 0.45,
            "detections_per_img": 200, "topk_candidates": 400, **(_CAFFE if backbone == "vgg16" else {}),
        }  # fmt: skip
        super().__init__(num_classes, fg_iou_thresh=iou_thresh, bg_iou_thresh=iou_thresh, **defaults | options)
        self.matcher, self.neg_to_pos_ratio = ops.SSDMatcher(iou_thresh), (1 - positive_fraction) / positive_fraction
        self.selection.topk_per_class = True
        if backbone == "vgg16":
            self.backbone = _VGGFeatures(pretrained_backbone, extra_channels)
            if steps is None and tuple(self.fixed_size or ()) == (300, 300):
                steps = _SSD300_STEPS[: len(aspect_ratios)]
        else:
            self.backbone = _Features(dilated_backbone(backbone, pretrained_backbone, frozen_norm), extra_channels)
        widths = self.backbone.widths
        if len(widths) != len(aspect_ratios):
            raise ValueError(f"{name}: expected aspect_ratios for each of {len(widths)} maps, got {aspect_ratios}")
        self.anchor_generator = ops.DefaultBoxGenerator(aspect_ratios, scales=scales, steps=steps)
        self.head = make_head(widths, self.anchor_generator.num_anchors_per_location(), num_classes)

    def losses(self, batch: Batch) -> Losses:
        logits, codes, levels = self.predict(batch)
        anchors, objects = ad.cat(levels), batch.objects
        matches = self.matcher(objects.iou(anchors))
        wanted = self.coder.encode(objects.boxes_at(matches), anchors)
        return multibox_losses(logits, objects.labels_at(matches), codes, wanted, self.neg_to_pos_ratio)

    def detect(self, batch: Batch) -> Detections:
        logits, codes, levels = self.predict(batch)
        return self.selection(batch, self.coder.decode(codes, ad.cat(levels)), logits.softmax(2)[..., 1:])


class _Deconvolution(Module):
    """The product of a map and the enlarged one above it, each after some convolutions."""

    def __init__(self, in_channels: int, above_channels: int, channels: int) -> None:
        self.lateral = Sequential(Conv2dNormActivation(in_channels, channels), _linear(channels, channels))
        self.enlarge, self.smooth = ConvTranspose2d(above_channels, channels, 2, 2), _linear(channels, channels)

    def forward(self, x: Tensor, above: Tensor) -> Tensor:
        above = resized_to(self.enlarge(above), x.shape[2:])
        return (self.lateral(x) * self.smooth(above)).relu()


class _Prediction(Module):
    """A residual block of 1x1 convolutions."""

    def __init__(self, in_channels: int, channels: int) -> None:
        narrow = channels // 4
        self.branch = Sequential(_plain(in_channels, narrow, 1), _plain(narrow, narrow, 1), Conv2d(narrow, channels, 1))
        self.shortcut = Conv2d(in_channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


class DSSDHead(SSDHead):
    """First passes context down from the smallest map, in `channels`; then a residual block doubles each level's."""

    def __init__(self, widths: Sequence[int], anchors: Sequence[int], num_classes: int, channels: int = 512) -> None:
        decoded = [*[channels] * (len(widths) - 1), widths[-1]]
        pairs = zip(widths, decoded[1:], strict=False)
        self.deconvolutions = ModuleList(_Deconvolution(*pair, channels) for pair in pairs)
        self.predictions = ModuleList(_Prediction(width, 2 * channels) for width in decoded)
        super().__init__([2 * channels] * len(widths), anchors, num_classes)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        levels = list(maps)
        for i in reversed(range(len(levels) - 1)):
            levels[i] = self.deconvolutions[i](levels[i], levels[i + 1])
        return super().forward([block(x) for block, x in zip(self.predictions, levels, strict=True)])


class DSSD(SSD):
    """`SSD` with a decoder of transposed convolutions to `decoder_channels`, which gives context to the fine maps."""

    def __init__(
        self,
        backbone: BackboneLike = "resnet101",
        num_classes: int = 91,
        *,
        decoder_channels: int = 512,
        **options: Any,
    ) -> None:
        defaults: dict[str, Any] = {
            "fixed_size": (321, 321), "extra_channels": (1024,) * 4, "aspect_ratios": ((1.6, 2, 3),) * 6,
        }  # fmt: skip
        head = functools.partial(DSSDHead, channels=decoder_channels)
        super().__init__(backbone, num_classes, make_head=head, **defaults | options)


_MINI = SMALL | {
    "fixed_size": (64, 64), "extra_channels": (64,), "aspect_ratios": ((2,),) * 3, "scales": (0.28, 0.42, 0.6, 0.9),
    "size_divisible": 1, "topk_candidates": 50, "detections_per_img": 20,
}  # fmt: skip

register("detection", SSD, {"ssd300_vgg16": {}, "ssd_mini": _MINI})
register("detection", DSSD, {"dssd321_resnet101": {}, "dssd_mini": _MINI | {"decoder_channels": 32}})

"""PSPNet (Zhao et al., 2017)."""

from collections.abc import Sequence
from functools import partial

from ...blocks import PyramidPooling
from ...layers import Sequential
from ..pretrained import Pretrained
from ..registry import register
from .encoders import MINI_RESNET, BackboneChoice, DilatedResNet
from .fcn import HeadedSegmenter, fcn_head

__all__ = ["PSPNet"]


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


register("segmentation", PSPNet, {
    "pspnet_resnet50": {"backbone": partial(DilatedResNet, "resnet50", stem="deep")},
    "pspnet_resnet101": {"backbone": partial(DilatedResNet, "resnet101", stem="deep")},
    "pspnet_mini": {"backbone": MINI_RESNET, "width": 32, "aux_loss": True},
})  # fmt: skip

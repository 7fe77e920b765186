"""Inception v3 (Szegedy et al., 2015), Inception v4 and Inception-ResNet-v2 (2016), for images of 299 pixels."""

from autodiff import Tensor

from ... import functional as F
from ...blocks import BasicConv2d
from ...layers import Linear
from ...module import Module
from ..registry import register
from .inception_plans import InceptionNet, Step, average, conv, in_order, max_pool, mixed, residual

_ROW3, _COLUMN3, _ROW7, _COLUMN7 = (1, 3), (3, 1), (1, 7), (7, 1)


class _SideHead(Module):
    def __init__(self, in_channels: int, num_classes: int) -> None:
        self.conv0, self.conv1 = BasicConv2d(in_channels, 128, 1), BasicConv2d(128, 768, 5)
        self.fc = Linear(768, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.conv1(self.conv0(F.avg_pool2d(x, 5, 3))).mean((2, 3)))


def _fork(width: int) -> tuple[Step, Step]:
    return conv(width, _ROW3), conv(width, _COLUMN3)


def _fine(point: int, pooled: int, count_include_pad: bool = True) -> Step:
    return mixed(
        branch1x1=[conv(point)],
        branch5x5=[conv(48), conv(64, 5)],
        branch3x3dbl=[conv(64), conv(96, 3), conv(96, 3)],
        branch_pool=[average(count_include_pad), conv(pooled)],
    )


def _factored(width: int) -> Step:
    row, column = conv(width, _ROW7), conv(width, _COLUMN7)
    return mixed(
        branch1x1=[conv(192)],
        branch7x7=[conv(width), row, conv(192, _COLUMN7)],
        branch7x7dbl=[conv(width), column, row, column, conv(192, _ROW7)],
        branch_pool=[average(), conv(192)],
    )


_ENTRY = {"Conv2d_1a_3x3": conv(32, 3, 2), "Conv2d_2a_3x3": conv(32, 3, padded=False), "Conv2d_2b_3x3": conv(64, 3)}
_STEM = _ENTRY | {
    "maxpool1": max_pool(),
    "Conv2d_3b_1x1": conv(80),
    "Conv2d_4a_3x3": conv(192, 3, padded=False),
    "maxpool2": max_pool(),
}

_V3_COARSE = mixed(
    branch1x1=[conv(320)],
    branch3x3=[conv(384), _fork(384)],
    branch3x3dbl=[conv(448), conv(384, 3), _fork(384)],
    branch_pool=[average(), conv(192)],
)
_V3 = _STEM | {
    "Mixed_5b": _fine(64, 32),
    "Mixed_5c": _fine(64, 64),
    "Mixed_5d": _fine(64, 64),
    "Mixed_6a": mixed(
        branch3x3=[conv(384, 3, 2)], branch3x3dbl=[conv(64), conv(96, 3), conv(96, 3, 2)], branch_pool=[max_pool()]
    ),
    "Mixed_6b": _factored(128),
    "Mixed_6c": _factored(160),
    "Mixed_6d": _factored(160),
    "Mixed_6e": _factored(192),
    "Mixed_7a": mixed(
        branch3x3=[conv(192), conv(320, 3, 2)],
        branch7x7x3=[conv(192), conv(192, _ROW7), conv(192, _COLUMN7), conv(192, 3, 2)],
        branch_pool=[max_pool()],
    ),
    "Mixed_7b": _V3_COARSE,
    "Mixed_7c": _V3_COARSE,
}


def _first_reduction(narrow: int, middle: int, wide: int) -> Step:
    return mixed([conv(384, 3, 2)], [conv(narrow), conv(middle, 3), conv(wide, 3, 2)], [max_pool()])


_V4_FINE = mixed([conv(96)], [conv(64), conv(96, 3)], [conv(64), conv(96, 3), conv(96, 3)], [average(False), conv(96)])
_V4_MIDDLE = mixed(
    [conv(384)],
    [conv(192), conv(224, _ROW7), conv(256, _COLUMN7)],
    [conv(192), conv(192, _COLUMN7), conv(224, _ROW7), conv(224, _COLUMN7), conv(256, _ROW7)],
    [average(False), conv(128)],
)
_V4_COARSE = mixed(
    [conv(256)],
    [conv(384), _fork(256)],
    [conv(384), conv(448, _COLUMN3), conv(512, _ROW3), _fork(256)],
    [average(False), conv(256)],
)
_V4 = _ENTRY | in_order(
    mixed([max_pool()], [conv(96, 3, 2)]),
    mixed(
        [conv(64), conv(96, 3, padded=False)],
        [conv(64), conv(64, _ROW7), conv(64, _COLUMN7), conv(96, 3, padded=False)],
    ),
    mixed([conv(192, 3, 2)], [max_pool()]),
    *[_V4_FINE] * 4,
    _first_reduction(192, 224, 256),
    *[_V4_MIDDLE] * 7,
    mixed(
        [conv(192), conv(192, 3, 2)], [conv(256), conv(256, _ROW7), conv(320, _COLUMN7), conv(320, 3, 2)], [max_pool()]
    ),
    *[_V4_COARSE] * 3,
)

_RESIDUAL_FINE = residual([conv(32)], [conv(32), conv(32, 3)], [conv(32), conv(48, 3), conv(64, 3)], scale=0.17)
_RESIDUAL_MIDDLE = residual([conv(192)], [conv(128), conv(160, _ROW7), conv(192, _COLUMN7)], scale=0.1)
_COARSE_TOWERS = [conv(192)], [conv(192), conv(224, _ROW3), conv(256, _COLUMN3)]
_RESNET_V2 = _STEM | in_order(
    _fine(96, 64, count_include_pad=False),
    *[_RESIDUAL_FINE] * 10,
    _first_reduction(256, 256, 384),
    *[_RESIDUAL_MIDDLE] * 20,
    mixed(
        [conv(256), conv(384, 3, 2)],
        [conv(256), conv(288, 3, 2)],
        [conv(256), conv(288, 3), conv(320, 3, 2)],
        [max_pool()],
    ),
    *[residual(*_COARSE_TOWERS, scale=0.2)] * 9,
    residual(*_COARSE_TOWERS, scale=1.0, rectified=False),
    conv(1536),
)


def _mini(*modules: Step) -> dict:
    """Two strided convolutions, and then some of a full network's modules at an eighth of their width."""
    plan = in_order(conv(128, 3, 2, padded=True), conv(256, 3, 2, padded=True), *modules)
    return {"plan": plan, "width_mult": 0.125, "dropout": 0.0, "num_classes": 10}


register("classification", InceptionNet, {
    "inception_v3": {"plan": _V3, "auxiliary": {"Mixed_6e": ("AuxLogits", _SideHead)}, "dropout": 0.5, "init_std": 0.1},
    "inception_v3_mini": _mini(_V3["Mixed_6a"], _V3_COARSE),
    "inception_v4": {"plan": _V4},
    "inception_v4_mini": _mini(_first_reduction(128, 128, 128), _V4_COARSE),
    "inception_resnet_v2": {"plan": _RESNET_V2},
    "inception_resnet_mini": _mini(_first_reduction(128, 128, 128), residual(*_COARSE_TOWERS, scale=0.2), conv(1024)),
})  # fmt: skip

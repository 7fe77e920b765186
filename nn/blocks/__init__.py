"""The building blocks of well-known networks, with torchvision's names and keys where it has them."""

from .attending import SelectiveKernel, SqueezeExcitation
from .branches import BasicConv2d, DenseBlock, DenseLayer, Fire, Inception, Transition
from .context import ASPP, PyramidPooling
from .residual import (
    BasicBlock,
    Bottleneck,
    Highway,
    InvertedResidual,
    MBConv,
    PreActBasicBlock,
    PreActBottleneck,
    StochasticDepth,
)
from .stacks import MLP, Conv2dNormActivation, DepthwiseSeparableConv2d, Maker, MLPConv

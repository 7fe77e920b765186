"""The parts of detectors, under the names of `torchvision.ops` where it has them. It loads on first access."""

from ..blocks import MLP as MLP
from ..blocks import Conv2dNormActivation as Conv2dNormActivation
from ..blocks import Conv3dNormActivation as Conv3dNormActivation
from ..blocks import Permute as Permute
from ..blocks import SqueezeExcitation as SqueezeExcitation
from ..blocks import StochasticDepth as StochasticDepth
from ..blocks.residual import stochastic_depth as stochastic_depth
from ..functional.classification import sigmoid_focal_loss as sigmoid_focal_loss
from ..functional.warping import deform_conv2d as deform_conv2d
from ..layers import DeformConv2d as DeformConv2d
from .anchors import *
from .boxes import *
from .crf import *
from .drop_blocks import *
from .frozen import *
from .multibox import *
from .overlaps import *
from .panoptic import *
from .poolers import *
from .pyramids import *
from .regions import *
from .suppression import *

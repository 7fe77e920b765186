"""Image transforms, under torchvision's names.

Each takes a picture (a PIL image, or an array (H, W) or (H, W, C)) or a tensor (..., C, H, W), and gives the same kind.
"""

from nn.data.transforms import functional
from nn.data.transforms.base import *
from nn.data.transforms.colour import *
from nn.data.transforms.cropping import *
from nn.data.transforms.resampling import *

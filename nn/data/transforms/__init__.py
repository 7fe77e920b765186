"""Image transforms, under torchvision's names.

Each takes a picture (a PIL image, or an array (H, W) or (H, W, C)) or a tensor (..., C, H, W), and gives the same kind.
"""

from . import functional
from .base import *
from .colour import *
from .cropping import *
from .policies import *
from .tones import *
from .warping import *

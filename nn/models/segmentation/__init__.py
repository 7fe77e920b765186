"""Models that give each pixel a class."""

from .base import *
from .deeplab import *
from .encoders import *
from .fcn import *
from .unet import *
from .vnet import *

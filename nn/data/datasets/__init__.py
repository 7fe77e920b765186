"""Image data sets, under torchvision's names. An item is (picture, label), each after its transform."""

from .base import *
from .cifar import *
from .coco import *
from .fake import *
from .folders import *
from .image_files import *
from .mask_folder import *
from .mnist import *

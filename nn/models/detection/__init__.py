"""Models that find a box for each object."""

from .backbones import *
from .base import *
from .efficientdet import *
from .faster_rcnn import *
from .proposals import *
from .rcnn import *
from .retinanet import *
from .roi_heads import *
from .rpn import *
from .ssd import *
from .yolo import *
from .yolo_base import *

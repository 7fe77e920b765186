"""Models that find a mask for each object."""

from .deepmask import *
from .efficientps import *
from .fcis import *
from .mask_rcnn import *
from .panoptic_fpn import *
from .sds import *
from .solo import *
from .yolact import *

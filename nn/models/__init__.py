"""Well-known architectures by name: `create("resnet18")`. `names()` lists them."""

from .backbone import Backbone, Classifier
from .classification import *
from .detection import *
from .generative import *
from .instances import *
from .pretrained import class_names, preprocessing
from .registry import create, names, register
from .segmentation import *

"""Image data sets, under torchvision's names. An item is (picture, label), each after its transform."""

from nn.data.datasets.base import *
from nn.data.datasets.cifar import *
from nn.data.datasets.coco import *
from nn.data.datasets.fake import *
from nn.data.datasets.folders import *
from nn.data.datasets.masks import *
from nn.data.datasets.mnist import *
from nn.data.datasets.pictures import *

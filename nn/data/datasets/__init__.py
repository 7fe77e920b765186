"""Image data sets, under torchvision's names. An item is (picture, label); a picture is uint8 (H, W) or (H, W, C)."""

from nn.data.datasets.mnist import *

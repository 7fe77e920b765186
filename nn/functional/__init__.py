"""The layers as functions of their inputs and weights."""

from autodiff.ops.padding import pad
from nn.functional.convolution import *
from nn.functional.linear import *
from nn.functional.pooling import *

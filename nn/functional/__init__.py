"""The layers as functions of their inputs and weights."""

from nn.functional.linear import *

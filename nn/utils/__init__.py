"""Tools around models: sequences, constraints on weights and the like."""

from . import parametrizations, parametrize, rnn
from .parameter_tools import *
from .weight_scaling import *

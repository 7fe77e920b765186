"""Tools around models: sequences, constraints on weights and the like."""

from . import fusion, parametrizations, parametrize, prune, rnn
from .building import *
from .fusion import *
from .parameter_tools import *
from .weight_scaling import *

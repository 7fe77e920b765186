"""Tools around models: sequences, constraints on weights and the like."""

from nn.utils import parametrizations, parametrize, rnn
from nn.utils.gradients import *
from nn.utils.weight_scaling import *

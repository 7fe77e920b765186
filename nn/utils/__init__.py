"""Tools around models: sequences, constraints on weights and the like."""

from nn.utils import rnn

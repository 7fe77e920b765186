"""Generative and sequence models."""

from .autoregressive import *
from .binary import *
from .cnn_rnn import *
from .gan import *
from .pixelcnn import *
from .sequences import *
from .temporal import *

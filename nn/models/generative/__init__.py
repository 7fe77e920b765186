"""Generative and sequence models."""

from .autoregressive import *
from .binary import *
from .cnn_rnn import *
from .gan import *
from .language import *
from .pixelcnn import *
from .temporal import *

"""The layers, a family to a file. `nn` exports them all; these are the ones that its own models are built from."""

from .activation import GELU, Hardsigmoid, Hardswish, LeakyReLU, Mish, PReLU, ReLU, ReLU6, RReLU, SiLU, Tanh
from .attention import MultiheadAttention
from .containers import ModuleDict, ModuleList, Sequential
from .convolution import (
    CausalConv1d,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    DeformConv2d,
)
from .dropouts import Dropout, Dropout1d
from .embeddings import Embedding
from .linear import Bilinear, Flatten, Identity, Linear, Unflatten
from .normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, LayerNorm, LocalResponseNorm
from .pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from .recurrent import GRU, LSTM, RNN, LSTMCell
from .resizing import ChannelShuffle, PixelUnshuffle, Upsample
from .structured_filters import GaborConv2d, LearnedGroupConv2d

"""The layers, a family to a file. `nn` exports them all; its own models are built from these families."""

from .activation import *
from .attention import *
from .containers import *
from .convolution import *
from .dropouts import *
from .embeddings import *
from .linear import *
from .normalization import *
from .pooling import *
from .recurrent import *
from .resizing import *
from .structured_filters import *

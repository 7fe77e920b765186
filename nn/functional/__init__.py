"""The layers as functions of their inputs and weights."""

from autodiff import marks
from autodiff.ops.shape.padding import pad

from .activation import *
from .attention import *
from .classification import *
from .convolution import *
from .dropouts import *
from .linear import *
from .margins import *
from .normalization import *
from .pooling import *
from .pooling_variants import *
from .probabilities import *
from .rearranging import *
from .regression import *
from .resizing import *
from .sampling import *
from .sequences import *

marks.library(__file__, trusted=True)

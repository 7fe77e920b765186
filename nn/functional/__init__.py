"""The layers as functions of their inputs and weights."""

from autodiff import marks
from autodiff.ops import overriding as _overriding
from autodiff.ops.product.distances import pdist
from autodiff.ops.product.grouped import grouped_mm
from autodiff.ops.shape.padding import pad
from autodiff.overrides import (
    handle_torch_function,
    has_torch_function,
    has_torch_function_unary,
    has_torch_function_variadic,
)

from .activation import *
from .attention import *
from .classification import *
from .convolution import *
from .ctc import *
from .dropouts import *
from .embeddings import *
from .linear import *
from .margins import *
from .multi_head import *
from .normalization import *
from .pooling import *
from .regression import *
from .resizing import *
from .unfolding import *
from .unpooling import *
from .warping import *

marks.library(__file__, trusted=True)

_overriding.overridable(globals())

"""The layers as functions of their inputs and weights."""

from autodiff import marks
from autodiff.ops.padding import pad
from nn.functional.activation import *
from nn.functional.attention import *
from nn.functional.classification import *
from nn.functional.convolution import *
from nn.functional.dropouts import *
from nn.functional.linear import *
from nn.functional.margins import *
from nn.functional.normalization import *
from nn.functional.pooling import *
from nn.functional.pooling_variants import *
from nn.functional.probabilities import *
from nn.functional.rearranging import *
from nn.functional.regression import *
from nn.functional.resizing import *
from nn.functional.sampling import *
from nn.functional.sequences import *

marks.library(__file__, trusted=True)

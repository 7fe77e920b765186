"""Work on arrays. Nothing here knows of tensors or the tape.

`kernels.conv(x, ...)` and its kin go through the registry, which loads a back end on first use, so importing the
library imports neither Numba nor CuPy. Kernels trust their arguments: the op that calls one has checked shapes, dtypes
and indices. They take arrays of any strides and return fresh ones, in whichever physical order suits them.
"""

from autodiff.kernels.arrays import as_array, is_on_gpu, to_host
from autodiff.kernels.planned import in_python
from autodiff.kernels.portable.copies import contiguous, copy, copy_into, empty, join, on_device_of, zeros
from autodiff.kernels.portable.elementwise import add_into, assemble_into, evaluate, update
from autodiff.kernels.portable.lookups import add_at, added_at, locate, take, written_at
from autodiff.kernels.portable.matmul import matmul
from autodiff.kernels.portable.reductions import position_of_extreme
from autodiff.kernels.registry import REGISTRY
from autodiff.kernels.table import *

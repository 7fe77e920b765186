"""Work on arrays. Nothing here knows of tensors or the tape.

`kernels.conv(x, ...)` and its kin go through the registry, which loads a back end on first use, so importing the
library imports neither Numba nor CuPy. Kernels trust their arguments: the op that calls one has checked shapes, dtypes
and indices. They take arrays of any strides and return fresh ones, in whichever physical order suits them.
"""

from autodiff.kernels.arrays import DeviceArray, as_array, is_on_gpu, no_gpu_form, to_host
from autodiff.kernels.buffers import owner, physical_order, repeated_zero
from autodiff.kernels.cores import fork_safe_lock, get_num_threads
from autodiff.kernels.draft import Call, Draft, Loop, Step, moved
from autodiff.kernels.formula import COPY, MULTIPLY, Formula, Symbol
from autodiff.kernels.lookups import Lookup, check_indices
from autodiff.kernels.planned import Planned, in_python
from autodiff.kernels.portable.copies import contiguous, copy, copy_into, empty, full, join, on_device_of, stack, zeros
from autodiff.kernels.portable.elementwise import (
    add_into,
    assemble_into,
    broadcast_size,
    evaluate,
    evaluate_as,
    evaluator,
    update,
)
from autodiff.kernels.portable.lookups import (
    add_at,
    added_at,
    extreme_at,
    locate,
    take,
    written_at,
    written_at_backward,
)
from autodiff.kernels.portable.matmul import matmul
from autodiff.kernels.portable.reductions import sum_of
from autodiff.kernels.portable.widening import rounded, run_widened, widened
from autodiff.kernels.quiet import quietly
from autodiff.kernels.registry import REGISTRY, load
from autodiff.kernels.stencils import Shuffle
from autodiff.kernels.strided import Buffer, array_at
from autodiff.kernels.table import *
from autodiff.kernels.windows import Convolution, Windows

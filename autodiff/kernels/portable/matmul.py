"""Matrix products."""

import numpy as np

from autodiff.dtypes import LAYER_FLOATS, NARROW_FLOATS
from autodiff.kernels import tuning
from autodiff.kernels.arrays import ON_HOST, Array
from autodiff.kernels.portable import lookahead
from autodiff.kernels.registry import Entry, Kernel

_MATMUL = Kernel("matmul", "reference.matmul", Entry("cpu.gemm.matmul", LAYER_FLOATS), Entry("cuda.matmul"))


def matmul(a: Array, b: Array) -> Array:
    """(..., m, k) @ (..., k, n), of one dtype; but on the CPU, a 16-bit a may meet a float32 b."""
    least = 0 if a.dtype in NARROW_FLOATS else tuning.NATIVE_PRODUCTS
    if a.ndim == 2 == b.ndim and type(a) is np.ndarray is type(b) and 0 < a.size * b.shape[1] < least:
        return a.dot(b) if a.shape[1] > 1 else np.matmul(a, b)  # `dot` is faster, but there it takes 0 * NaN for 0
    if b.ndim == 2 < a.ndim and a.size and a.flags.c_contiguous:  # as under vmap: one tall product
        return matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    if type(b) is np.ndarray and a.ndim == 2 == b.ndim and len(a) <= tuning.DOT_ROWS:
        lookahead.note(b)
    small = max(a.size * b.shape[-1], b.size * a.shape[-2]) < least and type(a) in ON_HOST
    return np.matmul(a, b) if small else _MATMUL.call(a, b)

"""Finding where the extremes lie."""

import numpy as np

from autodiff.dtypes import NUMERIC
from autodiff.kernels import tuning
from autodiff.kernels.arrays import Array, is_on_gpu
from autodiff.kernels.formula import PLACE_IF_EXTREME
from autodiff.kernels.portable.elementwise import evaluate
from autodiff.kernels.registry import REGISTRY, Entry, Kernel
from autodiff.kernels.table import reduce_max, reduce_min

_POSITION = Kernel("position_of_extreme", None, Entry("cuda.reductions", NUMERIC))


def position_of_extreme(x: Array, axis: int, largest: bool) -> Array:
    """Where the first largest or smallest value, or the first NaN, lies along a negative `axis`, which stays."""
    if type(x) is not np.ndarray and is_on_gpu(x):
        return _POSITION.call(x, axis=axis, largest=largest)
    length = x.shape[axis]
    large = x.size >= tuning.NATIVE_ELEMENTS and x.dtype in REGISTRY["reduce_max"].dtypes
    # NumPy is quick along long runs of adjacent values. Places are counted in floats, which must hold them exactly.
    suits_numpy = (x.strides[axis] == x.itemsize and length >= tuning.SEARCHED_RUN) or length > 2**24
    if suits_numpy or type(x) is not np.ndarray or not large:
        return (x.argmax if largest else x.argmin)(axis, keepdims=True)
    axes, places = (x.ndim + axis,), np.arange(length, dtype=x.dtype).reshape(-1, *(1,) * (-1 - axis))
    extreme = (reduce_max if largest else reduce_min)(x, axes=axes)
    return reduce_min(evaluate(PLACE_IF_EXTREME, x, extreme, places), axes=axes).astype(np.int64)

"""Making meta arrays, and the shapes that kernels give."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from autodiff.dtypes import ACCUMULATOR, INEXACT
from autodiff.kernels.meta.array import MetaArray, broadcast, check_one_device, on_zeros
from autodiff.kernels.portable.elementwise import evaluate, evaluate_as
from autodiff.kernels.registry import Kernel


def empty(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None = None) -> MetaArray:
    """A new array, in C order whatever is asked."""
    return MetaArray(shape, dtype)


def constant(values: Any) -> MetaArray:
    """An array in the shape and dtype of another."""
    return MetaArray(values.shape, values.dtype)


def _evaluate(*values: Any, formula: Any, dtype: np.dtype | None = None) -> MetaArray:
    function = partial(evaluate, formula) if dtype is None else partial(evaluate_as, dtype, formula)
    return broadcast("an elementwise op", function, values)


def _reduce(x: Any, axes: tuple[int, ...], dtype: np.dtype) -> MetaArray:
    return MetaArray([1 if axis in axes or axis - x.ndim in axes else n for axis, n in enumerate(x.shape)], dtype)


def _product(a: Any, b: Any) -> MetaArray:
    return MetaArray((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)


def _linear_backward(g: Any, x: Any, weight: Any, needs: tuple) -> tuple:
    gradients = constant(x), constant(weight), MetaArray(weight.shape[:1], weight.dtype)
    return tuple(gradient if need else None for gradient, need in zip(gradients, needs, strict=True))


# The kernels that would need the memory of a weight, or the time of a product, to run on zeros.
_RULES: dict[str, Callable] = {
    "copy": lambda x, dtype=None, order=None: x.astype(dtype or x.dtype),
    "evaluate": _evaluate,
    "update": lambda *arrays, formula: [],
    "reduce_sum": lambda x, axes: _reduce(x, axes, x.dtype if x.dtype in INEXACT else ACCUMULATOR[x.dtype]),
    "matmul": _product,
    "linear": lambda x, weight, bias: MetaArray((*x.shape[:-1], len(weight)), x.dtype),
    "linear_backward": _linear_backward,
    "conv": lambda x, weight, bias, geometry: MetaArray((len(x), len(weight), *geometry.output_size), x.dtype),
    "attention": lambda q, k, v, mask, **options: _product(_product(q, k.mT), v),
    "softmax": lambda x, **options: constant(x),
}


def call(kernel: Kernel, arrays: tuple, options: dict) -> Any:
    """What a kernel gives, for arrays of which some are meta arrays."""
    if kernel.name == "copy_into":
        return arrays[0] if type(arrays[0]) is MetaArray else arrays[1].to_host()
    if kernel.name == "take":  # as on the GPU, the index may be in main memory
        x, index = arrays
        if type(x) is not MetaArray:
            index.to_host()
        return MetaArray(options["how"].picked_shape(x.shape, index.shape), x.dtype), None
    if kernel.name in _RULES:
        check_one_device(kernel.name, arrays[kernel.name == "update" :])
        return _RULES[kernel.name](*arrays, **options)
    result = on_zeros(kernel.name, kernel.call, *arrays, **options)
    # Lookups also tell which of their indices were out of range.
    return (result[0], None) if kernel.name in ("added_at", "written_at", "extreme_at") else result

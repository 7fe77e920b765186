"""The two steps of clipping gradients by their norm, each as one op on all of them."""

import numpy as np

from autodiff import kernels
from autodiff.core.op import primitive
from autodiff.ops.shape.joining import stack


# A model has many small gradients, for which an op each would cost more than the arithmetic does.
@primitive(composite=lambda *xs: stack([x.double().square().sum() for x in xs]).sum())
def sum_of_squares(*xs: np.ndarray) -> np.ndarray:
    return kernels.sum_of_squares(*xs)


@primitive(composite=lambda factor, *xs: tuple(x * factor for x in xs))
def scale_each(factor: np.ndarray, *xs: np.ndarray) -> tuple:
    return kernels.scale_each(factor, *xs)

"""The two steps of clipping gradients by their norm, each as one op on all of them."""

from autodiff import kernels
from autodiff.core import Array, primitive
from autodiff.ops.shape.joining import stack


# A model has many small gradients, for which an op each would cost more than the arithmetic does.
@primitive(composite=lambda *xs: stack([x.double().square().sum() for x in xs]).sum())
def sum_of_squares(*xs: Array) -> Array:
    return kernels.sum_of_squares(*xs)


@primitive(composite=lambda factor, *xs: tuple(x * factor for x in xs))
def scale_each(factor: Array, *xs: Array) -> tuple:
    return kernels.scale_each(factor, *xs)

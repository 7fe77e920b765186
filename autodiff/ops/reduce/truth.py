"""Whether a test holds for any element, for all, or for how many."""

import numpy as np

from autodiff.core.op import primitive
from autodiff.core.tensor import Operand, Tensor, as_operand
from autodiff.ops.declare import Dims, op
from autodiff.ops.pointwise.logic import isclose, truth
from autodiff.ops.reduce.reductions import from_end, sum

__all__ = ["all", "allclose", "any", "count_nonzero", "equal"]


@primitive(batching="expand")
def _any_or_all(x: np.ndarray, *, dims: tuple[int, ...], keepdim: bool, every: bool) -> np.ndarray:
    return (np.all if every else np.any)(x, dims, keepdims=keepdim)


@op
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether any element over `dim` (default: all axes) is nonzero."""
    return _any_or_all(input, dims=from_end(dim, input, "any"), keepdim=keepdim, every=False)


@op
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element over `dim` (default: all axes) is nonzero."""
    return _any_or_all(input, dims=from_end(dim, input, "all"), keepdim=keepdim, every=True)


@op
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements over `dim` (default: all axes) are nonzero."""
    return sum(truth(input), dim)


@op
def allclose(input: Tensor, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(all(isclose(input, other, rtol, atol, equal_nan)))


@op
def equal(input: Tensor, other: Operand) -> bool:
    """Whether the two have the same shape and elements."""
    other = as_operand(other)
    return input.shape == other.shape and bool(all(input == other))

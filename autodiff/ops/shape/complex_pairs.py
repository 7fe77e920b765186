"""Complex numbers as pairs of real ones along a last axis. The results are read-only copies."""

from autodiff import dtypes
from autodiff.core.tensor import Tensor
from autodiff.ops.declare import function
from autodiff.ops.pointwise.complex_numbers import check_complex, complex, imag, read_only, real
from autodiff.ops.shape.joining import stack

__all__ = ["view_as_complex", "view_as_real"]


@function
def view_as_real(input: Tensor) -> Tensor:
    """Complex (...) as real (..., 2): real parts, then imaginary ones."""
    check_complex(input, "view_as_real")
    return read_only(stack([real(input), imag(input)], -1))


@function
def view_as_complex(input: Tensor) -> Tensor:
    """Real (..., 2) as complex (...)."""
    if input.shape[-1:] != (2,) or input.dtype not in dtypes.FLOATING:
        raise ValueError(f"view_as_complex: expected floats of shape (..., 2), got {input.dtype} of {input.shape}")
    return read_only(complex(input[..., 0], input[..., 1]))

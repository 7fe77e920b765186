"""Between complex tensors and real ones. Parts are read-only copies; write through `z.real = ...` or `z.imag = ...`."""

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, primitive, storage_of
from autodiff.errors import DtypeError
from autodiff.ops.declare import attribute, function, op
from autodiff.ops.elementwise import check_broadcast, promoted
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.transcendental import atan2, cos, sin


@primitive(z=lambda g: g * -1j, structure="linear", batching="broadcast")
def _imag(z: np.ndarray) -> np.ndarray:
    return z.imag.copy()


@primitive(re=lambda g: g, im=lambda g: -_imag(g), structure="linear", batching="broadcast")
def _complex(re: np.ndarray, im: np.ndarray) -> np.ndarray:
    # Not re + 1j * im, which turns an infinite imaginary part into a real NaN.
    shape, dtype = check_broadcast("complex", re.shape, im.shape), np.promote_types(re.dtype, np.complex64)
    z = kernels.empty(shape, dtype, like=im if kernels.is_on_gpu(im) else re)
    z.real[...], z.imag[...] = re, im
    return z


_PAIR_OF = {dtypes.float32: dtypes.complex64, dtypes.float64: dtypes.complex128}
_PART_OF = {whole: part for part, whole in _PAIR_OF.items()}


@primitive(
    z=lambda g, conjugate: from_pairs(g, conjugate=not conjugate),
    structure="linear",
    batching="broadcast",
    on_arrays=True,
)
def as_pairs(z: np.ndarray, *, conjugate: bool) -> np.ndarray:
    """Complex (...), or its conjugate, as real (..., 2)."""
    if kernels.is_on_gpu(z):
        return kernels.join(z.real[..., None], (-z.imag if conjugate else z.imag)[..., None], dim=-1)
    copy = kernels.empty(z.shape, z.dtype)
    if conjugate:
        np.conjugate(z, out=copy)
    else:
        copy[...] = z
    return copy[..., None].view(_PART_OF[z.dtype])


@primitive(
    x=lambda g, conjugate: as_pairs(g, conjugate=not conjugate),
    structure="linear",
    batching="broadcast",
    on_arrays=True,
)
def from_pairs(x: np.ndarray, *, conjugate: bool) -> np.ndarray:
    """Real (..., 2) as complex (...), or as its conjugate."""
    if kernels.is_on_gpu(x):
        return _complex.forward(x[..., 0], -x[..., 1] if conjugate else x[..., 1])
    z = kernels.copy(x, order=range(x.ndim)).view(_PAIR_OF[x.dtype])[..., 0]
    return np.conjugate(z, out=z) if conjugate else z


def read_only(copy: Tensor) -> Tensor:
    """Where PyTorch gives a view, a write to the copy would be lost without a word."""
    if copy._trace is None:
        storage_of(copy)
        copy._array.flags.writeable = False
    return copy


def check_complex(z: Tensor, name: str) -> None:
    """Raise unless z is complex."""
    if z.dtype not in dtypes.COMPLEX:
        raise DtypeError(f"{name}: expected a complex tensor, got {z.dtype}")


@function
def real(input: Tensor) -> Tensor:
    """The real part of each element; a real tensor itself."""
    return read_only(input.to(np.finfo(input.dtype).dtype)) if input.dtype in dtypes.COMPLEX else input


@function
def imag(input: Tensor) -> Tensor:
    """The imaginary part of each element of a complex tensor."""
    check_complex(input, "imag")
    return read_only(_imag(input))


def _set_real(z: Tensor, value: Operand) -> None:
    z.copy_(complex(value, imag(z)) if z.dtype in dtypes.COMPLEX else value)


def _set_imag(z: Tensor, value: Operand) -> None:
    check_complex(z, "imag")
    z.copy_(complex(real(z), value))


attribute(real, _set_real)
attribute(imag, _set_imag)


@function
def complex(real: Operand, imag: Operand) -> Tensor:
    """real + i · imag, broadcast."""
    real, imag = promoted([real, imag], to_float=True)
    if real.dtype not in dtypes.KERNEL_FLOATS:
        raise DtypeError(f"complex: the parts must be float32 or float64, not {real.dtype}")
    return _complex(real, imag)


@function
def polar(abs: Operand, angle: Operand) -> Tensor:
    """The complex numbers of magnitude `abs` at `angle` radians, broadcast."""
    return complex(abs * cos(angle), abs * sin(angle))


@op
def angle(input: Tensor) -> Tensor:
    """The phase of each element in radians: 0 or π for real ones."""
    if input.dtype in dtypes.COMPLEX:
        return atan2(imag(input), real(input))
    return where(input == 0, 0, atan2(0, input))


@op
def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself: `conj` computes its result at once."""
    return input


@op
def is_conj(input: Tensor) -> bool:
    """False: `conj` computes its result at once."""
    return False

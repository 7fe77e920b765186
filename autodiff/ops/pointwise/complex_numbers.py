"""Between complex tensors and real ones. Parts are read-only copies; write through `z.real = ...` or `z.imag = ...`."""

from collections.abc import Callable

import numpy as np

from autodiff import dtypes, kernels
from autodiff.conventions import pytorch
from autodiff.core import Operand, Tensor, mode, primitive, refresh, storage_of
from autodiff.errors import DtypeError
from autodiff.ops.declare import attribute, function, op
from autodiff.ops.effects import recorder
from autodiff.ops.elementwise import check_broadcast, promoted
from autodiff.ops.memory import put_in_order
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
_PART_OF = {whole: part for part, whole in _PAIR_OF.items()} | {np.dtype(np.clongdouble): np.dtype(np.longdouble)}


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


@primitive(z=lambda g: from_pairs(g, conjugate=True), structure="linear", batching="broadcast", view=True)
def pairs_view(z: np.ndarray) -> np.ndarray:
    """`as_pairs` on the same memory."""
    return z[..., None].view(_PART_OF[z.dtype]) if type(z) is np.ndarray else as_pairs.forward(z, conjugate=False)


@primitive(x=lambda g: as_pairs(g, conjugate=True), structure="linear", batching="broadcast", view=True)
def complex_view(x: np.ndarray) -> np.ndarray:
    """`from_pairs`, on the same memory if each pair lies as one complex number does."""
    size = 2 * x.dtype.itemsize
    if type(x) is np.ndarray and 2 * x.strides[-1] == size and not any(step % size for step in x.strides[:-1]):
        return x.view(_PAIR_OF[x.dtype])[..., 0]
    return from_pairs.forward(x, conjugate=False)


INVERSE_VIEWS = {pairs_view: complex_view, complex_view: pairs_view}


def viewed_through(view: Callable, x: Tensor) -> Tensor | None:
    """One of those two views of x, where PyTorch's meaning holds and no transform or recording needs a copy."""
    if not pytorch.complex_views or not x.is_cpu or mode.differentiating or recorder():
        return None
    refresh(x)
    if x._trace is not None:
        return None
    put_in_order(x)
    storage = storage_of(x)
    storage.has_twin = True  # a transform could not follow it
    return y if (y := view(x))._storage is storage else read_only(y)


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
    if input.dtype not in dtypes.COMPLEX:
        return input
    pairs = viewed_through(pairs_view, input)
    return read_only(input.to(_PART_OF[input._array.dtype])) if pairs is None else pairs[..., 0]


@function
def imag(input: Tensor) -> Tensor:
    """The imaginary part of each element of a complex tensor."""
    check_complex(input, "imag")
    pairs = viewed_through(pairs_view, input)
    return read_only(_imag(input)) if pairs is None else pairs[..., 1]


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

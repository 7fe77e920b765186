"""The transforms, made of three primitives: the complex one, the real one and its inverse."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor, primitive
from autodiff.dtypes import DType
from autodiff.errors import DtypeError, InputError
from autodiff.kernels import DeviceArray, get_num_threads, tuning
from autodiff.ops.declare import Dims, axes, axis, export, function
from autodiff.ops.shape.joining import cat
from autodiff.ops.tensors.conversion import constant_on_device_of
from autodiff.ops.tensors.creation import Options, created, takes_out

Lengths = Sequence[int] | None
# The norm that gives the inverse transform the scale of the forward one.
_OPPOSITE = {"backward": "forward", "forward": "backward", "ortho": "ortho"}

# The primitives count `dims` from the end, so that a batch axis in front changes nothing.


def _run(name: str, x: np.ndarray, dims: tuple[int, ...], norm: str, lengths: Lengths = None) -> np.ndarray:
    if isinstance(x, DeviceArray):
        return x.call_scipy("fft", name, x, lengths, dims, norm)
    import scipy.fft

    workers = get_num_threads() if x.size >= tuning.THREADED_FFT_ELEMENTS else 1
    return getattr(scipy.fft, name)(x, lengths, dims, norm, workers=workers)


# The matrix of the transform is symmetric, so it is its own rule.
@primitive(
    x=lambda g, dims, norm, inverse: _complex_fft(g, dims=dims, norm=norm, inverse=inverse),
    structure="linear",
    batching="expand",
)
def _complex_fft(x: np.ndarray, *, dims: tuple[int, ...], norm: str, inverse: bool) -> np.ndarray:
    return _run("ifftn" if inverse else "fftn", x, dims, norm)


def _multiplicity(signal: Tensor, length: int, dim: int) -> Tensor:
    """How often each term of a half spectrum occurs in the whole one, laid along `dim`."""
    counts = np.where(2 * np.arange(length // 2 + 1) % length, 2, 1).astype(np.finfo(signal.dtype).dtype)
    return constant_on_device_of(counts.reshape(-1, *(1,) * (-dim - 1)), signal)


def _pull_real_fft(g: Tensor, x_shape: tuple[int, ...], dims: tuple[int, ...], norm: str) -> Tensor:
    length = x_shape[dims[-1]]
    halves = g.conj() * (1 / _multiplicity(g, length, dims[-1]))
    return _inverse_real_fft(halves, dims=dims, norm=_OPPOSITE[norm], length=length)


@primitive(x=_pull_real_fft, structure="linear", batching="expand")
def _real_fft(x: np.ndarray, *, dims: tuple[int, ...], norm: str) -> np.ndarray:
    return _run("rfftn", x, dims, norm)


def _pull_inverse_real_fft(g: Tensor, dims: tuple[int, ...], norm: str, length: int) -> Tensor:
    return _real_fft(g, dims=dims, norm=_OPPOSITE[norm]).conj() * _multiplicity(g, length, dims[-1])


@primitive(x=_pull_inverse_real_fft, structure="linear", batching="expand")
def _inverse_real_fft(x: np.ndarray, *, dims: tuple[int, ...], norm: str, length: int) -> np.ndarray:
    return _run("irfftn", x, dims, norm, [*(x.shape[dim] for dim in dims[:-1]), length])


def _resized(x: Tensor, dim: int, length: int) -> Tensor:
    if length <= x.shape[dim]:
        return x if length == x.shape[dim] else x.narrow(dim, 0, length)
    padding = list(x.shape)
    padding[dim] = length - x.shape[dim]
    return cat([x, x.new_zeros(padding)], dim)


def _signal(x: Tensor, s: Lengths, dim: Dims, halved: bool, name: str) -> dict[int, int]:
    """The signal's length along each negative axis to transform. If `halved`, x holds half of the last one."""
    if dim is None:
        dim = range(-(x.ndim if s is None else len(s)), 0)
    dims = [axis(each, x.ndim, name) - x.ndim for each in (dim if isinstance(dim, Sequence) else [dim])]
    if not x.ndim or not dims or len(set(dims)) < len(dims) or (s is not None and len(s) != len(dims)):
        raise InputError(f"{name}: expected distinct axes of shape {x.shape}, with one length each; got {dim} and {s}")
    lengths = {each: x.shape[each] for each in dims}
    if halved:
        lengths[dims[-1]] = 2 * (lengths[dims[-1]] - 1)
    if s is not None:
        lengths |= {each: length for each, length in zip(dims, s, strict=True) if length != -1}
    if min(lengths.values()) < 1:
        raise InputError(f"{name}: a signal needs at least one point, got lengths {list(lengths.values())}")
    return lengths


def _transform(kind: str, x: Tensor, s: Lengths, dim: Dims, norm: str | None, name: str) -> Tensor:
    norm = "backward" if norm is None else norm
    if norm not in _OPPOSITE:
        raise InputError(f"{name}: norm must be 'backward', 'forward' or 'ortho', got {norm!r}")
    from_real, to_real = kind in ("rfft", "ihfft"), kind in ("irfft", "hfft")
    if from_real and x.is_complex():
        raise DtypeError(f"{name}: expected a real tensor, got {x.dtype}")
    lengths = _signal(x, s, dim, to_real, name)
    dims = tuple(lengths)
    dtype = x.dtype if x.dtype in dtypes.INEXACT else dtypes.get_default_dtype()
    x = x.to(dtypes.FALLBACK[dtype] if from_real else dtypes.promote_types(dtype, dtypes.complex64))
    for each, length in lengths.items():
        x = _resized(x, each, length // 2 + 1 if to_real and each == dims[-1] else length)
    match kind:
        case "rfft":
            return _real_fft(x, dims=dims, norm=norm)
        case "ihfft":
            return _real_fft(x, dims=dims, norm=_OPPOSITE[norm]).conj()
        case "irfft":
            return _inverse_real_fft(x, dims=dims, norm=norm, length=lengths[dims[-1]])
        case "hfft":
            return _inverse_real_fft(x.conj(), dims=dims, norm=_OPPOSITE[norm], length=lengths[dims[-1]])
    return _complex_fft(x, dims=dims, norm=norm, inverse=kind == "ifft")


def _family(kind: str, summary: str) -> list[Callable[..., Any]]:
    """A transform's three public forms: over one axis, two, and any number."""

    def one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        if n is not None and n < 1:
            raise InputError(f"{kind}: a signal needs at least one point, got n={n}")
        return _transform(kind, input, None if n is None else [n], [dim], norm, kind)

    def two(input: Tensor, s: Lengths = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
        return _transform(kind, input, s, dim, norm, f"{kind}2")

    def many(input: Tensor, s: Lengths = None, dim: Dims = None, norm: str | None = None) -> Tensor:
        return _transform(kind, input, s, dim, norm, f"{kind}n")

    for form, suffix, scope in ((one, "", "one axis"), (two, "2", "two axes"), (many, "n", "all or several axes")):
        form.__name__ = form.__qualname__ = kind + suffix
        form.__doc__ = f"Over {scope}: {summary}"
    return [function(one), function(two), function(many)]


fft, fft2, fftn = _family("fft", "the complex spectrum of a signal, in the same shape.")
ifft, ifft2, ifftn = _family("ifft", "the complex signal that has a given spectrum, in the same shape.")
rfft, rfft2, rfftn = _family("rfft", "the spectrum of a real signal; the last axis keeps its first n // 2 + 1 terms.")
irfft, irfft2, irfftn = _family("irfft", "the real signal for m terms of `rfft`; by default n is 2 (m - 1).")
hfft, hfft2, hfftn = _family("hfft", "the real spectrum for m terms of a Hermitian signal; by default n is 2 (m - 1).")
ihfft, ihfft2, ihfftn = _family("ihfft", "the first n // 2 + 1 terms of the Hermitian signal with a real spectrum.")


def _shift(x: Tensor, dim: Dims, direction: int, name: str) -> Tensor:
    dims = axes(dim, x.ndim, name)
    return x.roll([direction * (x.shape[each] // 2) for each in dims], dims) if dims else x.clone()


@function
def fftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """A spectrum with frequency 0 moved to the middle of each axis `dim` (default: all)."""
    return _shift(input, dim, 1, "fftshift")


@function
def ifftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """Undo `fftshift`."""
    return _shift(input, dim, -1, "ifftshift")


def _frequencies(routine: Callable, n: int, d: float, dtype: DType, options: Options) -> Tensor:
    dtype = dtypes.as_dtype(dtype)
    if n < 1 or not d or dtype not in dtypes.INEXACT:
        raise InputError(f"{routine.__name__}: expected n ≥ 1, d ≠ 0 and a float dtype, got {n}, {d} and {dtype}")
    return created(routine(n, d).astype(dtype), **options)


@export
@takes_out
def fftfreq(n: int, d: float = 1.0, *, dtype: DType = None, **options: Unpack[Options]) -> Tensor:
    """The frequency (n,) of each term of `fft`, for n samples spaced `d` apart."""
    return _frequencies(np.fft.fftfreq, n, d, dtype, options)


@export
@takes_out
def rfftfreq(n: int, d: float = 1.0, *, dtype: DType = None, **options: Unpack[Options]) -> Tensor:
    """The frequency (n // 2 + 1,) of each term of `rfft`, for n samples spaced `d` apart."""
    return _frequencies(np.fft.rfftfreq, n, d, dtype, options)

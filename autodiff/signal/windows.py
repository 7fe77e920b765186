"""Windows of M points, as vectors that peak at 1.

A symmetric window (`sym`) suits the design of filters. A periodic one, which is a symmetric one of M + 1 points without
its last, suits spectra. Each also takes `dtype`, `device` and `requires_grad`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Tensor
from autodiff.dtypes import DType
from autodiff.errors import InputError
from autodiff.ops.tensors.creation import Options, created


class WindowOptions(Options, total=False):
    """The keywords of every window."""

    dtype: DType


def _window(name: str, length: int, sym: bool, shape: Callable, options: WindowOptions) -> Tensor:
    """`shape(n, span)` at the points n = 0, 1, ..., of which the symmetric window's last is `span`."""
    dtype = dtypes.as_dtype(options.pop("dtype", None))
    if operator.index(length) < 0 or dtype not in dtypes.FLOATING:
        raise InputError(f"{name}: expected a length of 0 or more and a float dtype, got {length} and {dtype}")
    values = shape(np.arange(length), length - bool(sym)) if length > 1 else np.ones(length)
    return created(kernels.quietly(values.astype, dtype), **options)  # type: ignore[misc]


def general_cosine(M: int, *, a: Sequence[float], sym: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """a[0] - a[1] cos(t) + a[2] cos(2t) - ..., as t runs from 0 to 2π."""
    if not len(a):
        raise InputError("general_cosine: expected at least one coefficient")

    def shape(n: np.ndarray, span: int) -> np.ndarray:
        return sum((-1) ** k * float(weight) * np.cos(2 * np.pi * k * n / span) for k, weight in enumerate(a))  # type: ignore[return-value]

    return _window("window", M, sym, shape, options)


def general_hamming(M: int, *, alpha: float = 0.54, sym: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """alpha - (1 - alpha) cos(t), as t runs from 0 to 2π."""
    return general_cosine(M, a=[alpha, 1 - alpha], sym=sym, **options)


def hann(M: int, *, sym: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """One period of a raised cosine, which falls to 0 at the ends."""
    return general_hamming(M, alpha=0.5, sym=sym, **options)


def hamming(M: int, *, sym: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """A raised cosine that falls to 0.08, which cancels its first side lobe."""
    return general_hamming(M, sym=sym, **options)


def blackman(M: int, *, sym: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """Three cosine terms, for lower side lobes than those of `hann`."""
    return general_cosine(M, a=[0.42, 0.5, 0.08], sym=sym, **options)


def nuttall(M: int, *, sym: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """The four cosine terms that give the lowest side lobes."""
    return general_cosine(M, a=[0.3635819, 0.4891775, 0.1365995, 0.0106411], sym=sym, **options)


def bartlett(M: int, *, sym: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """A triangle that falls to 0 at the ends."""
    return _window("bartlett", M, sym, lambda n, span: 1 - abs(2 * n / span - 1), options)


def cosine(M: int, *, sym: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """Half a period of a sine."""
    return _window("cosine", M, sym, lambda n, span: np.sin(np.pi * (n + 0.5) / (span + 1)), options)


def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """A bell whose deviation is `std` points."""
    if not std > 0:
        raise InputError(f"gaussian: std must be positive, got {std}")
    return _window("gaussian", M, sym, lambda n, span: np.exp(-0.5 * ((n - span / 2) / std) ** 2), options)


def exponential(
    M: int, *, center: float | None = None, tau: float = 1.0, sym: bool = True, **options: Unpack[WindowOptions]
) -> Tensor:
    """exp(-|n - center| / tau). Only a periodic window may have its `center` elsewhere than in the middle."""
    if not tau > 0 or (sym and center is not None):
        raise InputError(f"exponential: expected tau > 0, and no center if sym; got tau={tau} and center={center}")

    def shape(n: np.ndarray, span: int) -> np.ndarray:
        return np.exp(-abs(n - (span / 2 if center is None else center)) / tau)

    return _window("exponential", M, sym, shape, options)


def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """I₀(beta √(1 - t²)) / I₀(beta), as t runs from -1 to 1. A larger `beta` lowers the side lobes."""
    if not beta >= 0:
        raise InputError(f"kaiser: beta cannot be negative, got {beta}")

    def shape(n: np.ndarray, span: int) -> np.ndarray:
        return np.i0(beta * np.sqrt(1 - (2 * n / span - 1) ** 2)) / np.i0(beta)

    return _window("kaiser", M, sym, shape, options)


# The forms at the top level, which are periodic by default.


def hann_window(window_length: int, periodic: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """`signal.windows.hann`, of shape (window_length,)."""
    return hann(window_length, sym=not periodic, **options)


def hamming_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Unpack[WindowOptions]
) -> Tensor:
    """alpha - beta cos(t) as t runs from 0 to 2π, of shape (window_length,)."""
    return general_cosine(window_length, a=[alpha, beta], sym=not periodic, **options)


def blackman_window(window_length: int, periodic: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """`signal.windows.blackman`, of shape (window_length,)."""
    return blackman(window_length, sym=not periodic, **options)


def bartlett_window(window_length: int, periodic: bool = True, **options: Unpack[WindowOptions]) -> Tensor:
    """`signal.windows.bartlett`, of shape (window_length,)."""
    return bartlett(window_length, sym=not periodic, **options)


def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, **options: Unpack[WindowOptions]
) -> Tensor:
    """`signal.windows.kaiser`, of shape (window_length,)."""
    return kaiser(window_length, beta=beta, sym=not periodic, **options)

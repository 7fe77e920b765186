"""`scipy.signal`'s convolutions and correlations on tensors. Any name that is not defined here is SciPy's own."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.signal
from numpy.lib.array_utils import normalize_axis_tuple

from autodiff import dtypes, kernels
from autodiff.core import Tensor, primitive
from autodiff.errors import InputError
from autodiff.linalg.common import conjugate
from autodiff.numpy.forms import Unsupported, only, operand, operands
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.tensors.conversion import as_inexact
from autodiff.scipy.calls import in_place_of, like_scipy, rest_of

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve"]
__getattr__ = rest_of(scipy.signal)
_public = in_place_of(scipy.signal)
_AxisPairs = tuple[Sequence[int], Sequence[int]]


def _flipped(x: Tensor, dims: int) -> Tensor:
    return x.flip(tuple(range(-dims, 0))) if dims else x


def _by_taps(a: Any, b: Any, result: Any, dims: int, valid: bool) -> None:
    """Add up the convolutions of a whole batch, one element of b at a time."""
    for tap in np.ndindex(b.shape[-dims:]):
        weight = b[(..., *(slice(i, i + 1) for i in tap))]
        if valid:
            spans = zip(tap, b.shape[-dims:], result.shape[-dims:], strict=True)
            result += weight * a[(..., *(slice(m - 1 - i, m - 1 - i + n) for i, m, n in spans))]
        else:
            result[(..., *(slice(i, i + n) for i, n in zip(tap, a.shape[-dims:], strict=True)))] += weight * a


@primitive(
    a=lambda g, b, dims, valid, method: _convolve(g, _flipped(b, dims), dims=dims, valid=not valid, method=method),
    b=lambda g, a, dims, valid, method: _convolve(
        *((_flipped(a, dims), g) if valid else (g, _flipped(a, dims))), dims=dims, valid=True, method=method
    ),
    structure="bilinear",
    batching="broadcast",
)
def _convolve(a: np.ndarray, b: np.ndarray, *, dims: int, valid: bool, method: str) -> np.ndarray:
    """Along the last `dims` axes, with the others broadcast. If `valid`, a is at least as long as b in each."""
    if kernels.is_on_gpu(a):
        raise kernels.no_gpu_form("signal.convolve")
    batch = np.broadcast_shapes(a.shape[:-dims], b.shape[:-dims])
    lengths = [n - m + 1 if valid else n + m - 1 for n, m in zip(a.shape[-dims:], b.shape[-dims:], strict=True)]
    result = np.zeros((*batch, *lengths), a.dtype)
    if method != "fft" and math.prod(batch) > math.prod(b.shape[-dims:]):
        _by_taps(a, b, result, dims, valid)
        return result
    a, b = (np.broadcast_to(x, batch + x.shape[-dims:]) for x in (a, b))
    for index in np.ndindex(batch):
        result[index] = scipy.signal.convolve(a[index], b[index], "valid" if valid else "full", method)
    return result


def _centre(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The middle of the last axes of x, in this shape."""
    spans = zip(x.shape[x.ndim - len(shape) :], shape, strict=True)
    return x[(..., *(slice((n - m) // 2, (n - m) // 2 + m) for n, m in spans))]


def _in_mode(a: Tensor, b: Tensor, dims: int, mode: str, method: str, name: str) -> Tensor:
    """`_convolve`, with SciPy's modes and checks."""
    if mode not in ("full", "same", "valid") or method not in ("auto", "direct", "fft"):
        raise InputError(
            f"{name}: expected the mode 'full', 'same' or 'valid' and the method 'auto', 'direct' or 'fft', "
            f"got {mode!r} and {method!r}"
        )
    if not dims:
        return a * b
    first, second = a.shape[-dims:], b.shape[-dims:]
    if 0 in first + second:
        raise InputError(f"{name}: cannot convolve along an empty axis, got lengths {first} and {second}")
    check_broadcast(name, a.shape[:-dims], b.shape[:-dims])
    if mode == "valid" and any(n < m for n, m in zip(first, second, strict=True)):
        if any(n > m for n, m in zip(first, second, strict=True)):
            raise InputError(f"{name}: in mode 'valid', one of {first} and {second} must be as long in every axis")
        a, b = b, a
    dtype = dtypes.float32 if a.dtype in dtypes.NARROW_FLOATS else a.dtype
    result = _convolve(a.to(dtype), b.to(dtype), dims=dims, valid=mode == "valid", method=method).to(a.dtype)
    return _centre(result, first) if mode == "same" else result


def _of_one_rank(in1: Any, in2: Any, name: str) -> list[Tensor]:
    a, b = operands([in1, in2])
    if a.ndim != b.ndim:
        raise InputError(f"{name}: the inputs must have the same number of axes, got shapes {a.shape} and {b.shape}")
    return [a, b]


@like_scipy
def _paired(in1: Any, in2: Any, axes: _AxisPairs | None, dot_axes: _AxisPairs, mode: str, method: str) -> Tensor:
    inputs = operands([in1, in2])
    along = [normalize_axis_tuple(range(x.ndim) if axes is None else axes[i], x.ndim) for i, x in enumerate(inputs)]
    summed = [normalize_axis_tuple(dot_axes[i], x.ndim) for i, x in enumerate(inputs)]
    lengths = [[x.shape[i] for i in dims] for x, dims in zip(inputs, summed, strict=True)]
    if len(along[0]) != len(along[1]) or lengths[0] != lengths[1] or any({*along[i]} & {*summed[i]} for i in (0, 1)):
        raise InputError(
            f"convolve: axes={axes} and dot_axes={dot_axes} do not pair up different axes "
            f"of the shapes {inputs[0].shape} and {inputs[1].shape}"
        )
    kept = [[i for i in range(x.ndim) if i not in along[k] + summed[k]] for k, x in enumerate(inputs)]
    a, b = (x.permute((*kept[k], *summed[k], *along[k])) for k, x in enumerate(inputs))
    a = a[(slice(None),) * len(kept[0]) + (None,) * len(kept[1])]
    result, dims = _in_mode(a, b, len(along[0]), mode, method, "convolve"), len(along[0])
    return result.sum(tuple(range(-dims - len(summed[0]), -dims))) if summed[0] else result


def convolve(
    in1: Any,
    in2: Any,
    mode: str = "full",
    method: str = "auto",
    *,
    axes: _AxisPairs | None = None,
    dot_axes: _AxisPairs | None = None,
) -> Any:
    """The convolution of two arrays along all their axes: "full", "same" (in the shape of `in1`) or "valid".

    SciPy lacks the last two options, which are HIPS autograd's. Each is a list of axes for `in1` and one for `in2`.
    `axes` are convolved in pairs, and `dot_axes` summed over in pairs, as by `tensordot`. The result has the other
    axes of `in1`, then those of `in2`, and then the convolved ones.
    """
    if axes is None and dot_axes is None:
        return _convolve_all(in1, in2, mode, method)
    return _paired(in1, in2, axes, dot_axes or ((), ()), mode, method)


@in_place_of(scipy.signal, "convolve")
def _convolve_all(in1: Any, in2: Any, mode: str, method: str) -> Any:
    a, b = _of_one_rank(in1, in2, "convolve")
    return _in_mode(a, b, a.ndim, mode, method, "convolve")


@_public
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """`convolve` with `in2` reversed and conjugated."""
    a, b = _of_one_rank(in1, in2, "correlate")
    return _in_mode(a, _flipped(conjugate(b), b.ndim), a.ndim, mode, method, "correlate")


def _by_transforms(in1: Any, in2: Any, mode: str, axes: Any, name: str) -> Tensor:
    a, b = map(as_inexact, _of_one_rank(in1, in2, name))
    given = range(a.ndim) if axes is None else normalize_axis_tuple(axes, a.ndim)
    along = [i for i in given if a.shape[i] != 1 != b.shape[i]]  # an axis of length 1 is broadcast
    last = list(range(a.ndim - len(along), a.ndim))
    result = _in_mode(a.movedim(along, last), b.movedim(along, last), len(along), mode, "fft", name)
    result = result.movedim(last, along)
    return _centre(result, a.shape) if mode == "same" else result


@_public
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    """`convolve` by Fourier transforms, along `axes` (default: all). The other axes are broadcast."""
    return _by_transforms(in1, in2, mode, axes, "fftconvolve")


@_public
def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    """On tensors, this is `fftconvolve`."""
    return _by_transforms(in1, in2, mode, axes, "oaconvolve")


def _in_the_plane(in1: Any, in2: Any, mode: str, boundary: str, fillvalue: Any, correlates: bool) -> Tensor:
    name = "correlate2d" if correlates else "convolve2d"
    a, b = _of_one_rank(in1, in2, name)
    if a.ndim != 2:
        raise InputError(f"{name}: expected two matrices, got shapes {a.shape} and {b.shape}")
    only("boundary", boundary, "fill", "wrap", "symm")
    if correlates and mode == "valid" and a.is_complex() and a.numel() < b.numel():
        raise Unsupported("a complex in2 that is larger than in1, for which SciPy conjugates in1 (use correlate)")
    if mode in ("full", "same"):
        # For a kernel of even length, the two functions put the longer margin on different sides.
        halves = [(m // 2, (m - 1) // 2)[:: -1 if correlates else 1] for m in b.shape]
        widths = halves if mode == "same" else [(m - 1, m - 1) for m in b.shape]
        how: Any = {"mode": "wrap" if boundary == "wrap" else "symmetric"}
        padded = np.pad(a, widths, **({"constant_values": fillvalue} if boundary == "fill" else how))
        a, mode = operand(padded), "valid"
    return _in_mode(a, _flipped(conjugate(b), 2) if correlates else b, 2, mode, "auto", name)


@_public
def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """`convolve` for matrices. Outside, `in1` is `fillvalue` ("fill"), periodic ("wrap") or mirrored ("symm")."""
    return _in_the_plane(in1, in2, mode, boundary, fillvalue, correlates=False)


@_public
def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """`convolve2d` with `in2` reversed and conjugated."""
    return _in_the_plane(in1, in2, mode, boundary, fillvalue, correlates=True)

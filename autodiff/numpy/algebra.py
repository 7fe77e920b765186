"""NumPy's products, `np.linalg` and `np.fft`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import fft, linalg
from autodiff.core import Tensor
from autodiff.linalg.common import matrices
from autodiff.numpy.forms import FUNCTIONS, implements, only, operand, operands
from autodiff.ops import namespace as ops


@implements(np.dot)
def _dot(a: Any, b: Any) -> Tensor:
    a, b = operands([a, b])
    if not a.ndim or not b.ndim:
        return a * b
    return a @ b if b.ndim <= 2 else ops.tensordot(a, b, ([-1], [-2]))


@implements(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    dims = axes if isinstance(axes, int | np.integer) else [np.ravel(side).tolist() for side in axes]
    return ops.tensordot(*operands([a, b]), dims)


@implements(np.einsum)
def _einsum(*given: Any, optimize: Any = False) -> Tensor:
    return ops.einsum(given[0], *operands(given[1:])) if isinstance(given[0], str) else ops.einsum(*given)


@implements(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = (x.movedim(dim, -1) for x, dim in zip(operands([a, b]), (axisa, axisb), strict=True))
    only("lengths", (a.shape[-1], b.shape[-1]), (3, 3))
    return linalg.cross(*ops.broadcast_tensors(a, b)).movedim(-1, axisc)


def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Tensor:
    """The form of `np.vecdot`, whose `axis` counts in each operand apart."""
    a, b = (x.movedim(axis, -1) for x in operands([x1, x2]))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: the vectors have the lengths {a.shape[-1]} and {b.shape[-1]}")
    return (ops.conj(a) * b).sum(-1)


def _product(op: Callable) -> Callable:
    return lambda a, b: op(*operands([a, b]))


FUNCTIONS |= {
    np.inner: _product(ops.inner),
    np.kron: _product(ops.kron),
    np.outer: _product(lambda a, b: ops.outer(a.reshape(-1), b.reshape(-1))),
    np.trace: lambda a, offset=0, axis1=0, axis2=1: ops.diagonal(a, offset, axis1, axis2).sum(-1),
    np.vdot: _product(lambda a, b: ops.vdot(a.reshape(-1), b.reshape(-1))),
}


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Tensor:
    a, b = operands([a, b])
    # NumPy takes b for matrices unless it has one axis; equal ranks leave no other reading.
    return linalg.solve(a, b if b.ndim == 1 else b[(None,) * (a.ndim - b.ndim)])


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple:
    a, b = operands([a, b])
    solution, residuals, rank, singular_values = linalg.lstsq(a, b, rcond, driver="gelsd")
    return solution, residuals.reshape(-1), rank, singular_values


@implements(np.linalg.svd)
def _svd(a: Tensor, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    only("hermitian", hermitian, False)
    return linalg.svd(a, full_matrices) if compute_uv else linalg.svdvals(a)


@implements(np.linalg.qr)
def _qr(a: Tensor, mode: str = "reduced") -> Any:
    only("mode", mode, "reduced", "complete", "r")
    factors = linalg.qr(a, mode)
    return factors.R if mode == "r" else factors


@implements(np.linalg.pinv)
def _pinv(a: Tensor, rcond: float | None = None, hermitian: bool = False, *, rtol: float = 1e-15) -> Tensor:
    return linalg.pinv(a, rtol if rcond is None else rcond, hermitian)


_GIVES_REAL_EIGENVALUES = np.lib.NumpyVersion(np.__version__) < "2.5.0.dev0"


def _is_real(a: Tensor, eigenvalues: Tensor) -> bool:
    """Whether NumPy would give real results, as it does before 2.5 for real matrices whose eigenvalues are all real."""
    return _GIVES_REAL_EIGENVALUES and not a.is_complex() and not eigenvalues._innermost().numpy().imag.any()


@implements(np.linalg.eigvals)
def _eigvals(a: Tensor) -> Tensor:
    values = linalg.eigvals(a)
    return values.real.clone() if _is_real(a, values) else values


@implements(np.linalg.eig)
def _eig(a: Tensor) -> Any:
    found = linalg.eig(a)
    return type(found)(*(part.real.clone() for part in found)) if _is_real(a, found[0]) else found


def mirrored(a: Tensor, triangle: str) -> Tensor:
    """The Hermitian matrices of one triangle. NumPy reads no other element, so no other gets a gradient."""
    a = matrices(a, "linalg", square=True)
    if a.is_complex():  # nor the imaginary part of the diagonal
        a = a.diagonal_scatter(a.diagonal(0, -2, -1).real.to(a.dtype), 0, -2, -1)
    return a.triu() + a.triu(1).mH if triangle.upper() == "U" else a.tril() + a.tril(-1).mH


FUNCTIONS |= {
    np.linalg.cholesky: lambda a, *, upper=False: linalg.cholesky(mirrored(a, "U" if upper else "L"), upper=upper),
    np.linalg.cond: lambda x, p=None: linalg.cond(x, p),
    np.linalg.det: lambda a: linalg.det(a),
    np.linalg.diagonal: lambda x, *, offset=0: linalg.diagonal(x, offset=offset),
    np.linalg.eigh: lambda a, UPLO="L": linalg.eigh(mirrored(a, UPLO), UPLO),
    np.linalg.eigvalsh: lambda a, UPLO="L": linalg.eigvalsh(mirrored(a, UPLO), UPLO),
    np.linalg.inv: lambda a: linalg.inv(a),
    np.linalg.matmul: _product(ops.matmul),
    np.linalg.matrix_norm: lambda x, *, keepdims=False, ord="fro": linalg.matrix_norm(x, ord, keepdim=keepdims),
    np.linalg.matrix_power: lambda a, n: linalg.matrix_power(a, n),
    np.linalg.multi_dot: lambda arrays: linalg.multi_dot(operands(arrays)),
    np.linalg.norm: lambda x, ord=None, axis=None, keepdims=False: linalg.norm(x, ord, axis, keepdims),
    np.linalg.outer: _product(ops.outer),
    np.linalg.slogdet: lambda a: linalg.slogdet(a),
    np.linalg.svdvals: lambda x: linalg.svdvals(x),
    np.linalg.matrix_transpose: lambda x: x.mT,
    np.linalg.tensorinv: lambda a, ind=2: linalg.tensorinv(a, ind),
    np.linalg.tensorsolve: lambda a, b, axes=None: linalg.tensorsolve(operand(a), operand(b), axes),
    np.linalg.vecdot: lambda x1, x2, *, axis=-1: vecdot(x1, x2, axis=axis),
    np.linalg.trace: lambda x, *, offset=0: linalg.diagonal(x, offset=offset).sum(-1),
    np.linalg.vector_norm: lambda x, *, axis=None, keepdims=False, ord=2: linalg.vector_norm(x, ord, axis, keepdims),
}


def _along_one_axis(op: Callable) -> Callable:
    return lambda a, n=None, axis=-1, norm=None: op(a, n, axis, norm)


def _along_axes(op: Callable, default: tuple[int, int] | None) -> Callable:
    return lambda a, s=None, axes=default, norm=None: op(a, s, axes, norm)


for _name in ("fft", "ifft", "rfft", "irfft"):
    FUNCTIONS[getattr(np.fft, f"{_name}2")] = _along_axes(getattr(fft, f"{_name}2"), (-2, -1))
    FUNCTIONS[getattr(np.fft, f"{_name}n")] = _along_axes(getattr(fft, f"{_name}n"), None)
for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    FUNCTIONS[getattr(np.fft, _name)] = _along_one_axis(getattr(fft, _name))
FUNCTIONS[np.fft.fftshift] = lambda x, axes=None: fft.fftshift(x, axes)
FUNCTIONS[np.fft.ifftshift] = lambda x, axes=None: fft.ifftshift(x, axes)

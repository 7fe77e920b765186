"""Factorisations in LAPACK's packed forms: QR as reflectors, and L D Lᴴ. As in PyTorch, these have no derivative."""

from typing import NamedTuple

import numpy as np

from autodiff import dtypes
from autodiff.core import Operand, Tensor, as_operand, primitive
from autodiff.errors import InputError
from autodiff.linalg.common import adjoint, conjugate, identity_like, matrices, refuse
from autodiff.linalg.systems import check_system, solve
from autodiff.ops.declare import function, op
from autodiff.ops.elementwise import promoted


class Reflectors(NamedTuple):
    a: Tensor
    tau: Tensor


class PackedLDL(NamedTuple):
    LD: Tensor
    pivots: Tensor


class LDLStatus(NamedTuple):
    LD: Tensor
    pivots: Tensor
    info: Tensor


@primitive(batching="expand")
def _geqrf(a: np.ndarray) -> tuple:
    packed, tau = np.linalg.qr(a, "raw")
    return packed.swapaxes(-2, -1).copy(), tau


@op
def geqrf(input: Tensor) -> Reflectors:
    """The QR factors of (..., m, n): R, with Q's reflectors below its diagonal, and their scales (..., min(m, n))."""
    return Reflectors(*_geqrf(matrices(input, "geqrf")))


def _reflected(packed: Tensor, tau: Tensor, x: Tensor, inverse: bool, name: str) -> Tensor:
    """Q x, or Qᴴ x, where Q is the product of the reflections I - tau[i] v vᴴ for the columns v of `packed`."""
    if tau.shape[:-1] != packed.shape[:-2] or not tau.ndim or tau.shape[-1] > min(packed.shape[-2:]):
        raise InputError(f"{name}: scales of shape {tau.shape} do not fit reflectors of shape {packed.shape}")
    vectors, order = packed.tril(-1) + identity_like(packed), range(tau.shape[-1])
    for i in order if inverse else reversed(order):
        v, scale = vectors[..., i : i + 1], tau[..., i, None, None]
        x = x - (conjugate(scale) if inverse else scale) * v @ (adjoint(v) @ x)
    return x if order else x.clone()


@function
def householder_product(A: Operand, tau: Operand) -> Tensor:
    """The first n columns of Q, from the reflectors (..., m, n) and scales (..., k) of `geqrf`, where m ≥ n ≥ k."""
    a, tau = promoted((matrices(A, "householder_product"), tau))
    if a.shape[-2] < a.shape[-1]:
        raise InputError(f"householder_product: expected no more columns than rows, got shape {a.shape}")
    return _reflected(a, tau, identity_like(a).expand(a.shape), False, "householder_product")


@op
def orgqr(input: Tensor, input2: Operand) -> Tensor:
    """`linalg.householder_product` of reflectors (..., m, n) and their scales (..., k)."""
    return householder_product(input, input2)


@op
def ormqr(input: Tensor, input2: Operand, input3: Operand, left: bool = True, transpose: bool = False) -> Tensor:
    """Q @ input3, or input3 @ Q if not `left`, for the Q (..., m, m) that `geqrf` packed; Qᴴ if `transpose`."""
    a, tau, x = promoted((matrices(input, "ormqr"), input2, matrices(input3, "ormqr")))
    if x.shape[-2 if left else -1] != a.shape[-2]:
        raise InputError(f"ormqr: reflectors of shape {a.shape} cannot act on shape {x.shape}")
    if left:
        return _reflected(a, tau, x, transpose, "ormqr")
    return adjoint(_reflected(a, tau, adjoint(x), not transpose, "ormqr"))


@primitive(batching="expand")
def _ldl(a: np.ndarray, *, hermitian: bool, must_succeed: bool) -> tuple:
    from scipy.linalg import get_lapack_funcs

    factor = get_lapack_funcs("hetrf" if hermitian and a.dtype in dtypes.COMPLEX else "sytrf", dtype=a.dtype)
    packed, pivots, info = (
        np.empty(a.shape, a.dtype),
        np.empty(a.shape[:-1], np.int32),
        np.zeros(a.shape[:-2], np.int32),
    )
    for index in np.ndindex(info.shape) if a.size else ():
        packed[index], pivots[index], info[index] = factor(np.tril(a[index]), lower=True)
    refuse((info != 0) & must_succeed, "ldl_factor", "is singular: D has a zero on its diagonal")
    return packed, pivots, info


@function
def ldl_factor_ex(A: Operand, *, hermitian: bool = False, check_errors: bool = False) -> LDLStatus:
    """`ldl_factor`, and the place (...) of the first zero on D's diagonal, counted from 1, or 0."""
    return LDLStatus(*_ldl(matrices(A, "ldl_factor", square=True), hermitian=hermitian, must_succeed=check_errors))


@function
def ldl_factor(A: Operand, *, hermitian: bool = False) -> PackedLDL:
    """Symmetric (or `hermitian`) A (..., n, n) as L D Lᵀ packed in one matrix, and its pivots: for `ldl_solve`."""
    return PackedLDL(*ldl_factor_ex(A, hermitian=hermitian, check_errors=True)[:2])


@primitive(batching="expand")
def _ldl_product(packed: np.ndarray, pivots: np.ndarray, *, hermitian: bool) -> np.ndarray:
    """The matrices that `_ldl` factored. A negative pivot starts a block of two rows in D."""
    n, result = packed.shape[-1], np.empty(packed.shape, packed.dtype)
    mirror = (lambda x: x.T.conj()) if hermitian else np.transpose
    for index in np.ndindex(packed.shape[:-2]):
        lower, blocks, start = np.eye(n, dtype=packed.dtype), np.zeros((n, n), packed.dtype), 0
        while start < n:
            pivot = pivots[index][start]
            stop = start + 1 + (pivot < 0)
            if not stop <= abs(pivot) <= n:
                raise InputError(f"ldl_solve: these are not pivots of ldl_factor: {pivots[index]}")
            swapped, block = [stop - 1, abs(pivot) - 1], packed[index][start:stop, start:stop]
            lower[:, swapped] = lower[:, swapped[::-1]]
            lower[:, start:stop] += lower[:, stop:] @ packed[index][stop:, start:stop]
            blocks[start:stop, start:stop] = np.tril(block) + mirror(np.tril(block, -1))
            start = stop
        result[index] = lower @ blocks @ mirror(lower)
    return result


@function
def ldl_solve(LD: Operand, pivots: Operand, B: Operand, *, hermitian: bool = False) -> Tensor:
    """`solve` for matrices B (..., n, k), from what `ldl_factor` gave for A. Only B has a gradient."""
    (packed, b), pivots = promoted((matrices(LD, "ldl_solve", square=True), B)), as_operand(pivots)
    check_system(packed, b, True, "ldl_solve")
    if pivots.shape != packed.shape[:-1] or pivots.dtype not in dtypes.INTEGER:
        raise InputError(f"ldl_solve: expected integer pivots {packed.shape[:-1]}, got {pivots.dtype} {pivots.shape}")
    # With as many axes as A, B cannot be taken for a stack of vectors.
    return solve(_ldl_product(packed, pivots, hermitian=hermitian), b[(None,) * (packed.ndim - b.ndim)])

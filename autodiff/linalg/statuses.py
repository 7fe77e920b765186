"""The `_ex` forms, which report a bad matrix instead of raising. Its result is NaN, and it takes no gradient.

`info` (...) is 0 for a good matrix, and else the place, counted from 1, at which the factorisation failed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from autodiff import dtypes
from autodiff.core import Operand, Tensor, primitive
from autodiff.linalg.common import LinAlgError, identity_like, matrices
from autodiff.linalg.factorizations import _factor, cholesky, lu_factor
from autodiff.linalg.systems import inv, solve
from autodiff.ops.declare import function
from autodiff.ops.effects import forbid_replay
from autodiff.ops.pointwise.conditional import where


class CholeskyStatus(NamedTuple):
    L: Tensor
    info: Tensor


class InverseStatus(NamedTuple):
    inverse: Tensor
    info: Tensor


class SolveStatus(NamedTuple):
    result: Tensor
    info: Tensor


class LUStatus(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


@primitive(batching="expand")
def _failures(a: np.ndarray, *, routine: str) -> np.ndarray:
    """The status that "getrf" or "potrf", which here reads the lower triangle, gives for each matrix."""
    from scipy.linalg import get_lapack_funcs

    factor, info = get_lapack_funcs(routine, dtype=a.dtype), np.zeros(a.shape[:-2], np.int32)
    for index in np.ndindex(info.shape) if a.size else ():
        factors, *_, status = factor(a[index].T if routine == "potrf" else a[index])
        # Some builds of LAPACK let a NaN pass.
        spoiled = np.flatnonzero(np.isnan(factors.diagonal())) if routine == "potrf" else np.zeros(0, int)
        info[index] = status or (spoiled[0] + 1 if len(spoiled) else 0)
    return info


def _attempt(compute: Callable, a: Tensor, checked: Tensor, routine: str, must_succeed: bool) -> tuple[Tensor, Tensor]:
    """`compute(a)`, and the status of `routine` on `checked`. Good matrices are factored only once."""
    forbid_replay("it goes another way if a matrix cannot be factored")
    try:
        return compute(a), a.new_zeros(a.shape[:-2], dtype=dtypes.int32)
    except LinAlgError:
        if must_succeed:
            raise
    info = _failures(checked.detach(), routine=routine)
    is_bad = (info != 0)[..., None, None]
    result = compute(where(is_bad, identity_like(a), a))
    return where(is_bad[..., 0] if result.ndim < a.ndim else is_bad, math.nan, result), info


@function
def cholesky_ex(A: Operand, *, upper: bool = False, check_errors: bool = False) -> CholeskyStatus:
    """`cholesky` of (..., n, n), and the order (...) of the first leading minor that is not positive definite, or 0."""
    a = matrices(A, "cholesky_ex", square=True)
    found = _attempt(lambda a: cholesky(a, upper=upper), a, a.mT if upper else a, "potrf", check_errors)
    return CholeskyStatus(*found)


@function
def inv_ex(A: Operand, *, check_errors: bool = False) -> InverseStatus:
    """`inv` of (..., n, n), and the place (...) of the first zero pivot, counted from 1, or 0."""
    a = matrices(A, "inv_ex", square=True)
    return InverseStatus(*_attempt(inv, a, a, "getrf", check_errors))


@function
def solve_ex(A: Operand, B: Operand, *, left: bool = True, check_errors: bool = False) -> SolveStatus:
    """`solve`, and for each matrix of A the place of the first zero pivot, counted from 1, or 0."""
    a = matrices(A, "solve_ex", square=True)
    return SolveStatus(*_attempt(lambda a: solve(a, B, left=left), a, a if left else a.mT, "getrf", check_errors))


@function
def lu_factor_ex(A: Operand, *, pivot: bool = True, check_errors: bool = False) -> LUStatus:
    """`lu_factor`, which here also factors a singular matrix, and the place of U's first zero pivot from 1, or 0."""
    packed, pivots = lu_factor(A, pivot=pivot) if check_errors else _factor(A, pivot, "lu_factor_ex")
    is_zero = packed.detach().diagonal(0, -2, -1) == 0
    before_first = (is_zero.cumsum(-1) == 0).sum(-1)
    return LUStatus(packed, pivots, where(is_zero.any(-1), before_first + 1, 0).int())

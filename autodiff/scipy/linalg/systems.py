"""Linear systems: dense, triangular, factored and banded."""

import functools
from typing import Any

import numpy as np
import scipy.linalg

from autodiff import linalg
from autodiff.core import Tensor, primitive
from autodiff.errors import InputError
from autodiff.linalg.common import adjoint, conjugate, diagonal_of, matrices
from autodiff.numpy.algebra import mirrored
from autodiff.numpy.forms import only, operand, operands
from autodiff.ops import namespace as ops
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.shape.padding import pad
from autodiff.scipy.linalg.common import each_matrix, public, solved_for, square

__all__ = ["cho_solve", "inv", "lstsq", "lu_solve", "pinv", "pinvh", "solve", "solve_banded", "solve_triangular"]
__all__ += ["solveh_banded"]

_DEFINITE = ("pos", "positive definite")


def _as_assumed(a: Tensor, assume_a: str | None, lower: bool) -> Tensor:
    """The matrices that SciPy sees in `a`. The elements that it does not read get no gradient."""
    match assume_a:
        case None | "gen" | "general" | "banded":
            return a
        case "sym" | "symmetric":
            return a.tril() + a.tril(-1).mT if lower else a.triu() + a.triu(1).mT
        case "her" | "hermitian" | "pos" | "positive definite":
            return mirrored(a, "L" if lower else "U")
        case "diagonal":
            return diagonal_of(a).diag_embed()
        case "tridiagonal":
            return a.tril(1).triu(-1)
        case "lower triangular":
            return a.tril()
        case "upper triangular":
            return a.triu()
    raise InputError(f"assume_a={assume_a!r} names no structure of a matrix")


def _with_cholesky(lower: Tensor, b: Tensor) -> Tensor:
    return linalg.solve_triangular(adjoint(lower), linalg.solve_triangular(lower, b, upper=False), upper=True)


@public
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Any:
    """x with a x = b, for a (..., n, n) and b (n,) or (..., n, k). `assume_a` says which part of a is read."""
    a = _as_assumed(square(a, "solve"), assume_a, lower)
    a = a.mT if transposed else a
    if assume_a in _DEFINITE:
        return solved_for(_with_cholesky, linalg.cholesky(a), b)
    return solved_for(linalg.solve, a, b)


@public
def inv(
    a: Any, overwrite_a: bool = False, check_finite: bool = True, *, assume_a: str | None = None, lower: bool = False
) -> Any:
    """The inverse of each matrix (..., n, n)."""
    return linalg.inv(_as_assumed(square(a, "inv"), assume_a, lower))


def _transposition(trans: int | str, name: str) -> int:
    """0 for the matrix itself, 1 for its transpose and 2 for its adjoint."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise InputError(f"{name}: trans must be 0, 1, 2, 'N', 'T' or 'C', got {trans!r}")
    return "NTC".index(trans) if isinstance(trans, str) else trans


@public
def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    """`solve`, reading one triangle of a. With `trans` 1 or 2, the transpose or the adjoint stands in for a."""
    a, turn = square(a, "solve_triangular"), _transposition(trans, "solve_triangular")
    a = a if not turn else a.mT if turn == 1 else adjoint(a)
    upper = bool(lower) == bool(turn)
    return solved_for(functools.partial(linalg.solve_triangular, upper=upper, unitriangular=unit_diagonal), a, b)


@public
def cho_solve(c_and_lower: tuple[Any, bool], b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Any:
    """`solve`, from what `cho_factor` gave for the matrices."""
    factor, lower = c_and_lower
    factor = square(factor, "cho_solve")
    return solved_for(_with_cholesky, factor if np.all(lower) else adjoint(factor), b)


@public
def lu_solve(
    lu_and_piv: tuple[Any, Any], b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    """`solve`, from what `lu_factor` gave for the matrices. `trans` is as in `solve_triangular`."""
    packed, pivots = square(lu_and_piv[0], "lu_solve"), operand(lu_and_piv[1]) + 1
    turn = _transposition(trans, "lu_solve")
    packed = conjugate(packed) if turn == 1 else packed
    return solved_for(lambda a, b: linalg.lu_solve(a, pivots, b, adjoint=bool(turn)), packed, b)


def _pull_banded(g: Tensor, ab: Tensor, out: Tensor, widths: tuple[int, int], transposed: bool, needs: tuple) -> tuple:
    for_b = _solve_banded(ab, g, widths=widths, transposed=not transposed)
    if not needs[0]:
        return None, for_b
    # The band of the dense gradient, -left @ right.T, one diagonal at a time.
    left, right = (out, for_b) if transposed else (for_b, out)
    (below, above), n = widths, out.shape[-2]
    shifted = pad(left, (0, 0, above, below))
    return -ops.stack([(shifted[..., row : row + n, :] * right).sum(-1) for row in range(below + above + 1)], -2), for_b


@primitive(joint=_pull_banded, batching="broadcast")
def _solve_banded(ab: np.ndarray, b: np.ndarray, *, widths: tuple[int, int], transposed: bool) -> np.ndarray:
    """Element (i, j) of the matrix is ab[above + i - j, j], where `widths` counts the diagonals below and above."""

    def solve_one(band: np.ndarray, b: np.ndarray) -> np.ndarray:
        below, above = widths
        if transposed:
            band = np.array([np.roll(row, i - above) for i, row in enumerate(band)][::-1])
            below, above = above, below
        if len(b) == 1:  # for which some versions of SciPy read the wrong row
            return np.linalg.solve(band[above : above + 1], b)
        return scipy.linalg.solve_banded((below, above), band, b, check_finite=False)

    return each_matrix(solve_one, "solve_banded", ab, b)


def _with_band(widths: tuple[int, int], ab: Tensor, b: Tensor) -> Tensor:
    if min(widths) < 0 or b.ndim < 2 or ab.shape[-2:] != (sum(widths) + 1, b.shape[-2]):
        raise InputError(
            f"solve_banded: {widths} diagonals below and above the main one do not fit "
            f"the shapes {ab.shape} of ab and {b.shape} of b"
        )
    check_broadcast("solve_banded", ab.shape[:-2], b.shape[:-2])
    return _solve_banded(ab, b, widths=widths, transposed=False)


@public
def solve_banded(
    l_and_u: tuple[int, int],
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    """`solve` for a matrix with l diagonals below the main one and u above, given as ab[u + i - j, j] = a[i, j].

    ab is (..., l + u + 1, n). Time and memory are linear in n, for the derivatives too.
    """
    below, above = map(int, l_and_u)
    return solved_for(functools.partial(_with_band, (below, above)), matrices(operand(ab), "solve_banded"), b)


@public
def solveh_banded(
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Any:
    """`solve_banded` for a Hermitian matrix, of which ab (..., u + 1, n) holds the upper or the `lower` half."""
    half = matrices(operand(ab), "solveh_banded").unbind(-2)
    main, *others = half if lower else half[::-1]
    facing = [conjugate(row).roll(distance if lower else -distance, -1) for distance, row in enumerate(others, 1)]
    above, below = (facing, others) if lower else (others, facing)
    band = ops.stack([*above[::-1], main.real.to(main.dtype), *below], -2)
    return solved_for(functools.partial(_with_band, (len(others), len(others))), band, b)


def _pseudoinverse(a: Tensor, atol: Any, rtol: Any, return_rank: bool, hermitian: bool) -> Any:
    # SciPy adds the two tolerances, where `linalg` takes the greater.
    rtol = max(a.shape[-2:]) * float(np.finfo(a.dtype).eps) if rtol is None else rtol
    if atol:
        atol, rtol = atol + rtol * linalg.svdvals(a.detach())[..., 0], 0.0
    options = {"atol": atol, "rtol": rtol, "hermitian": hermitian}
    result = linalg.pinv(a, **options)
    return (result, linalg.matrix_rank(a, **options)) if return_rank else result


@public
def pinv(
    a: Any,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Any:
    """The pseudoinverse (..., n, m) of a (..., m, n), without singular values up to atol + rtol * the largest."""
    return _pseudoinverse(matrices(operand(a), "pinv"), atol, rtol, return_rank, hermitian=False)


@public
def pinvh(
    a: Any,
    atol: float | None = None,
    rtol: float | None = None,
    lower: bool = True,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Any:
    """`pinv` for Hermitian matrices (..., n, n), of which one triangle is read."""
    return _pseudoinverse(_as_assumed(square(a, "pinvh"), "her", lower), atol, rtol, return_rank, hermitian=True)


@public
def lstsq(
    a: Any,
    b: Any,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple:
    """The least x that minimises ‖a x - b‖, the squared residuals, the rank and the singular values of a (m, n)."""
    only("lapack_driver", lapack_driver, None, "gelsd", "gelss")
    a, b = operands([matrices(operand(a), "lstsq"), b])
    only("a.ndim", a.ndim, 2)
    cond = float(np.finfo(a.dtype).eps) if cond is None else cond
    x, residuals, rank, values = linalg.lstsq(a, b, cond, driver="gelsd")
    return x, residuals.reshape(() if b.ndim == 1 and residuals.numel() else -1), rank, values

"""Determinants. A determinant is a polynomial, so it has every derivative at singular matrices too."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from autodiff.core import Operand, Tensor, primitive
from autodiff.linalg.common import matrices
from autodiff.linalg.systems import inv
from autodiff.ops.declare import function


class SignedLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _products_without(values: np.ndarray, count: int) -> np.ndarray:
    """Entry (..., i, j, ...) is the product of all values but those at its `count` indices; 0 if an index repeats."""
    n = values.shape[-1]
    indices: Any = np.indices((n,) * count, sparse=True)

    def sum_of_others(terms: np.ndarray) -> np.ndarray:
        return terms.sum(-1)[(..., *(None,) * count)] - sum(terms[..., index] for index in indices)

    nonzero = sum_of_others(values == 0) == 0
    for first, second in itertools.combinations(indices, 2):
        nonzero &= first != second
    return np.where(nonzero, np.exp(sum_of_others(np.log(np.where(values == 0, 1, values)))), 0)


def _cofactors_of_diagonal(values: np.ndarray, directions: list[np.ndarray]) -> np.ndarray:
    """`_cofactors` at diag(values), by Leibniz's formula: each direction fills one row, and the diagonal the others."""
    rows = range(len(directions) + 1)
    weights, total = _products_without(values, len(rows)), np.zeros(())
    for columns in itertools.permutations(rows):
        sign = (-1) ** sum(first > second for first, second in itertools.combinations(columns, 2))
        operands: list = [weights, [..., *rows], np.eye(values.shape[-1]), [columns[0], len(rows)]]
        for row, direction in enumerate(directions, 1):
            operands += [direction, [..., row, columns[row]]]
        total = total + sign * np.einsum(*operands, [..., 0, len(rows)], optimize=True)
    return total


def _pull_cofactors(g: Tensor, a: Tensor, directions: list[Tensor], needs: tuple) -> list:
    # The derivatives of det are symmetric in their directions, and g is one more.
    others = [directions, *(directions[:i] + directions[i + 1 :] for i in range(len(directions)))]
    return [_cofactors(a, g, *rest) if need else None for rest, need in zip(others, needs, strict=True)]


@primitive(joint=_pull_cofactors, batching="broadcast")
def _cofactors(a: np.ndarray, *directions: np.ndarray) -> np.ndarray:
    """The gradient of det(a), differentiated once along each direction."""
    dtype, a = a.dtype, a.astype(np.result_type(a, np.float64))
    if not directions:
        determinant = np.linalg.det(a)[..., None, None]
        if (np.abs(determinant) > math.sqrt(np.finfo(a.dtype).tiny)).all() and np.isfinite(determinant).all():
            return (determinant * np.linalg.inv(a)).mT.astype(dtype)
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, values, vh = np.linalg.svd(np.where(finite, a, 0))
    phase = np.where(finite, (np.linalg.det(u) * np.linalg.det(vh))[..., None, None], np.nan)
    u, vh = u.conj(), vh.conj()
    return (phase * u @ _cofactors_of_diagonal(values, [u.mT @ d @ vh.mT for d in directions]) @ vh).astype(dtype)


@primitive(a=lambda g, a: g[..., None, None] * _cofactors(a), batching="expand")
def _det(a: np.ndarray) -> np.ndarray:
    return np.linalg.det(a)


@function
def det(A: Operand) -> Tensor:
    """The determinant (...) of each matrix (..., n, n)."""
    return _det(matrices(A, "det", square=True))


def _pull_slogdet(g: tuple, a: Tensor, out: tuple) -> Tensor | None:
    for_sign, weight = g
    if for_sign is not None:
        # The sign only turns in the complex plane; a real one stays.
        turn = for_sign * out[0]
        weight = (turn - turn.conj()) / 2 + (0 if weight is None else weight)
    return weight[..., None, None] * inv(a).mT


@primitive(a=_pull_slogdet, batching="expand")
def _slogdet(a: np.ndarray) -> tuple:
    return tuple(np.linalg.slogdet(a))


@function
def slogdet(A: Operand) -> SignedLog:
    """The sign and the logarithm of the magnitude of `det`, without overflow; 0 and -inf for a singular matrix."""
    return SignedLog(*_slogdet(matrices(A, "slogdet", square=True)))

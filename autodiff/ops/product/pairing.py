"""The contraction of two tensors, as one op. Its gradients are contractions too, with the labels exchanged."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from autodiff import kernels
from autodiff.core import Tensor, primitive
from autodiff.dtypes import KERNEL_FLOATS
from autodiff.kernels import MULTIPLY, tuning
from autodiff.ops.shape.view_primitives import _permute, _reshape


class Pairing(NamedTuple):
    """A number for each axis of two operands and their product. Each occurs in two or three of them, once in each."""

    left: tuple[int, ...]
    right: tuple[int, ...]
    result: tuple[int, ...]

    @classmethod
    def of(cls, *labels: Sequence[Hashable]) -> "Pairing":
        """From labels of any kind."""
        known = [*labels[0], *labels[1]]
        return cls(*(tuple(map(known.index, named)) for named in labels))


class _Roles(NamedTuple):
    """The operands as (*stack, *rows, *summed) and (*stack, *summed, *columns), by the axes that lead there.

    `stack`, `rows` and `summed` count axes. `restoring` takes (*stack, *rows, *columns) to the result.
    """

    exchanged: bool
    first: tuple[int, ...]
    second: tuple[int, ...]
    restoring: tuple[int, ...]
    stack: int
    rows: int
    summed: int


@functools.lru_cache(1024)
def _roles(how: Pairing) -> _Roles:
    # A product's columns lie side by side in memory, and so should the result's last axis.
    exchanged = bool(how.result) and how.result[-1] not in how.right
    left, right = (how.right, how.left) if exchanged else how[:2]
    stack = [label for label in how.result if label in left and label in right]
    rows, columns = ([label for label in how.result if label not in other] for other in (right, left))
    summed = [label for label in left if label not in how.result]
    first, second = map(left.index, stack + rows + summed), map(right.index, stack + summed + columns)
    restoring = map((stack + rows + columns).index, how.result)
    return _Roles(exchanged, tuple(first), tuple(second), tuple(restoring), len(stack), len(rows), len(summed))


def _as_matrices(a: np.ndarray, b: np.ndarray, roles: _Roles) -> np.ndarray:
    exchanged, first, second, restoring, stack, rows, summed = roles
    a, b = (b.transpose(first), a.transpose(second)) if exchanged else (a.transpose(first), b.transpose(second))
    leading, down, across = a.shape[:stack], a.shape[stack : stack + rows], b.shape[stack + summed :]
    depth = math.prod(a.shape[stack + rows :])
    a = a if rows == 1 == summed else _reshape.forward(a, shape=(*leading, math.prod(down), depth))
    b = b if len(across) == 1 == summed else _reshape.forward(b, shape=(*leading, depth, math.prod(across)))
    return kernels.matmul(a, b).reshape(leading + down + across).transpose(restoring)


@functools.lru_cache(1024)
def _aligning(labels: tuple[int, ...], how: Pairing) -> tuple[tuple[int, ...], tuple]:
    """The permutation and the key that give an operand the result's axes, and then the summed ones."""
    every = how.result + tuple([label for label in how.left if label not in how.result])
    order = tuple([labels.index(label) for label in every if label in labels])
    return order, (*[slice(None) if label in labels else None for label in every], ...)


def _as_terms(a: np.ndarray, b: np.ndarray, how: Pairing) -> np.ndarray:
    (first, spread_a), (second, spread_b) = _aligning(how.left, how), _aligning(how.right, how)
    a, b = a.transpose(first)[spread_a], b.transpose(second)[spread_b]
    axes = tuple(range(len(how.result), a.ndim))
    return kernels.sum_of(MULTIPLY, a, b, axes=axes).squeeze(axes) if axes else kernels.evaluate(MULTIPLY, a, b)


def _batch_contraction(batched: Sequence[bool], a: Tensor, b: Tensor, *, how: Pairing) -> Tensor:
    labels = (("batch", *named) if flag else named for named, flag in zip(how, (*batched, True), strict=True))
    return contraction(a, b, how=Pairing.of(*labels))


@primitive(
    a=lambda g, b, how: contraction(g, b, how=Pairing(how.result, how.right, how.left)),
    b=lambda g, a, how: contraction(a, g, how=Pairing(how.left, how.result, how.right)),
    structure="bilinear",
    batching=_batch_contraction,
    on_arrays=True,
)
def contraction(a: np.ndarray, b: np.ndarray, *, how: Pairing) -> np.ndarray:
    """The products of a and b, of one dtype, summed over the labels that the result lacks."""
    roles = _roles(how)
    # In a stack of matrices by vectors each element serves once, so it is best read in the order in which it lies.
    streams = roles.stack and max(a.ndim, b.ndim) == len(how.result) + roles.summed
    if not roles.summed or (streams and max(a.size, b.size) >= tuning.SUMMED_ELEMENTS and a.dtype in KERNEL_FLOATS):
        return _as_terms(a, b, how)
    return _as_matrices(a, b, roles)


def contract(a: Tensor, b: Tensor, how: Pairing) -> Tensor:
    """`contraction`; or a plain product if nothing is summed, since that keeps a branch not taken at zero."""
    if _roles(how).summed:
        return contraction(a, b, how=how)
    (first, spread_a), (second, spread_b) = _aligning(how.left, how), _aligning(how.right, how)
    return _aligned(a, first, spread_a) * _aligned(b, second, spread_b)


def _aligned(x: Tensor, order: tuple[int, ...], key: tuple) -> Tensor:
    lengths = iter([x.shape[axis] for axis in order])
    return _reshape(_permute(x, order=order), shape=tuple([1 if item is None else next(lengths) for item in key[:-1]]))

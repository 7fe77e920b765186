"""Diagonals and triangles of matrices."""

import functools
import operator

import numpy as np

from autodiff import kernels
from autodiff.core import Operand, Tensor, primitive, wrap
from autodiff.devices import Device
from autodiff.dtypes import DType
from autodiff.errors import InputError
from autodiff.ops.declare import axis, export, function, op
from autodiff.ops.elementwise import promoted
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.view_primitives import MOVES, assemble
from autodiff.ops.shape.views import movedim
from autodiff.ops.tensors.conversion import constant_on_device_of


@primitive(
    x=lambda g, x_shape, offset: _on_diagonal(g, offset=offset, shape=x_shape[-2:]), batching="broadcast", **MOVES
)
def _diagonal(x: np.ndarray, *, offset: int) -> np.ndarray:
    alias = x.diagonal(offset, -2, -1)
    alias.flags.writeable = x.flags.writeable
    return alias


@primitive(x=lambda g, offset: _diagonal(g, offset=offset), structure="linear", batching="broadcast", on_arrays=True)
def _on_diagonal(x: np.ndarray, *, offset: int, shape: tuple[int, int]) -> np.ndarray:
    matrices = kernels.zeros((*x.shape[:-1], *shape), x.dtype, like=x)
    _diagonal(matrices, offset=offset)[...] = x
    return matrices


def _two_axes(dim1: int, dim2: int, ndim: int, name: str) -> tuple[int, int]:
    first, second = axis(dim1, ndim, name), axis(dim2, ndim, name)
    if first == second:
        raise InputError(f"{name}: dims {dim1} and {dim2} are the same axis of a tensor with {ndim} dimensions")
    return first, second


@op
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of the diagonal of two axes, which give way to one last axis. A positive `offset` lies above the main."""
    return _diagonal(movedim(input, _two_axes(dim1, dim2, input.ndim, "diagonal"), (-2, -1)), offset=offset)


@op
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices, on axes `dim1` and `dim2`, that are zero but for the last axis of `input` on a diagonal."""
    places = _two_axes(dim1, dim2, input.ndim + 1, "diag_embed")
    side = input.shape[-1] + abs(offset)
    matrices = _on_diagonal(input, offset=offset, shape=(side, side))
    return matrices if places == (input.ndim - 1, input.ndim) else movedim(matrices, (-2, -1), places)


@op
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on one diagonal, or a copy of one diagonal of a matrix."""
    if input.ndim not in (1, 2):
        raise InputError(f"diag: expected a vector or a matrix, got shape {input.shape}")
    return diag_embed(input, diagonal) if input.ndim == 1 else _diagonal(input, offset=diagonal).clone()


@op
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """The matrix with all elements of `input` on one diagonal."""
    return diag_embed(input.flatten(), offset)


@op
def trace(input: Tensor) -> Tensor:
    """The sum of the main diagonal of a matrix."""
    if input.ndim != 2:
        raise InputError(f"trace: expected a matrix, got shape {input.shape}")
    return _diagonal(input, offset=0).sum()


@functools.lru_cache(maxsize=64)
def _lower_triangle(rows: int, columns: int, diagonal: int) -> np.ndarray:
    """The mask that `tril` keeps. Its rows are windows on one line, so that it takes little memory."""
    line = np.arange(-rows, columns) <= diagonal
    line.flags.writeable = False
    return np.ndarray((rows, columns), bool, line, rows, (-1, 1))


def _kept_triangle(x: Tensor, diagonal: int, upper: bool) -> Tensor:
    if x.ndim < 2:
        raise InputError(f"{'triu' if upper else 'tril'}: expected at least 2 dimensions, got shape {x.shape}")
    below = constant_on_device_of(_lower_triangle(*x.shape[-2:], operator.index(diagonal) - upper), x)
    zero = wrap(x.dtype.type(0))
    return where(below, zero, x) if upper else where(below, x, zero)


@op(inplace=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix of (..., m, n), with zeros above the given diagonal."""
    return _kept_triangle(input, diagonal, upper=False)


@op(inplace=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix of (..., m, n), with zeros below the given diagonal."""
    return _kept_triangle(input, diagonal, upper=True)


@export
def tril_indices(row: int, col: int, offset: int = 0, *, dtype: DType = np.int64, device: Device = None) -> Tensor:
    """The (2, count) positions that `tril` keeps of a (row, col) matrix."""
    return wrap(np.array(np.tril_indices(row, offset, col))).to(dtype=dtype, device=device)


@export
def triu_indices(row: int, col: int, offset: int = 0, *, dtype: DType = np.int64, device: Device = None) -> Tensor:
    """The (2, count) positions that `triu` keeps of a (row, col) matrix."""
    return wrap(np.array(np.triu_indices(row, offset, col))).to(dtype=dtype, device=device)


@function
def block_diag(*tensors: Operand) -> Tensor:
    """The matrix with the given matrices along its diagonal. A vector counts as one row."""
    if not tensors:
        return Tensor(1, 0)
    blocks, keys, rows, columns = [], [], 0, 0
    for x in promoted(tensors):
        if x.ndim > 2:
            raise InputError(f"block_diag: expected at most 2 dimensions, got shape {x.shape}")
        height, width = (1, 1, *x.shape)[-2:]
        blocks.append(x.reshape(height, width))
        keys.append((slice(rows, rows := rows + height), slice(columns, columns := columns + width), ...))
    return assemble(*blocks, keys=tuple(keys), shape=(rows, columns))

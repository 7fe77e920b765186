"""Matrices that are made by copying the elements of vectors or blocks."""

from typing import Any

import numpy as np
import scipy.linalg

from autodiff.core import Tensor
from autodiff.linalg.common import conjugate
from autodiff.numpy.forms import only, operand, operands
from autodiff.numpy.shapes import assembled
from autodiff.ops import namespace as ops
from autodiff.scipy.linalg.common import public

__all__ = ["block_diag", "circulant", "hankel", "toeplitz"]


def _arranged(function: Any, *vectors: Any) -> Tensor:
    return assembled(lambda places: function(*places), operands(vectors))


@public
def toeplitz(c: Any, r: Any = None) -> Any:
    """The matrix with constant diagonals whose first column is c, and first row r: by default, the conjugate of c."""
    return _arranged(scipy.linalg.toeplitz, c, conjugate(operand(c)) if r is None else r)


@public
def hankel(c: Any, r: Any = None) -> Any:
    """The matrix with constant antidiagonals whose first column is c, and last row r: by default, zeros."""
    return _arranged(scipy.linalg.hankel, c, np.zeros_like(operand(c)) if r is None else r)


@public
def circulant(c: Any) -> Any:
    """The matrix (n, n) whose columns are c (n,), rolled down by 0, 1, 2 and so on."""
    return _arranged(scipy.linalg.circulant, c)


@public
def block_diag(*arrs: Any) -> Any:
    """The matrix with these matrices along its diagonal, and zeros elsewhere. A vector counts as a row."""
    blocks = operands(arrs)
    only("blocks with axes", max(2, *(block.ndim for block in blocks)), 2)
    return ops.block_diag(*blocks)

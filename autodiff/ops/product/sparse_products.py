"""Products with a sparse matrix, which is a `Pattern` and a tensor with a value for each of its entries."""

import math
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, primitive, wrap
from autodiff.errors import DtypeError, InputError
from autodiff.ops.elementwise import promoted
from autodiff.ops.product.sparsity import Pattern, scipy_entries
from autodiff.ops.shape.joining import stack
from autodiff.ops.tensors.conversion import constant_on_device_of


def _lines(pattern: Pattern, transposed: bool, like: Tensor) -> list[Tensor]:
    """The entries' rows and their columns."""
    return [constant_on_device_of(line, like) for line in (pattern.indices[::-1] if transposed else pattern.indices)]


def _gathered_product(values: Tensor, x: Tensor, *, pattern: Pattern, transposed: bool) -> Tensor:
    rows, columns = _lines(pattern, transposed, x)
    terms = values.unsqueeze(1) * x.index_select(0, columns)
    return terms.new_zeros(pattern.shape[transposed], x.shape[1]).index_add(0, rows, terms)


def _batched_product(batched: list[bool], values: Tensor, x: Tensor, **options: Any) -> Tensor:
    if batched[0]:
        return _each_sample(sparse_product, batched, values, x, **options)
    # The samples of x lie side by side, as more columns.
    count, length, width = x.shape
    product = sparse_product(values, x.movedim(0, 1).reshape(length, count * width), **options)
    return product.unflatten(1, (count, width)).movedim(1, 0)


def _each_sample(op: Any, batched: list[bool], *inputs: Tensor, **options: Any) -> Tensor:
    pairs = list(zip(inputs, batched, strict=True))
    count = len(inputs[batched.index(True)])
    return stack([op(*(x[i] if flag else x for x, flag in pairs), **options) for i in range(count)])


@primitive(
    values=lambda g, x, pattern, transposed: sampled_product(*((x, g) if transposed else (g, x)), pattern=pattern),
    x=lambda g, values, pattern, transposed: sparse_product(values, g, pattern=pattern, transposed=not transposed),
    structure="bilinear",
    batching=_batched_product,
    composite=_gathered_product,
    cpu_only=True,
)
def sparse_product(values: np.ndarray, x: np.ndarray, *, pattern: Pattern, transposed: bool) -> np.ndarray:
    """A sparse matrix, or its transpose, times a matrix x of the same dtype."""
    return kernels.sparse_product(values, x, *(pattern.by_columns if transposed else pattern.by_rows))


def _gathered_samples(a: Tensor, b: Tensor, *, pattern: Pattern) -> Tensor:
    rows, columns = _lines(pattern, False, a)
    return (a.index_select(0, rows) * b.index_select(0, columns)).sum(1).to(a.dtype)


@primitive(
    a=lambda g, b, pattern: sparse_product(g, b, pattern=pattern, transposed=False),
    b=lambda g, a, pattern: sparse_product(g, a, pattern=pattern, transposed=True),
    structure="bilinear",
    composite=_gathered_samples,
    cpu_only=True,
)
def sampled_product(a: np.ndarray, b: np.ndarray, *, pattern: Pattern) -> np.ndarray:
    """The elements of a @ b.T at the entries of a pattern."""
    return kernels.sampled_product(a, b, *pattern.compact)


def times_dense(pattern: Pattern, values: Tensor, dense: Operand, *, from_right: bool = False) -> Tensor:
    """`matmul` of a sparse matrix and a dense vector, matrix or stack; or `from_right`, of the dense one and it."""
    values, x = promoted((values, dense))
    dim = -1 if from_right or x.ndim == 1 else -2
    if len(pattern.shape) != 2 or values.ndim != 1:
        raise InputError(f"matmul: the sparse factor must have two sparse dimensions, not shape {pattern.shape}")
    if not x.ndim or x.shape[dim] != pattern.shape[not from_right]:
        left, right = (x.shape, pattern.shape) if from_right else (pattern.shape, x.shape)
        raise InputError(f"matmul: shapes {left} and {right} cannot be multiplied")
    if x.dtype in dtypes.BOOLEAN:
        raise DtypeError("matmul is not defined for sparse bool tensors")
    if values.device is not x.device:
        raise RuntimeError(f"matmul: the sparse factor is on {values.device}, and the dense one on {x.device}")
    if x.ndim == 2 and not from_right:
        return sparse_product(values, x, pattern=pattern, transposed=False)
    x = x.movedim(dim, 0)
    columns = x.reshape(x.shape[0], math.prod(x.shape[1:]))
    product = sparse_product(values, columns, pattern=pattern, transposed=from_right)
    return product.reshape(product.shape[0], *x.shape[1:]).movedim(0, dim).contiguous()


def scipy_times_dense(matrix: Any, dense: Tensor, *, from_right: bool = False) -> Tensor:
    """`times_dense` for one of SciPy's sparse matrices."""
    pattern, values = scipy_entries(matrix, "matmul")
    return times_dense(pattern, wrap(values).to(dense.device), dense, from_right=from_right)

"""Matrix products in which a factor is sparse."""

from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core import Operand, Tensor, as_operand
from autodiff.errors import InputError
from autodiff.ops.declare import Scalar, in_fallback, method
from autodiff.ops.elementwise import promoted
from autodiff.ops.product import products
from autodiff.ops.product.sparse_products import sampled_product, scipy_times_dense, times_dense
from autodiff.ops.product.sparsity import Pattern, is_scipy_sparse
from autodiff.sparse.construction import from_scipy, in_layout
from autodiff.sparse.tensor import SparseTensor

_REDUCTIONS = {"mean": "mean", "amax": "amax", "amin": "amin", "max": "amax", "min": "amin"}


def _check_factors(a: Tensor, b: Tensor, ranks: tuple[int, int], name: str) -> None:
    if (a.ndim, b.ndim) != ranks or a.shape[-1] != b.shape[-min(b.ndim, 2)] or a.shape[:-2] != b.shape[:-2]:
        raise InputError(
            f"{name}: expected matching tensors of {ranks[0]} and {ranks[1]} dimensions, got {a.shape} and {b.shape}"
        )
    if any(isinstance(x, SparseTensor) and x.dense_dim() for x in (a, b)):
        raise InputError(f"{name}: a sparse factor must have no dense dimensions")


def matches(keys: np.ndarray, ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions (i, j) of all pairs with `keys[i] == ordered[j]`, where `ordered` is sorted."""
    stops = np.searchsorted(ordered, keys, "right")
    counts = stops - np.searchsorted(ordered, keys)
    first = np.repeat(np.arange(len(keys)), counts)
    return first, np.arange(len(first)) + np.repeat(stops - np.cumsum(counts), counts)


def _sparse_times_sparse(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """Each entry (i, k) of a meets the run of b's entries in row k."""
    _check_factors(a, b, (2, 2), "matmul")
    (left, left_values), (right, right_values) = a.coalesce()._entries(), b.coalesce()._entries()
    first, second = matches(left.indices[1], right.indices[0])
    pattern = Pattern.checked([left.indices[0, first], right.indices[1, second]], (a.shape[0], b.shape[1]), "matmul")
    terms = left_values[a._constant(first)] * right_values[a._constant(second)]
    return in_layout(SparseTensor(pattern, terms).coalesce(), a.layout)


def matmul(input: Operand, other: Operand) -> Tensor:
    """The product of two matrices or stacks, of which one or both are sparse. It is sparse only if both are."""
    input, other = (from_scipy(x) if is_scipy_sparse(x) else x for x in (input, other))
    if not isinstance(input, SparseTensor):
        assert isinstance(other, SparseTensor)
        return times_dense(*other._entries(), input, from_right=True)
    if isinstance(other, SparseTensor):
        return _sparse_times_sparse(input, other)
    return bmm(input, other) if input.ndim == 3 else times_dense(*input._entries(), other)


def mm(input: Tensor, mat2: Operand, reduce: str = "sum") -> Tensor:
    """(m, k) @ (k, n), where either may be sparse. Gradients reach a sparse factor only at its entries.

    reduce: for a sparse `input` and a dense `mat2`, "mean", "amax" or "amin" in place of the sum over a row's entries.
    """
    a, b = as_operand(input), as_operand(mat2)
    _check_factors(a, b, (2, 2), "mm")
    if reduce == "sum":
        return matmul(a, b) if isinstance(a, SparseTensor) or isinstance(b, SparseTensor) else products.mm(a, b)
    if reduce not in _REDUCTIONS or not isinstance(a, SparseTensor) or isinstance(b, SparseTensor):
        raise InputError(f'mm: reduce is "sum", or for sparse times dense "mean", "amax" or "amin"; got {reduce!r}')
    pattern, values = a.coalesce()._entries()
    if reduce == "mean":
        return times_dense(pattern, values, b) / a._constant(np.diff(pattern.by_rows.starts).clip(1)[:, None])
    rows, columns = map(a._constant, pattern.indices)
    terms = values.unsqueeze(1) * b[columns]
    zeros = terms.new_zeros(a.shape[0], b.shape[1])
    return zeros.scatter_reduce(0, rows.unsqueeze(1).expand_as(terms), terms, _REDUCTIONS[reduce], include_self=False)


spmm = dsmm = mm


def mv(input: Tensor, vec: Operand) -> Tensor:
    """(m, k) @ (k,)."""
    _check_factors(input, as_operand(vec), (2, 1), "mv")
    return matmul(input, vec)


def bmm(input: Tensor, mat2: Operand) -> Tensor:
    """A sparse (batch, m, k) @ a dense (batch, k, n), as one matrix with a block on its diagonal for each sample."""
    _check_factors(input, dense := as_operand(mat2), (3, 3), "bmm")
    if not isinstance(input, SparseTensor) or isinstance(dense, SparseTensor):
        raise InputError("bmm: only the first factor may be sparse")
    (pattern, values), (count, m, k) = input._entries(), input.shape
    sample, rows, columns = pattern.indices
    blocks = Pattern(np.stack([sample * m + rows, sample * k + columns]), (count * m, count * k))
    return times_dense(blocks, values, dense.flatten(0, 1)).unflatten(0, (count, m))


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """beta * input + alpha * mm(mat1, mat2), where any of them may be sparse."""
    return products._scaled_sum(input, mm(mat1, mat2), beta, alpha, "addmm")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias."""
    product = input.to(weight.dtype) @ weight.t()
    return product if bias is None else product + bias


def sampled_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """beta * input + alpha * (mat1 @ mat2), for dense (m, k) and (k, n), found only at the entries of `input`."""
    a, b = promoted((mat1, mat2))
    _check_factors(a, b, (2, 2), "sampled_addmm")
    if not isinstance(input, SparseTensor) or input.dense_dim() or input.shape != (a.shape[0], b.shape[1]):
        raise InputError(f"sampled_addmm: input must be a sparse matrix of shape {(a.shape[0], b.shape[1])}")
    dtype = dtypes.promote_types(input.dtype, a.dtype)
    mask = in_fallback(input).coalesce() if input.is_sparse else in_fallback(input)
    pattern, values = mask._entries()
    product = sampled_product(in_fallback(a), in_fallback(b).t(), pattern=pattern)
    return mask._with(products._scaled_sum(values, product, beta, alpha, "sampled_addmm").to(dtype))


@method
def __rmatmul__(tensor: Tensor, other: Any) -> Tensor:
    return scipy_times_dense(other, tensor) if is_scipy_sparse(other) else products.matmul(other, tensor)

"""Matrix products."""

import math
from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Piece, Primitive, Tensor, Total, primitive
from autodiff.core.gradients import fit
from autodiff.errors import InputError
from autodiff.kernels import tuning
from autodiff.ops.declare import Scalar, alias, axis, in_fallback, one_pass, op
from autodiff.ops.elementwise import check_broadcast, promoted
from autodiff.ops.pointwise.arithmetic import bind_operator
from autodiff.ops.product.sparse_products import scipy_times_dense
from autodiff.ops.product.sparsity import is_scipy_sparse
from autodiff.ops.shape.joining import cat, stack
from autodiff.ops.shape.view_primitives import _reshape
from autodiff.ops.shape.views import swap_last
from autodiff.ops.tensors.conversion import cast

_times = one_pass(lambda x, y: x * y)
_matmul: Primitive = primitive(
    a=lambda g, b: _matmul(g, swap_last(b)),
    b=lambda g, a: _matmul(swap_last(a), g),
    structure="bilinear",
    batching="broadcast",
    on_arrays=True,
)(kernels.matmul)


@primitive(
    a=lambda g, b: _matmul(g.to(b.dtype), swap_last(b)),
    b=lambda g, a: _matmul(swap_last(a), g.to(a.dtype)),
    structure="bilinear",
    batching="broadcast",
)
def _unrounded_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return kernels.unrounded_matmul(a, b)


@primitive(
    a=lambda g, v: _matmul(g[:, None], v[None]),
    v=lambda g, a: _times_vector(swap_last(a), g),
    structure="bilinear",
    batching=lambda batched, a, v: _matmul(a, v.unsqueeze(-1)).squeeze(-1),
    on_arrays=True,
)
def _times_vector(a: np.ndarray, v: np.ndarray) -> np.ndarray:
    return kernels.matmul(a, v[:, None])[:, 0]


@primitive(
    a=lambda g, b: _times(g, b),
    b=lambda g, a: _times(g, a),
    structure="bilinear",
    batching=lambda batched, a, b: _matmul(a.unsqueeze(-2), b.unsqueeze(-1))[..., 0, 0],
    on_arrays=True,
)
def _inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return kernels.matmul(a[None], b[:, None]).reshape(())


@op
def matmul(input: Tensor, other: Operand) -> Tensor:
    """(..., m, k) @ (..., k, n), with the leading axes broadcast. A vector counts as one row, or one column."""
    if isinstance(other, Tensor) and input._array.dtype is other._array.dtype:
        a, b = input, other
    elif is_scipy_sparse(other):
        return scipy_times_dense(other, input, from_right=True)
    else:
        a, b = promoted((input, other))
    left, right = a._array.shape, b._array.shape
    if len(left) == 2 == len(right) and left[1] == right[0]:
        if left[0] * right[1] > tuning.FUSED_PRODUCT_ELEMENTS and left[1]:
            return _matmul.deferred((left[0], right[1]), a, b)
        return _matmul.call(a, b)
    if not left or not right or left[-1] != right[-min(len(right), 2)]:
        raise InputError(f"matmul: shapes {left} and {right} cannot be multiplied")
    if len(left) == 2 and len(right) == 1:
        return _times_vector.call(a, b)
    if len(left) == 1 == len(right):
        return _inner.call(a, b)
    if len(right) <= 2:
        # One tall product, whose gradient for b needs no sum over the stack.
        rows = _reshape(a, shape=(math.prod(left[:-1]), left[-1]))
        product = _matmul(rows, b if len(right) == 2 else _reshape(b, shape=(*right, 1)))
        return _reshape(product, shape=(*left[:-1], *right[1:]))
    if left[:-2] != right[:-2]:
        check_broadcast("matmul", left[:-2], right[:-2])
    return _matmul(a, b) if len(left) > 1 else _matmul(_reshape(a, shape=(1, *left)), b).squeeze(-2)


bind_operator("matmul", matmul)


def _factors(first: Operand, second: Operand, ranks: tuple[int, int], name: str) -> list[Tensor]:
    """Two tensors of one dtype that have the given numbers of axes, and can be multiplied without broadcasting."""
    a, b = promoted((first, second))
    if (a.ndim, b.ndim) != ranks or a.shape[-1] != b.shape[-min(b.ndim, 2)] or a.shape[:-2] != b.shape[:-2]:
        raise InputError(
            f"{name}: expected matching tensors of {ranks[0]} and {ranks[1]} dimensions, got {a.shape} and {b.shape}"
        )
    return [a, b]


@op
def mm(input: Tensor, mat2: Operand) -> Tensor:
    """(m, k) @ (k, n)."""
    return matmul(*_factors(input, mat2, (2, 2), "mm"))


@op
def bmm(input: Tensor, mat2: Operand) -> Tensor:
    """(batch, m, k) @ (batch, k, n)."""
    return _matmul(*_factors(input, mat2, (3, 3), "bmm"))


@op
def mv(input: Tensor, vec: Operand) -> Tensor:
    """(m, k) @ (k,)."""
    return matmul(*_factors(input, vec, (2, 1), "mv"))


@op(accumulates=True)
def dot(input: Tensor, tensor: Operand) -> Tensor:
    """The sum of the products of two vectors of one length."""
    a, b = _factors(input, tensor, (1, 1), "dot")
    return (a * b).sum().to(a.dtype)


@op
def vdot(input: Tensor, other: Operand) -> Tensor:
    """`dot`, with the first vector conjugated."""
    a, b = _factors(input, other, (1, 1), "vdot")
    return dot(a.conj() if a.is_complex() else a, b)


@op
def outer(input: Tensor, vec2: Operand) -> Tensor:
    """The (m, n) products of the elements of vectors (m,) and (n,)."""
    a, b = promoted((input, vec2))
    if a.ndim != 1 or b.ndim != 1:
        raise InputError(f"outer: expected two vectors, got shapes {a.shape} and {b.shape}")
    return a.unsqueeze(1) * b


ger = alias(outer, "ger")


def _scaled_sum(term: Tensor, product: Tensor, beta: Scalar, alpha: Scalar, name: str) -> Tensor:
    """beta * term + alpha * product. If beta is 0 the term is left out, with any NaN in it."""
    if check_broadcast(name, term.shape, product.shape) != product.shape:
        raise InputError(f"{name}: shape {term.shape} does not broadcast to that of the product, {product.shape}")
    term = term.masked_fill(True, 0) if beta == 0 else term if beta == 1 else in_fallback(term) * beta
    return (product if alpha == 1 else product * alpha) + term


def _plus_product(term: Tensor, factors: list[Tensor], beta: Scalar, alpha: Scalar, name: str) -> Tensor:
    """`_scaled_sum` with the product of two factors. 16-bit floats are rounded only at the end.

    Attention relies on that, when it lets `alpha` bring a product back into the range of float16.
    """
    a, b = factors
    is_narrow = a.dtype in dtypes.NARROW_FLOATS
    if not is_narrow:
        product = matmul(a, b)
    else:
        product = _unrounded_matmul(a, b) if b.ndim > 1 else _unrounded_matmul(a, b.unsqueeze(1)).squeeze(1)
    if name == "addbmm":
        product = product.sum(0).to(product.dtype)
    total = _scaled_sum(term, product, beta, alpha, name)
    if not is_narrow:
        return total
    return total.to(dtypes.common_dtype(frozenset([(0, a.dtype), (0 if term.ndim else 1, term.dtype)])))


@op(inplace=True)
def addmm(input: Tensor, mat1: Operand, mat2: Operand, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """beta * input + alpha * mm(mat1, mat2)."""
    return _plus_product(input, _factors(mat1, mat2, (2, 2), "addmm"), beta, alpha, "addmm")


@op(inplace=True)
def addmv(input: Tensor, mat: Operand, vec: Operand, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """beta * input + alpha * mv(mat, vec)."""
    return _plus_product(input, _factors(mat, vec, (2, 1), "addmv"), beta, alpha, "addmv")


@op(inplace=True, accumulates=True)
def addr(input: Tensor, vec1: Operand, vec2: Operand, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """beta * input + alpha * outer(vec1, vec2)."""
    return _scaled_sum(input, outer(vec1, vec2), beta, alpha, "addr")


@op(inplace=True)
def baddbmm(input: Tensor, batch1: Operand, batch2: Operand, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """beta * input + alpha * bmm(batch1, batch2)."""
    return _plus_product(input, _factors(batch1, batch2, (3, 3), "baddbmm"), beta, alpha, "baddbmm")


@op(inplace=True)
def addbmm(input: Tensor, batch1: Operand, batch2: Operand, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """beta * input + alpha * bmm(batch1, batch2).sum(0)."""
    return _plus_product(input, _factors(batch1, batch2, (3, 3), "addbmm"), beta, alpha, "addbmm")


@op(accumulates=True)
def cross(input: Tensor, other: Operand, dim: int | None = None) -> Tensor:
    """The cross products of the vectors along `dim` (default: the first axis of length 3); the other axes broadcast."""
    a, b = promoted((input, other))
    dim = axis((a.shape.index(3) if 3 in a.shape else 0) if dim is None else dim, a.ndim, "cross")
    if a.ndim != b.ndim or not a.ndim or a.shape[dim] != 3 or b.shape[dim] != 3:
        raise InputError(f"cross: shapes {a.shape} and {b.shape} need equally many axes, and length 3 at dim {dim}")
    u, v = a.unbind(dim), b.unbind(dim)
    return stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], dim)


class Outer(Piece):
    """`gradient.T @ where` for two float arrays or, if `where` is None, the sum of the rows of `gradient`.

    Deferring it turns the thin products of a weight that serves in a loop into one large product.
    """

    @classmethod
    def add_all(cls, pieces: Sequence, total: Total, on_tensors: bool, cache: dict) -> None:
        matrices = [piece.gradient for piece in pieces]
        arrays = [x._array if isinstance(x, Tensor) and x._node is x._trace is None else x for x in matrices]
        # A cell's weights and biases all need the same rows.
        earlier, rows = cache.get(cls, ((), None))
        if len(earlier) != len(arrays) or not all(map(is_, earlier, arrays)):
            _, rows = cache[cls] = arrays, _rows_of(matrices)
        # A cell in 16 bits gives its rows in float32, so each result is fitted to its weight's dtype.
        if pieces[0].where is None:
            total.add(fit(rows, total.node, None))  # not owned: the sum of one row is that row
        else:
            inputs = _rows_of([piece.where for piece in pieces])
            inputs = inputs if inputs.dtype == rows.dtype else cast.call(inputs, dtype=rows.dtype)
            total.add(fit(_matmul(swap_last(rows), inputs), total.node, None), owned=True)


def _rows_of(matrices: list) -> Any:
    first = matrices[0]
    if type(first) is not np.ndarray:
        return cat(matrices, -2) if isinstance(first, Tensor) else kernels.join(*matrices, dim=-2)
    # In C order, and with less Python for each of a loop's many small matrices than `join` has.
    return np.concatenate(matrices, out=kernels.empty((sum(map(len, matrices)), first.shape[1]), first.dtype))

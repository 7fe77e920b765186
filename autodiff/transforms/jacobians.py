"""Whole derivatives, each found in batches of rows or columns, and what follows from them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import dtypes, marks
from autodiff.core import Tensor, wrap
from autodiff.dtypes import float_info
from autodiff.kernels import tuning, widened
from autodiff.ops.shape.joining import cat
from autodiff.transforms.batching import vmap
from autodiff.transforms.boundary import is_differentiable, like_inputs, matching, to_tensor
from autodiff.transforms.forward import jvp
from autodiff.transforms.reverse import Argnums, Linearization, grad, history, of_arguments, vjp
from autodiff.trees.parameters import leaves, map_leaves, refill

__all__ = ["hessian", "hvp", "is_convex", "jacfwd", "jacobian", "jacrev", "taylor"]


def _over_basis(product: Callable, like: Tensor, chunk_size: int) -> list[Any]:
    """`product` gives a list of tensors and Nones. Stack each over the unit vectors in the shape of `like`."""
    size = like.numel()
    if size == 1:
        return [y if y is None else y[None] for y in product(like.new_ones(like.shape))]
    chunks = []
    for start in range(0, size or 1, chunk_size):
        count = min(chunk_size, size - start)
        units = np.eye(count, size, start, like.dtype).reshape(count, *like.shape)
        chunks.append(vmap(product)(wrap(units).to(like.device)))
    return [ys[0] if len(ys) == 1 or ys[0] is None else cat(ys) for ys in zip(*chunks, strict=True)]


def _check_real(tree: Any, caller: str) -> None:
    if any(is_differentiable(x) and to_tensor(x).dtype in dtypes.COMPLEX for x in leaves(tree)):
        raise TypeError(f"{caller}: a complex function has no single Jacobian; split it into real and imaginary parts")


def jacrev(func: Callable, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Callable:
    """The function that gives the Jacobian of `func`, of shape (*output shape, *input shape), by reverse mode.

    For trees it gives the output's tree, with the input's tree at each leaf. `func` runs once. Rows are found
    `chunk_size` at a time: by default, as many as keep memory bounded.
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"jacobian: chunk_size must be at least 1, got {chunk_size}")

    @marks.transform
    @functools.wraps(func)
    def derivative(*args: Any, **kwargs: Any) -> Any:
        partial, x = of_arguments(func, argnums, args, kwargs, "jacobian")
        linear = Linearization(partial, x, has_aux, "jacobian")
        _check_real((x, linear.value), "jacobian")
        outputs, nodes = leaves(linear.value), history(linear.roots, linear.start)[0]
        widest = max([1, *(math.prod(node.shape) for node in nodes if node.dtype is not None)])
        rows_at_once = chunk_size or max(1, tuning.JACOBIAN_ELEMENTS // widest)

        def block(y: Tensor, position: int) -> Any:
            def row(unit: Tensor) -> list:
                return linear.pull([unit if i == position else None for i in range(len(outputs))])

            stacks = _over_basis(row, y, rows_at_once)
            return refill(x, [rows if rows is None else rows.reshape(y.shape + rows.shape[1:]) for rows in stacks])

        blocks = [block(y, i) if is_differentiable(y) else None for i, y in enumerate(outputs)]
        result = refill(linear.value, blocks)
        return like_inputs((result, linear.aux) if has_aux else result, x)

    return derivative


jacobian = jacrev


def jacfwd(func: Callable, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error") -> Callable:
    """`jacrev` by forward mode, which is faster for more outputs than inputs."""

    @marks.transform
    @functools.wraps(func)
    def derivative(*args: Any, **kwargs: Any) -> Any:
        partial, x = of_arguments(func, argnums, args, kwargs, "jacfwd")
        given = leaves(x)
        inputs = [to_tensor(leaf) for leaf in given if is_differentiable(leaf)]
        if not inputs:
            raise TypeError("jacfwd: only float values have derivatives, and the argument holds none")

        def columns(*units: Tensor) -> tuple:
            remaining = iter(units)
            tangent = refill(x, [next(remaining) if is_differentiable(leaf) else None for leaf in given])
            value, pushed, *aux = jvp(partial, (x,), (tangent,), has_aux=has_aux)
            _check_real((x, value), "jacfwd")
            return pushed, aux

        # One basis spans all the inputs, so that `func` runs once.
        ends = np.cumsum([0, *(leaf.numel() for leaf in inputs)]).tolist()
        units = [
            wrap(np.eye(ends[-1], leaf.numel(), -start, leaf.dtype).reshape(ends[-1], *leaf.shape)).to(leaf.device)
            for leaf, start in zip(inputs, ends, strict=False)
        ]
        pushed, aux = vmap(columns, out_dims=(-1, None), randomness=randomness)(*units)

        def blocks(y: Tensor | None) -> Any:
            if y is None:
                return None
            pieces = zip(y.split([leaf.numel() for leaf in inputs], -1), inputs, strict=True)
            shaped = (piece.reshape(y.shape[:-1] + leaf.shape) for piece, leaf in pieces)
            return refill(x, [next(shaped) if is_differentiable(leaf) else None for leaf in given])

        result = map_leaves(blocks, pushed)
        return like_inputs((result, *aux) if has_aux else result, x)

    return derivative


def hessian(func: Callable, argnums: Argnums = 0, *, has_aux: bool = False) -> Callable:
    """The function that gives the Hessian of `func`, of shape (*output shape, *input shape, *input shape)."""
    return jacrev(jacrev(func, argnums, has_aux=has_aux), argnums, has_aux=has_aux)


def hvp(f: Callable, x: Any, v: Any) -> Any:
    """The Hessian of `f`, which returns one real number, at `x`, times `v`; at the cost of a few gradients."""
    return vjp(grad(f), x)[1](v)[0]


def taylor(f: Callable, x0: Any, order: int = 2) -> Callable:
    """The Taylor polynomial of `f` about `x0`, as a function of x: f + ∇fᵀh + ½hᵀHh + ..., where h = x - x0.

    It takes derivatives along h alone, and never forms a Jacobian. Each order costs two to three times the last.
    """
    if order < 0:
        raise ValueError(f"taylor: the order cannot be negative, got {order}")

    def polynomial(x: Any) -> Any:
        ends = zip(matching(x, x0, "taylor", "point"), leaves(x0), strict=True)
        step = refill(x0, [None if end is None else end - to_tensor(start) for end, start in ends])

        def derivatives(point: Any, count: int) -> list:
            """Those of orders 0 to `count` along the step."""
            if not count:
                return [f(point)]
            lower, pushed = jvp(lambda point: derivatives(point, count - 1), (point,), (step,))
            return [*lower, pushed[-1]]

        terms = derivatives(x0, order)
        columns = zip(*map(leaves, terms), strict=True)
        sums = [sum(term / math.factorial(k) for k, term in enumerate(column)) for column in columns]
        return like_inputs(refill(terms[0], sums), (x0, x))

    return polynomial


def is_convex(f: Callable, points: Any, *, strict: bool = False, rtol: float | None = None) -> bool:
    """Whether the Hessian of `f` is positive semi-definite (if `strict`, definite) at each of `points`, (n, *shape).

    False disproves convexity; True speaks only for those points, and cannot see kinks. Eigenvalues within `rtol` of
    the largest (default: the rounding error of the dtype) count as 0.
    """
    if not len(points):
        raise ValueError("is_convex: there are no points")
    for point in points:
        x = point if isinstance(point, Tensor) else np.asarray(point, np.float64)
        size = math.prod(x.shape)
        matrix = to_tensor(jacrev(grad(f))(x)).numpy().reshape(size, size)
        if not np.isfinite(matrix).all():
            raise ValueError(f"is_convex: the Hessian is not finite at {point}")
        eigenvalues = np.linalg.eigvalsh(widened(matrix))
        noise = np.abs(eigenvalues).max() * (10 * size * float_info(matrix.dtype).eps if rtol is None else rtol)
        if eigenvalues[0] <= noise if strict else eigenvalues[0] < -noise:
            return False
    return True

"""Function in, function out: `vjp`, `grad`, `jvp` and `vmap`. They nest in any order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from autodiff import dtypes
from autodiff.core.backward import backpropagate
from autodiff.core.gradients import conjugated
from autodiff.core.modes import mode, using
from autodiff.core.tensor import Tensor, as_operand, snapshot
from autodiff.ops.creation import ones_like
from autodiff.transforms.levels import Batch, Forward, Reverse, zeros_for
from autodiff.transforms.trees import leaves, map_leaves, refill

__all__ = ["grad", "jvp", "vjp", "vmap"]


def vjp(f: Callable, *xs: Any) -> tuple[Any, Callable]:
    """`f(*xs)`, and the function from a gradient of that value to a tuple with the gradient for each of `xs`."""
    with Reverse() as level, using(grad=True):
        pairs = [level.track(as_operand(x)) for x in leaves(xs)]
        out = f(*refill(xs, (x for x, _ in pairs)))
        values, roots = level.unwrap(leaves(out))

    def pullback(gradient: Any) -> tuple:
        seeds = [conjugated(as_operand(g)) for g in leaves(gradient)]
        found = backpropagate(roots, seeds, retain=True, create_graph=mode.grad, on_tensors=True)
        return refill(xs, (conjugated(found.get(node, zeros_for(node))).clone() for _, node in pairs))

    return refill(out, values), pullback


def grad(f: Callable, argnums: int = 0) -> Callable:
    """The function that gives the gradient of `f`, which returns one number, for argument `argnums`."""

    @functools.wraps(f)
    def gradient(*args: Any) -> Any:
        value, pullback = vjp(lambda x: f(*args[:argnums], x, *args[argnums + 1 :]), args[argnums])
        if not isinstance(value, Tensor) or value.shape or value.dtype.kind != "f":
            raise ValueError(f"grad: the function must return one real number, not {value!r}")
        return pullback(ones_like(value))[0]

    return gradient


def jvp(f: Callable, xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*xs)`, and its derivative along `tangents`, which have the shapes of `xs`."""
    with Forward() as level:
        pairs = zip(leaves(xs), leaves(tangents), strict=True)
        out = f(*refill(xs, (level.lift(snapshot(as_operand(x)), snapshot(as_operand(t))) for x, t in pairs)))
        values, found = level.unwrap(leaves(out))
    pushed = [
        t.clone() if t is not None else zeros_for(x).clone() if dtypes.is_inexact(x.dtype) else None
        for x, t in zip(values, found, strict=True)
    ]
    return refill(out, values), refill(out, pushed)


def vmap(f: Callable, in_dims: int | Sequence[int | None] = 0) -> Callable:
    """The function that applies `f` to each slice along `in_dims` (None: the whole argument) and stacks the results."""

    @functools.wraps(f)
    def mapped(*args: Any) -> Any:
        dims = in_dims if isinstance(in_dims, Sequence) else [in_dims] * len(args)
        moved = [x if dim is None else as_operand(x).movedim(dim, 0) for x, dim in zip(args, dims, strict=True)]
        sizes = {len(x) for x, dim in zip(moved, dims, strict=True) if dim is not None}
        if len(sizes) != 1:
            raise ValueError(f"vmap: the mapped axes must have one length, got {sorted(sizes)}")
        with Batch(sizes.pop()) as level:
            out = f(*(x if dim is None else level.lift(snapshot(x)) for x, dim in zip(moved, dims, strict=True)))

            def stacked(x: Tensor) -> Tensor:
                (value,), (batched,) = level.unwrap([x])
                return value if batched else value.expand(level.size, *value.shape).clone()

            return map_leaves(stacked, out)

    return mapped

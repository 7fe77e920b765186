"""Giving tensors enough axes, or a common shape."""

from collections.abc import Sequence
from typing import Any

from autodiff.core import Operand, Tensor, as_operand
from autodiff.errors import InputError
from autodiff.ops.declare import Sizes, function, sizes
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.routes.records import remembered

__all__ = ["atleast_1d", "atleast_2d", "atleast_3d", "broadcast_shapes", "broadcast_tensors", "meshgrid"]


def listed(tensors: Sequence[Operand]) -> list[Tensor]:
    """Tensors passed one by one or as one sequence."""
    return [as_operand(x) for x in (tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors)]


def _at_least(tensors: Sequence[Operand], keys: Sequence[Any]) -> Any:
    """Each tensor indexed by the key for its number of axes, if there is one."""
    results = tuple(x[keys[x.ndim]] if x.ndim < len(keys) else x for x in listed(tensors))
    return results[0] if len(tensors) == 1 and not isinstance(tensors[0], Sequence) else results


def atleast_1d(*tensors: Operand) -> Any:
    """Each tensor with at least one axis: () becomes (1,). Several tensors give a tuple."""
    return _at_least(tensors, [None])


def atleast_2d(*tensors: Operand) -> Any:
    """Each tensor with at least two axes: (n,) becomes (1, n). Several tensors give a tuple."""
    return _at_least(tensors, [(None, None), None])


def atleast_3d(*tensors: Operand) -> Any:
    """Each tensor with at least three axes: (n,) becomes (1, n, 1), and (m, n) becomes (m, n, 1)."""
    return _at_least(tensors, [(None, None, None), (None, ..., None), (..., None)])


def broadcast_shapes(*shapes: Sizes) -> tuple[int, ...]:
    """The shape that all `shapes` broadcast to."""
    return check_broadcast("broadcast_shapes", *(sizes((shape,), "broadcast_shapes") for shape in shapes))


@remembered
def broadcast_tensors(*tensors: Operand) -> tuple[Tensor, ...]:
    """Each tensor expanded to the shape that all broadcast to."""
    members = [as_operand(x) for x in tensors]
    shape = check_broadcast("broadcast_tensors", *(x.shape for x in members))
    return tuple(x.expand(shape) for x in members)


@function
def meshgrid(*tensors: Operand, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each of k vectors expanded to the grid of all. "ij" gives vector i axis i, and "xy" swaps the first two."""
    vectors = listed(tensors)
    if indexing not in (None, "ij", "xy") or not vectors or any(x.ndim > 1 for x in vectors):
        raise InputError(
            f"meshgrid: expected vectors, and 'ij' or 'xy'; got {[x.shape for x in vectors]}, {indexing!r}"
        )
    dims = list(range(len(vectors)))
    if indexing == "xy":
        dims[:2] = dims[1::-1]
    lines = [x.reshape([x.numel() if i == dims[k] else 1 for i in range(len(dims))]) for k, x in enumerate(vectors)]
    return broadcast_tensors(*lines)

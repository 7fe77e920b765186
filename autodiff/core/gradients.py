"""What the engine does with the gradients that rules return: undo broadcasting, cast, mask and add up."""

import functools
import math
from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np
from numpy import ndarray

from autodiff import dtypes, kernels
from autodiff.core.storage import replay
from autodiff.core.tape import Masked, Node, OfOutput, Outer, Owned, Partial, Scattered, Sliced
from autodiff.core.tensor import Tensor, wrap
from autodiff.kernels import tuning
from autodiff.kernels.arrays import DeviceArray
from autodiff.kernels.formula import Formula
from autodiff.ops.index.indexing import add_scattered, scatter_sum
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.product.products import _matmul
from autodiff.ops.reduce.reductions import sum_to
from autodiff.ops.shape.joining import _cat
from autodiff.ops.shape.views import _expand, _permute, _reshape, assemble, basic_index, empty_for, swap_last
from autodiff.ops.tensors.conversion import cast

# What a Total only collects.
PIECES = {OfOutput, Outer, Scattered, Sliced}
_ARRAYS = (ndarray, DeviceArray)
_ADD = Formula(lambda x, y: x + y, 2)
_KEEP = Formula(lambda mask, x: where(mask, x, 0), 2)


def _starts_with_reshape(piece: Partial) -> bool:
    return bool(piece.steps) and piece.steps[0][0] is _reshape


class Total:
    """A node's gradient while it is more than one plain array."""

    __slots__ = ("dense", "mask", "node", "owned", "pieces")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.dense: Any = None
        # Whether `dense` is the engine's own, so that it may add in place.
        self.owned = False
        # Holds while every term so far has had a mask.
        self.mask: Any = None
        self.pieces: list[Partial] = []

    def add(self, gradient: Any) -> "Total":
        kind = type(gradient)
        if kind in PIECES:
            self.pieces.append(gradient)
        elif kind is Total:
            self.pieces += gradient.pieces
            if gradient.dense is not None:
                self._add_dense(gradient.dense, gradient.mask, gradient.owned)
        elif kind is Masked:
            self._add_dense(gradient.gradient, gradient.where, False)
        elif kind is Owned:
            self._add_dense(gradient.gradient, None, True)
        else:
            self._add_dense(gradient, None, False)
        return self

    def _add_dense(self, term: Any, mask: Any, owned: bool) -> None:
        if self.dense is None:
            self.dense, self.mask, self.owned = term, mask, owned
            return
        self.mask = None if mask is None or self.mask is None else self.mask | mask
        if owned:
            self.dense, term, self.owned = term, self.dense, True
        if not isinstance(self.dense, _ARRAYS):
            self.dense = self.dense + term
        elif not self.owned:
            self.dense = kernels.evaluate(_ADD, self.dense, term)
            self.owned = isinstance(self.dense, _ARRAYS)
        else:
            kernels.add_into(self.dense, term)

    def pass_through_view(self) -> list[Partial] | None:
        """If the node is a view of which a few small pieces were read: those pieces, as gradients of its source.

        Filling in the zeros here would make a loop over `x.T[t]` or `h[layer][t]` cost O(T²).
        """
        node, pieces = self.node, self.pieces
        if self.dense is not None or node.op not in (basic_index, _permute, _reshape):
            return None
        steps, room = tuning.DEFERRED_STEPS, tuning.DEFERRED_SHARE * math.prod(node.shape)
        for piece in pieces:
            steps, room = steps - 1 - len(piece.steps), room - piece.gradient.size
            if type(piece) is Outer or steps < 0 or room < 0:
                return None
        # A reshape is sure to alias only an array in C order, so no step may come before one.
        if any(map(_starts_with_reshape, pieces)):
            return None
        for piece in pieces:
            piece.steps = ((node.op, {"shape": node.shape} if node.op is _reshape else node.params), *piece.steps)
        return pieces

    def finish(self, on_tensors: bool, joined: list | None = None) -> tuple[Any, Any, bool]:
        """The gradient (a tuple, for an op with several outputs), its mask, and whether the engine owns it.

        `joined` is kept between calls: a cell's weights and biases all need the same rows.
        """
        node = self.node
        if not self.pieces:
            return self.dense, self.mask, self.owned
        if isinstance(self.pieces[0], OfOutput):
            outputs: list = [None] * node.shape
            for piece in self.pieces:
                earlier = outputs[piece.where]
                outputs[piece.where] = piece.gradient if earlier is None else earlier + piece.gradient
            return tuple(outputs), None, False
        kinds: dict[type, list] = {Outer: [], Sliced: [], Scattered: []}
        for piece in self.pieces:
            kinds[type(piece)].append(piece)
        outers, sliced, scattered = kinds.values()
        if outers:
            # The sum of one row is that row, which others share.
            fresh = outers[0].where is not None
            self._add_dense(_sum_of_outers(outers, [] if joined is None else joined), None, fresh)
        if not sliced and not scattered:
            return self.dense, None, self.owned
        if on_tensors:
            terms = [scatter_sum(piece.gradient, *piece.where, shape=node.shape) for piece in scattered]
            if sliced:
                keys = tuple(piece.where for piece in sliced)
                terms.append(assemble(*(piece.gradient for piece in sliced), keys=keys, shape=node.shape))
            return sum(terms[1:], terms[0] if self.dense is None else terms[0] + self.dense), None, False
        reshaped = any(map(_starts_with_reshape, self.pieces))
        if self.dense is not None:
            total = self.dense if self.owned else kernels.copy(self.dense)
            total = kernels.contiguous(total) if reshaped else total
        elif scattered or reshaped:
            total = kernels.empty(node.shape, node.dtype, like=self.pieces[0].gradient)
        else:
            total = empty_for(sliced[0].gradient, node.shape)
        places = [replay(total, piece.steps)[piece.where] for piece in sliced]
        if self.dense is None:
            kernels.assemble_into(total, places, [piece.gradient for piece in sliced])
        else:
            for place, piece in zip(places, sliced, strict=True):
                kernels.add_into(place, piece.gradient)
        for piece in scattered:
            add_scattered(replay(total, piece.steps), piece.gradient, piece.where)
        return total, None, True


def _sum_of_outers(outers: list[Outer], joined: list) -> Any:
    matrices = [piece.gradient for piece in outers]
    arrays = [x._array if isinstance(x, Tensor) and x._node is x._trace is None else x for x in matrices]
    if not (joined and len(joined[0]) == len(arrays) and all(map(is_, joined[0], arrays))):
        joined[:] = arrays, _rows_of(matrices)
    rows = joined[1]
    if outers[0].where is None:
        return sum_to(rows, rows.shape[1:])
    return _matmul(swap_last(rows), _rows_of([piece.where for piece in outers]))


def _rows_of(matrices: list) -> Any:
    first = matrices[0]
    if type(first) is not ndarray:
        return _cat(*matrices, dim=-2)
    # One call, where `_cat` makes one for each of a loop's many small matrices.
    return np.concatenate(matrices, out=kernels.empty((sum(map(len, matrices)), first.shape[1]), first.dtype))


def add(total: Any, gradient: Any, node: Node) -> Any:
    """The sum of two gradients of `node`."""
    if type(total) is Total:
        return total.add(gradient)
    if type(gradient) is Total or (type(total) is ndarray and total.size >= tuning.NATIVE_ELEMENTS):
        return Total(node).add(total).add(gradient)
    return total + gradient


@functools.lru_cache(maxsize=1024)
def _broadcasts_to(shape: tuple[int, ...], larger: tuple[int, ...]) -> bool:
    return len(shape) <= len(larger) and all(n in (1, m) for n, m in zip(shape[::-1], larger[::-1], strict=False))


def fit(gradient: Any, node: Node, source: Node | None) -> Any:
    """A gradient that a rule of `source` returned, in the shape and dtype of `node`."""
    if type(gradient) is Masked:
        dense, mask = fit(gradient.gradient, node, source), gradient.where
        if node.op is None or not (node.op.elementwise or node.op.carries_mask):
            return dense
        if not _broadcasts_to(mask.shape, node.shape):
            mask = sum_to(_expand(cast(mask, dtype=node.dtype), shape=gradient.gradient.shape), node.shape) != 0
        return Total(node).add(Masked(dense, mask))
    if isinstance(gradient, Partial):
        return Total(node).add(gradient)
    if gradient.shape != node.shape:
        if not _broadcasts_to(node.shape, gradient.shape):
            name = source.name() if source else "backward"
            raise RuntimeError(f"{name} gave a gradient of shape {gradient.shape} for an input of shape {node.shape}")
        gradient = sum_to(gradient, node.shape)
    return gradient if gradient.dtype == node.dtype else cast(gradient, dtype=node.dtype)


def pull_masked(node: Node, g: Any, mask: Any, parents: tuple, on_tensors: bool) -> Sequence:
    """The gradients of an op whose output was left out where `mask` is false: zero there, even if its slope is NaN."""
    gradients = node.op.pull(node, g, parents, on_tensors)
    if node.op.carries_mask:
        (moved,) = node.op.pull(node, _expand(cast(mask, dtype=node.dtype), shape=node.shape), parents, on_tensors)
        return [Masked(gradients[0], moved != 0)]

    def keep(gradient: Any) -> Masked:
        if isinstance(gradient, Masked):
            return Masked(gradient.gradient, gradient.where & mask)
        return Masked(where(mask, gradient, 0) if on_tensors else kernels.evaluate(_KEEP, mask, gradient), mask)

    return [None if gradient is None else keep(gradient) for gradient in gradients]


def conjugated(gradient: Any) -> Any:
    """Convert between the engine's complex gradients and PyTorch's, which users see."""
    return gradient.conj() if gradient.dtype in dtypes.COMPLEX else gradient


def run_hooks(node: Node, g: Any, mask: Any) -> tuple[Any, Any, bool]:
    """Show a node's gradient to its hooks, each of which may change or replace it."""
    on_tensors = isinstance(g, Tensor)
    shown = conjugated(g).clone() if on_tensors else wrap(kernels.copy(conjugated(g)))
    for hook in sorted((node.hooks or {}).values(), key=lambda hook: hasattr(hook, "runs_last")):
        result = hook(shown)
        if result is not None:
            if not isinstance(result, Tensor) or result.shape != node.shape or result.dtype != node.dtype:
                raise TypeError(f"a hook must return None or a {node.dtype} tensor of shape {node.shape}: {result!r}")
            shown, mask = result, None
    # Hooks may keep what they saw or returned.
    return conjugated(shown).clone() if on_tensors else kernels.copy(conjugated(shown._values("a hook"))), mask, False

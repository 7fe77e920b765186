"""Attention that is spelled out, as softmax(scale q kᵀ + mask) v, becomes the fused kernel while `compile` records.

The ops run as they are written, and the tape keeps their nodes. But the last product takes its values from the fused
kernel, and a backward pass that wants no gradient in between goes straight from there to q, k and v. The scores and
weights are then dead work. If anything does use them, `patterns.py` puts the product back.
"""

import contextlib
import functools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.core import OPS, Node, Op, Sweep, Tensor, mode, nodes_behind, tick, using, wrap
from autodiff.dtypes import LAYER_FLOATS
from autodiff.kernels import tuning
from autodiff.ops.memory import last_write
from autodiff.ops.neural.attention import attention
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.views import swap_last

_MATMUL, _SOFTMAX, _ADD, _MUL, _DIV, _WHERE = (
    OPS[name] for name in ("matmul", "softmax", "add", "mul", "div", "where")
)
STEPS = {_MATMUL, _SOFTMAX, _ADD, _MUL, _DIV, _WHERE}


class _Mask(NamedTuple):
    """Numbers to add to the scores; or if `hides` is not None, truth values, which hide a key where they equal it."""

    array: Any
    hides: bool | None = None

    def as_term(self, dtype: np.dtype) -> Tensor:
        if self.hides is None:
            return wrap(self.array)
        hidden, visible = (wrap(np.array(value, dtype)) for value in (-math.inf, 0))
        return where(wrap(self.array), *((hidden, visible) if self.hides else (visible, hidden)))


class _Scores(NamedTuple):
    """How an array came from q and kᵀ, at the time `since` or later. `between` are the nodes of the steps so far."""

    since: int
    factors: tuple[Any, Any]
    parents: tuple[Node | None, Node | None]
    between: tuple = ()
    scale: float = 1.0
    masks: tuple[_Mask, ...] = ()
    is_normalised: bool = False


class _Shortcut(NamedTuple):
    """The node of a last product, those that it may skip, the fused op's node, and the arrays that must not change."""

    last: Node
    between: tuple
    fused: Node
    arrays: list


class _Attended(Op):
    """The op of a last product's node, while it takes the shortcut. Its params are the fused op's node."""

    name, saves = attention.name, True

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        dq, dk, dv, _ = attention.pull(node.params, g, (*parents, None), on_tensors)
        dk = swap_last(dk) if on_tensors else dk.swapaxes(-1, -2)
        return [parent and gradient for parent, gradient in zip(parents, (dq, dk, dv), strict=True)]


def _is_steady(x: Tensor) -> bool:
    return type(x._array) is np.ndarray and not (x._storage is not None and x._storage.external)


class Finder:
    """Follows the ops of a recording. Its `recorder` knows the constants, and notes views and ops."""

    def __init__(self, recorder: Any) -> None:
        self._recorder = weakref.proxy(recorder)
        # By the id of each live array that may lead to attention, with the reference that removes it.
        self._scores: dict[int, tuple[_Scores, weakref.ref]] = {}
        self._shortcuts: list[_Shortcut] = []

    def _known(self, x: Tensor) -> _Scores | None:
        """How a tensor came about, unless it or what it came from has changed since."""
        if (scores := self._scores.get(id(x._array), (None,))[0]) is None or x._node is not scores.between[-1]:
            return None
        arrays = x._array, *scores.factors, *(mask.array for mask in scores.masks)
        return scores if _is_steady(x) and max(map(last_write, arrays)) < scores.since else None

    def _number(self, x: Tensor) -> float:
        """The value of a tensor that is one constant number, or else NaN."""
        is_number = x._array.size == 1 and x._node is None and not self._recorder.is_variable(x._array)
        return float(x._array.item()) if is_number else math.nan

    def note(self, op: Op, inputs: Sequence[Any], params: dict, y: Tensor) -> bool:
        """One of the `STEPS` has run. Returns whether it has ended an attention, whose values y now holds."""
        if y._array.ndim < 3 or y._array.dtype not in LAYER_FLOATS or not y._array.size or not _is_steady(y):
            return False
        if op is _MATMUL:
            if not all(_is_steady(x) and x.dtype == y.dtype and x._array.size > 0 for x in inputs):
                return False
            if (weights := self._known(inputs[0])) and weights.is_normalised:
                return self._attend(weights, inputs[0], inputs[1], y)
            q, k = inputs
            fits = q.shape[-1] <= tuning.FUSED_HEAD_FEATURES and q.shape[-2] > tuning.FEW_QUERIES
            scores = _Scores(tick(), (q._array, k._array), (q._node, k._node)) if fits else None
        else:
            scores = self._continued(op, inputs, params, y) if self._scores else None
        if scores is not None:
            known, key = self._scores, id(y._array)
            scores = scores._replace(between=(*scores.between, y._node))
            known[key] = scores, weakref.ref(y._array, lambda _: known.pop(key, None))
        return False

    def _continued(self, op: Op, inputs: Sequence[Any], params: dict, y: Tensor) -> _Scores | None:
        """The scores that an op makes of those among its inputs, if the fused kernel could make them too."""
        at, scores = next(((at, known) for at, x in enumerate(inputs) if (known := self._known(x))), (0, None))
        if scores is None or scores.is_normalised or (inputs[at].shape, inputs[at].dtype) != (y.shape, y.dtype):
            return None
        if op is _SOFTMAX:
            return scores._replace(is_normalised=True) if params == {"dim": -1, "log": False} else None
        if op is _WHERE:
            fits = self._number(inputs[3 - at]) == -math.inf and _is_steady(inputs[0])
            return scores._replace(masks=(*scores.masks, _Mask(inputs[0]._array, at == 2))) if fits else None
        other = inputs[1 - at]
        if op is _ADD:
            # The fused kernel has no gradient for its mask.
            fits = _is_steady(other) and other.dtype == y.dtype and (other._node is None or y._node is None)
            return scores._replace(masks=(*scores.masks, _Mask(other._array))) if fits else None
        number = self._number(other)
        if scores.masks or not 0 < number < math.inf or (op is _DIV and at):
            return None
        return scores._replace(scale=scores.scale * number if op is _MUL else scores.scale / number)

    def _attend(self, scores: _Scores, weights: Tensor, v: Tensor, y: Tensor) -> bool:
        if weights.shape[:-1] != y.shape[:-1] or v.shape[-1] > tuning.FUSED_HEAD_FEATURES:
            return False
        view, (q, k) = self._recorder.view, scores.factors
        operands = [
            x if x.shape[:-2] == y.shape[:-2] else view(np.broadcast_to(x, (*y.shape[:-2], *x.shape[-2:])), x)
            for x in (q, view(k.swapaxes(-1, -2), k), v._array)
        ]
        with using(grad=False):
            terms = [mask.as_term(y.dtype) for mask in scores.masks]
            operands.append(functools.reduce(operator.add, terms)._array if terms else None)
        params = {"scale": scores.scale, "causal": False}
        y._array = self._recorder.compute(attention, operands, params, None)
        # The fused kernel finds all three gradients, which does not pay if just one is wanted.
        if y._node is not None and all(scores.between) and sum(map(bool, (*scores.parents, v._node))) > 1:
            fused = attention.record(operands, (*scores.parents, v._node, None), params, y._array)
            arrays = [x for x in (*operands, weights._array) if x is not None]
            self._shortcuts.append(_Shortcut(y._node, scores.between, fused, [*map(weakref.ref, arrays)]))
        return True

    def fused_nodes(self) -> list[Node]:
        """The nodes of the fused ops, which are not on the tape but save values too."""
        return [shortcut.fused for shortcut in self._shortcuts]

    @contextlib.contextmanager
    def shortcuts(self, sweep: Sweep) -> Iterator[None]:
        """For one backward pass, take each shortcut unless that pass needs a gradient that it skips."""
        taken: dict[Node, tuple] = {}
        if self._shortcuts and not mode.grad:
            nodes = nodes_behind(sweep.roots, min(shortcut.between[0].number for shortcut in self._shortcuts))
            uses = Counter([*sweep.roots, *sweep.targets, *(parent for node in nodes for parent in node.parents)])
            for last, between, fused, arrays in self._shortcuts:
                if last not in nodes or any(node.saved is None for node in (last, *between)):
                    continue
                is_unchanged = all((x := array()) is None or last_write(x) < last.number for array in arrays)
                if is_unchanged and all(uses[node] == 1 and not node.hooks for node in between):
                    taken[last] = last.op, last.parents, last.saved, last.params, last.pull
                    last.op, last.parents, last.params, last.pull = _Attended(), fused.parents[:3], fused, None
        try:
            yield
        finally:
            for last, before in taken.items():
                was_freed = last.saved is None
                last.op, last.parents, saved, last.params, last.pull = before
                last.saved = None if was_freed else saved
            # What a pass has freed needs no shortcut any more, nor the memory that this holds.
            for shortcut in self._shortcuts:
                for node in shortcut.between if shortcut.last in taken and shortcut.last.saved is None else ():
                    node.saved = None if node.op.saves else node.saved
            self._shortcuts = [shortcut for shortcut in self._shortcuts if shortcut.last.saved is not None]

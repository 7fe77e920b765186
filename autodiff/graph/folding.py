"""Folding an activation's rule into that of its neighbour on the tape, which saves a pass over memory.

A normalisation takes in the activation after it, and max pooling the ReLU before it. The value between the two then has
no gradient of its own, so it must be unchanged, and nothing else may use it or ask for that gradient.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from autodiff.core import Node, Op, Sweep, mode, nodes_behind, wrap, writes
from autodiff.core.tape import OUT
from autodiff.ops.declare import one_pass
from autodiff.ops.memory import last_write
from autodiff.ops.neural.epilogues import ACTIVATIONS
from autodiff.ops.neural.normalization import batch_norm, group_norm
from autodiff.ops.neural.pooling import max_pool, max_pool_transposed

RELU = ACTIVATIONS["relu"].op
_ACTIVATIONS = {function.op for function in ACTIVATIONS.values()}
# The slopes of these two are smooth functions of their results. So a second derivative passes through those results,
# where hooks must see it.
FOLDABLE = _ACTIVATIONS - {ACTIVATIONS["sigmoid"].op, ACTIVATIONS["tanh"].op}
_through_relu = one_pass(RELU.rule(0).function)


class _Folded(Op):
    """The op of an activation's node, once its neighbour applies its rule."""

    def __init__(self, name: str) -> None:
        self.name = name

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        return (g,)


class _RectifiedPool(Op):
    """Max pooling that applies the ReLU's rule to its own result, since only a window's winner has a gradient."""

    name, saves = max_pool.name, True

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        y, positions = map(wrap, node.saved[OUT]) if on_tensors else node.saved[OUT]
        return (max_pool_transposed(_through_relu(g[0], y), positions, windows=node.params["windows"]),)


def _bypass(activation: Node) -> None:
    activation.op, activation.saved, activation.pull = _Folded(activation.op.name), (), None


def fold_into_norm(activation: Node) -> None:
    """Fold an activation's node into that of the normalisation whose result it took."""
    norm = activation.parents[0].parents[0]
    norm.params = {**norm.params, "activation": activation.op.name}
    _bypass(activation)


def fold_into_pool(pool: Node) -> None:
    """Fold into the node of max pooling that of the ReLU whose result it took."""
    pool.op, pool.pull = _RectifiedPool(), None
    _bypass(pool.parents[0])


class Folder:
    """Finds the nodes to fold among ops that run one by one, as they do while `compile` records them."""

    def __init__(self) -> None:
        # The arrays of the results of normalisations and ReLUs, by their nodes.
        self._results: dict[Node, weakref.ref] = {}
        # Each node that took one of those unchanged, with the node that it may be folded with.
        self._pairs: list[tuple[Node, Node]] = []

    def note(self, op: Op, inputs: Sequence[Any], result: Any) -> None:
        """An op has run."""
        if not (op in _ACTIVATIONS or op in (batch_norm, group_norm, max_pool)):
            return
        x, y = inputs[0], result[0] if type(result) is tuple else result
        if y._node is None or not y.ndim:
            return
        if x._node in self._results and last_write(x._array) < x._node.number and self._results[x._node]() is x._array:
            if op is max_pool and x._node.op is RELU:
                self._pairs.append((y._node.parents[0], x._node))
            elif op in _ACTIVATIONS and x._node.op is not RELU:
                self._pairs.append((y._node, x._node.parents[0]))
        if op in (batch_norm, group_norm, RELU):
            self._results[y._node] = weakref.ref(y._array)

    @contextlib.contextmanager
    def folding(self, sweep: Sweep) -> Iterator[None]:
        """For one backward pass, fold each pair unless that pass needs the gradient between the two."""
        folded, before = [], dict[Node, tuple]()
        if self._pairs and not mode.grad:
            nodes = nodes_behind(sweep.roots, min(node.number for node in self._results))
            uses = Counter([*sweep.roots, *sweep.targets, *(parent for node in nodes for parent in node.parents)])
            for pair in self._pairs:
                later, between = pair[0], pair[0].parents[0]
                is_free = all(node not in before and node.saved is not None for node in pair)
                if later in nodes and is_free and uses[between] == 1 and not between.hooks:
                    writes.check(between if later.op is max_pool else later)
                    before |= {node: (node.op, node.saved, node.params, node.pull) for node in pair}
                    (fold_into_pool if later.op is max_pool else fold_into_norm)(later)
                    folded.append(pair)
        try:
            yield
        finally:
            for pair in folded:
                was_freed = any(node.saved is None for node in pair)
                for node in pair:
                    node.op, saved, node.params, node.pull = before[node]
                    node.saved = None if was_freed else saved

"""Folding an activation's derivative into that of the normalisation before it, which saves a pass over memory."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from autodiff.core import Node, Op, Sweep, mode, nodes_behind, writes
from autodiff.ops.memory import last_write
from autodiff.ops.neural.epilogues import ACTIVATIONS
from autodiff.ops.neural.normalization import batch_norm, group_norm

_ACTIVATIONS = {function.op for function in ACTIVATIONS.values()}


class _Folded(Op):
    """The op of an activation's node, once the node before it applies its rule."""

    def __init__(self, name: str) -> None:
        self.name = name

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        return (g,)


def fold(activation: Node, name: str) -> None:
    """Fold an activation's node. Its input must be a normalisation's unchanged result, which nothing else can use."""
    norm = activation.parents[0].parents[0]
    norm.params = {**norm.params, "activation": name}
    activation.op, activation.saved, activation.pull = _Folded(name), (), None


class Folder:
    """Finds the nodes to fold among ops that run one by one, as they do while `compile` records them."""

    def __init__(self) -> None:
        # For the node of each normalisation's result, its array.
        self._normalized: dict[Node, weakref.ref] = {}
        self._activations: list[Node] = []

    def note(self, op: Op, inputs: Sequence[Any], result: Any) -> None:
        """An op has run."""
        if op in (batch_norm, group_norm) and result[0]._node is not None:
            self._normalized[result[0]._node] = weakref.ref(result[0]._array)
        elif op in _ACTIVATIONS and result._node is not None and (x := inputs[0])._node in self._normalized:
            is_unchanged = last_write(x._array) < x._node.number and self._normalized[x._node]() is x._array
            self._activations += [result._node] * is_unchanged

    @contextlib.contextmanager
    def folding(self, sweep: Sweep) -> Iterator[None]:
        """For one backward pass, fold each activation whose input's gradient that pass needs for nothing else."""
        undone = []
        if self._activations and not mode.grad:
            nodes = nodes_behind(sweep.roots, min(node.number for node in self._normalized))
            uses = Counter([*sweep.roots, *sweep.targets, *(parent for node in nodes for parent in node.parents)])
            for node in self._activations:
                (result,) = node.parents
                if node in nodes and uses[result] == 1 and not result.hooks and node.saved is not None:
                    writes.check(node)
                    undone.append((node, node.op, node.saved, norm := result.parents[0], norm.params))
                    fold(node, node.op.name)
        try:
            yield
        finally:
            for node, op, saved, norm, params in undone:
                node.op, node.saved, norm.params = op, None if norm.saved is None else saved, params

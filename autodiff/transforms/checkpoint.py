"""Trading time for memory: the tape keeps a function's nodes, and finds what they saved again when backward asks."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.core.handlers import without
from autodiff.core.levels import levels
from autodiff.core.modes import mode, using
from autodiff.core.op import Primitive
from autodiff.core.storage import origin, replay
from autodiff.core.tape import Node, Op, tick, writes
from autodiff.core.tensor import Tensor, snapshot
from autodiff.kernels import owner
from autodiff.ops.casting import Region, in_force
from autodiff.ops.effects import recorder
from autodiff.ops.index.writes import undoing_writes
from autodiff.ops.memory import before_unnoted_write
from autodiff.sparse.tensor import SparseTensor, stored
from autodiff.transforms.modules import active_swaps, swapped
from autodiff.transforms.reverse import history, nodes_of
from autodiff.trees import leaves, map_leaves

__all__ = ["checkpoint"]


def _frozen(x: Any) -> Any:
    if isinstance(x, SparseTensor):
        return x._with(snapshot(stored(x)))
    return snapshot(x) if isinstance(x, Tensor) else x.copy() if isinstance(x, np.ndarray) else x


def _is_worth_forgetting(node: Node) -> bool:
    """Arithmetic on single numbers is not: it takes no memory, and ranks follow a loss through it to its terms."""
    if node.op is None or not node.op.saves:
        return False
    return bool(node.shape) or not node.op.elementwise or isinstance(node.op, _Forgotten)


def _saving_nodes(out: Any, start: int) -> list[Node]:
    nodes = history(nodes_of(leaves(out)), start)[0]
    return sorted(filter(_is_worth_forgetting, nodes), key=lambda node: node.number)


def _fingerprint(out: Any) -> list[float]:
    return [y.detach().abs().sum().item() for y in leaves(out) if isinstance(y, Tensor) and y.requires_grad]


class _Segment:
    """One checkpointed call, and what it takes to repeat it."""

    def __init__(self, f: Callable, args: tuple, kwargs: dict) -> None:
        self.f, self.arguments, self.swaps = f, map_leaves(_frozen, (args, kwargs)), active_swaps.get()
        self.autocast = Region(*in_force())
        self.found: dict[int, Node] = {}

    def run(self, args: tuple, kwargs: dict) -> Any:
        start = tick()
        journal: list[tuple[Tensor, np.ndarray]] = []
        with using(journal=journal):
            out = self.f(*args, **kwargs)
        if mode.journal is not None:
            mode.journal += journal
        # Random state and running statistics as they were; temporaries die, and are left out.
        self.earlier = [(weakref.ref(origin(x)[0]), origin(x)[1], values) for x, values in journal]
        journal.clear()
        self.earlier = [entry for entry in self.earlier if entry[0]() is not None]
        arrays = [stored(x)._array for x in leaves(self.arguments) if isinstance(x, Tensor)]
        self.guard = Node(_Forgotten(None, 0), (), arrays, None, (), None)
        nodes = _saving_nodes(out, start)
        self.shapes, self.fingerprint = [node.shape for node in nodes], _fingerprint(out)
        for position, node in enumerate(nodes):
            node.op, node.saved, node.pull = _Forgotten(self, position, node.op), (), None
        return out

    def repeat(self) -> None:
        writes.check(self.guard)
        args, kwargs = map_leaves(_frozen, self.arguments)
        with without(levels(), grad=True), swapped(self.swaps), self.autocast, undoing_writes():
            journal = mode.journal
            assert journal is not None
            for reference, steps, values in reversed(self.earlier):
                if (tensor := reference()) is not None:
                    journal.append((tensor, tensor._array.copy()))
                    before_unnoted_write([tensor._array])
                    replay(tensor._array, steps)[...] = values
            start, outside = tick(), {id(owner(tensor._array)) for tensor, _ in journal}
            out = self.f(*args, **kwargs)
            nodes = _saving_nodes(out, start)
            same = [node.shape for node in nodes] == self.shapes
            if not (same and np.allclose(_fingerprint(out), self.fingerprint, 1e-6, 0, equal_nan=True)):
                raise RuntimeError(
                    "checkpoint: the function gave another result in backward; what it reads has changed"
                )
            written = {id(owner(tensor._array)) for tensor, _ in journal}
            if any(node.op.made_of_ops for node in nodes if isinstance(node.op, Primitive)):
                # The context of a Function may hold temporaries, which must keep what was written to them.
                journal[:] = [entry for entry in journal if id(owner(entry[0]._array)) in outside]

            def lasting(x: Any) -> Any:
                array = x._array if isinstance(x, Tensor) else x
                return array.copy() if isinstance(array, np.ndarray) and id(owner(array)) in written else x

            for position, node in enumerate(nodes):
                writes.check(node)
                self.found[position] = Node(node.op, (), map_leaves(lasting, node.saved), None, (), None)
                captured = zip(node.parents, node.saved, strict=False)
                writes.check_values(self.guard, [x for parent, x in captured if parent and parent.number < start])


class _Forgotten(Op):
    """The op of a node whose saved values are gone. For each pull, it gets its own op and values back."""

    name, saves = "checkpoint", True

    def __init__(self, segment: Any, position: int, op: Any = None) -> None:
        self.segment, self.position = segment, position
        self.elementwise, self.carries_mask = (getattr(op, name, False) for name in ("elementwise", "carries_mask"))

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        if not node.saved and self.position not in self.segment.found:
            self.segment.repeat()
        # The new values may lie in recycled memory, whose last write came after this node. So a new node guards them.
        (recomputed,) = node.saved or [self.segment.found.pop(self.position)]
        writes.check(recomputed)
        node.op, node.saved = recomputed.op, recomputed.saved
        try:
            return node.op.pull(node, g, parents, on_tensors)
        finally:
            node.op, node.saved = self, (recomputed,)


def checkpoint(
    f: Callable, *args: Any, use_reentrant: bool | None = None, preserve_rng_state: bool = True, **kwargs: Any
) -> Any:
    """`f(*args, **kwargs)`, keeping only the arguments: backward runs `f` again, with the same random draws.

    Autocast is as it was, running statistics are updated once, and captured parameters get gradients. Inside `vmap`
    and `jvp` it is a plain call. PyTorch's two options are accepted, and change nothing.
    """
    if not mode.grad or levels():
        return f(*args, **kwargs)
    if recording := recorder():
        return recording.checkpoint(f, args, kwargs)
    return _Segment(f, args, kwargs).run(args, kwargs)

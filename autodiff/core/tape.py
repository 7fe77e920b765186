"""The tape: numbered nodes that point to their parents, and the record of writes that makes saved values stale.

Tensors own nodes, and nodes own arrays and never tensors, so a graph has no cycle and goes when its output does.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from autodiff.kernels.arrays import DeviceArray
from autodiff.kernels.buffers import owner

# Nodes and writes draw from one clock, so their order is known.
tick = itertools.count(1).__next__


class Node:
    """One recorded op. `parents` has an entry for each input, None where no gradient is wanted.

    `saved` is (*inputs, output, residuals), with None for whatever no rule reads, until backward frees it.
    `rules` is for a small elementwise op with no broadcast to undo: a NumPy function of (g, saved) for each input.
    """

    __slots__ = ("dtype", "hooks", "number", "op", "params", "parents", "rules", "saved", "shape")

    def __init__(self, op: Any, parents: tuple, saved: Any, params: Any, shape: Any, dtype: Any) -> None:
        self.number = tick()
        self.op = op
        self.parents = parents
        self.saved = saved
        self.params = params
        self.shape = shape
        self.dtype = dtype
        self.hooks: dict | None = None
        self.rules: list[Callable] | None = None

    def name(self) -> str:
        """The name of the op."""
        return "leaf" if self.op is None else self.op.name

    def __repr__(self) -> str:
        return f"<{self.name()}>"


def leaf(tensor: Any) -> Node:
    """Where the gradient of a tensor that no op made comes to rest. It has no op; its params refer to the tensor."""
    return Node(None, (), (), weakref.ref(tensor), tensor.shape, tensor.dtype)


class Partial:
    """A gradient that a rule returns with more to say than its values."""

    shape = None
    # The view ops, each with its params, that lead from the node to the tensor in which `where` counts.
    steps: tuple = ()

    def __init__(self, gradient: Any, where: Any = None) -> None:
        self.gradient, self.where = gradient, where


class Sliced(Partial):
    """Zero but at the basic index `where`. Deferring the zeros makes T reads of x[t] cost O(T)."""


class Scattered(Partial):
    """Zero but at `where`, a tuple of integer arrays for the leading axes; repeats add up."""


class Outer(Partial):
    """`gradient.T @ where` for two float arrays or, if `where` is None, the sum of the rows of `gradient`.

    Deferring it turns the thin products of a weight that serves in a loop into one large product.
    """


class Masked(Partial):
    """Zero wherever the mask `where` is false, and to stay so through elementwise ops, whatever their slopes."""


class Owned(Partial):
    """A whole array that nothing else refers to, so that the engine may add to it in place."""


class OfOutput(Partial):
    """The gradient of output number `where` of an op that has several."""


class _Writes:
    """When, and by which op, each piece of memory was last written in place."""

    def __init__(self) -> None:
        self.latest = 0
        self.by_owner: dict[int, list] = {}

    def note(self, arrays: Iterable[np.ndarray], op_name: str) -> None:
        self.stamp(self.entries(arrays), op_name)

    def entries(self, arrays: Iterable[np.ndarray]) -> list[list]:
        """What `stamp` takes, for as long as these arrays live."""
        known = self.by_owner.get
        # Most arrays own their memory.
        return [known(id(array)) or self._entry(owner(array)) for array in arrays]

    def stamp(self, entries: list[list], op_name: str) -> None:
        self.latest = now = tick()
        for entry in entries:
            entry[0] = now
            entry[1] = op_name

    def _entry(self, memory: np.ndarray) -> list:
        entries, key = self.by_owner, id(memory)
        if key not in entries:
            entries[key] = [0, "", weakref.ref(memory, lambda _: entries.pop(key, None))]
        return entries[key]

    def last(self, array: np.ndarray) -> int:
        """When an array's memory was last written, or 0."""
        return self.by_owner.get(id(owner(array)), [0])[0]

    def check(self, node: Node) -> None:
        """Raise if what `node` saved has since been freed or overwritten."""
        if node.saved is None:
            raise RuntimeError(
                f"backward: an earlier backward freed the values that {node.name()} saved; "
                "pass retain_graph=True to that one, or detach() tensors that are carried from step to step"
            )
        self.check_values(node, node.saved)

    def check_values(self, node: Node, saved: Any) -> None:
        """Raise if any of `saved` has been overwritten since `node` was made."""
        for value in saved:
            if value is None:
                continue
            if type(value) is tuple:
                self.check_values(node, value)
            elif type(value) is not np.ndarray and not isinstance(value, DeviceArray):
                if hasattr(value, "_innermost"):
                    self.check_values(node, [value._innermost()._array])
            elif (entry := self.by_owner.get(id(owner(value)))) and entry[0] > node.number:
                raise RuntimeError(
                    f"backward: {node.name()} saved a tensor of shape {value.shape}, which {entry[1]} has since "
                    "overwritten in place; write to a clone() of it, or call backward before the write"
                )


writes = _Writes()

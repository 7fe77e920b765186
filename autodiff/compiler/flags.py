"""Outside flags that a function flips, such as `training` and `requires_grad`: the stores that a replay repeats."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from autodiff.compiler.attributes import static_attribute
from autodiff.compiler.purity import is_record
from autodiff.core import Node, Tensor


class Flags:
    """Notes flags before they change, to tell afterwards which have."""

    def __init__(self) -> None:
        # An object's attributes, a name, and the flag under it at first; None if its class supplied that.
        self._attributes: dict[tuple[int, str], tuple[dict, str, bool | None]] = {}
        self._nodes: dict[Tensor, Node | None] = {}

    def note_attribute(self, holder: object, name: str) -> None:
        """An attribute of an outside object is about to be assigned. It is a flag if it holds True or False."""
        # Tensors and records may be others in a replay.
        fixed = not isinstance(holder, Tensor) and not is_record(holder)
        if fixed and type(getattr(holder, "__dict__", None)) is dict and type(static_attribute(holder, name)) is bool:
            self._attributes.setdefault((id(holder), name), (vars(holder), name, vars(holder).get(name)))

    def note_tensor(self, tensor: Tensor) -> None:
        """An outside tensor has come into reach."""
        if tensor._base is None and (tensor._node is None or tensor._node.op is None):
            self._nodes[tensor] = tensor._node

    def _flipped_attributes(self) -> list[tuple[dict, str, bool | None, bool]]:
        found = [(table, name, old, table.get(name)) for table, name, old in self._attributes.values()]
        return [(table, name, old, new) for table, name, old, new in found if type(new) is bool and new is not old]

    def _flipped_tensors(self) -> list[Tensor]:
        return [
            tensor
            for tensor, old in self._nodes.items()
            if (old is None) != (tensor._node is None) and tensor.is_leaf and not (tensor._node and tensor._node.hooks)
        ]

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        """Within the block, the flags are as they were at first."""
        attributes, nodes = self._flipped_attributes(), {tensor: tensor._node for tensor in self._flipped_tensors()}
        for table, name, old, _ in attributes:
            if old is None:
                del table[name]
            else:
                table[name] = old
        for tensor in nodes:
            tensor._node = self._nodes[tensor]
        try:
            yield
        finally:
            for table, name, _, new in attributes:
                table[name] = new
            for tensor, node in nodes.items():
                tensor._node = node

    def setter(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], None] | None:
        """What flips the same flags, given the tensors now in the places of `tensors`; None if none has changed."""
        attributes, flipped = self._flipped_attributes(), set(self._flipped_tensors())
        tracked = [(i, tensor.requires_grad) for i, tensor in enumerate(tensors) if tensor in flipped]

        def flip(present: Sequence[Tensor]) -> None:
            for table, name, _, new in attributes:
                table[name] = new
            for i, wanted in tracked:
                present[i].requires_grad = wanted

        return flip if attributes or tracked else None

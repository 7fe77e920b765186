"""What a function changes outside itself, apart from tensors' values. `stores.py` makes a replay do the same.

An entry is one variable: a dict's item, which attributes and globals are too, a cell, a slot or a class's member. It is
noted before an instruction assigns it. A container that native code can reach is copied, since no instruction shows
what that code does. When the function has returned, each is compared with what it held at first.
"""

import contextlib
import math
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import Any

from autodiff.compiler.attributes import EMPTY_CELL, MISSING
from autodiff.compiler.purity import Unreplayable
from autodiff.core import Node, Tensor

MUTABLE = (OrderedDict, dict, list, set, deque)
# The key of a cell's one entry. That of a slot is its descriptor.
CELL = "cell_contents"


def read(holder: Any, key: Any) -> Any:
    """An entry's value, or MISSING."""
    if isinstance(holder, dict):
        return dict.get(holder, key, MISSING)
    if isinstance(holder, type):
        return vars(holder).get(key, MISSING)
    if isinstance(holder, types.CellType):
        return MISSING if holder == EMPTY_CELL else holder.cell_contents
    try:
        return key.__get__(holder)
    except AttributeError:
        return MISSING


def write(holder: Any, key: Any, value: Any) -> None:
    """Assign an entry, or for MISSING delete it. No override of the holder's runs."""
    put: Any
    if type(holder) is dict and value is not MISSING:
        holder[key] = value
        return None
    if isinstance(holder, dict):
        put, remove = native_base(holder).__setitem__, native_base(holder).__delitem__
    elif isinstance(holder, type):
        put, remove = type.__setattr__, type.__delattr__
    elif isinstance(holder, types.CellType):
        put, remove = setattr, delattr
    else:
        return key.__delete__(holder) if value is MISSING else key.__set__(holder, value)
    return remove(holder, key) if value is MISSING else put(holder, key, value)


def native_base(container: object) -> Any:
    """Which of `MUTABLE` a container is."""
    return next(base for base in MUTABLE if isinstance(container, base))


def contents(container: Any) -> list:
    """A container's items; for a dict, its keys and then its values."""
    base = native_base(container)
    return [*base.__iter__(container), *(base.values(container) if isinstance(container, dict) else ())]


def _as_dict(items: list) -> dict:
    return dict(zip(items, items[len(items) // 2 :], strict=False))


def refill(container: Any, items: list) -> None:
    """Make these a container's `contents`."""
    base = native_base(container)
    base.clear(container)
    if isinstance(container, dict):
        for key, value in _as_dict(items).items():
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def _starts_with(items: Sequence, start: Sequence) -> bool:
    return len(items) >= len(start) and all(map(is_, items, start))


def _is_same(items: Sequence, others: Sequence) -> bool:
    return len(items) == len(others) and _starts_with(items, others)


@dataclass(eq=False)
class Change:
    """The entry `key` of `holder` goes from `old` to `new`. If `key` is MISSING, those are the holder's `contents`."""

    holder: Any
    key: Any
    old: Any
    # The user's line, and the name that it uses.
    origin: tuple[str, str]
    # How many Python steps the recording had before its first and before its last store.
    first: float
    last: float = math.inf
    new: Any = MISSING
    # If only `append` has reached the container: how many times.
    appended: int | None = field(default=None, kw_only=True)

    def make(self, value: Any) -> None:
        """Give the entry or the container this value."""
        refill(self.holder, value) if self.key is MISSING else write(self.holder, self.key, value)


class Changes:
    """Notes outside state before it changes, to tell afterwards what has."""

    def __init__(self) -> None:
        # The number of Python steps that the recording has so far.
        self.clock = 0
        self._entries: dict[int, dict[Hashable, Change]] = {}
        self._containers: dict[int, Change] = {}
        self._nodes: dict[Tensor, Node | None] = {}
        # What `finish` has found.
        self.made: list[Change] = []

    def note_entry(self, holder: object, key: Hashable, origin: tuple[str, str]) -> None:
        """An entry is about to be assigned or deleted, or may be."""
        if holder is not sys.modules:
            change = Change(holder, key, self.original(holder, key), origin, self.clock)
            self._entries.setdefault(id(holder), {}).setdefault(key, change).last = self.clock

    def note_append(self, container: list | deque, origin: tuple[str, str]) -> None:
        """One item is about to be appended."""
        if id(container) not in self._containers:
            self._containers[id(container)] = Change(
                container, MISSING, contents(container), origin, self.clock, appended=0
            )
        if (change := self._containers[id(container)]).appended is not None:
            change.appended, change.last = change.appended + 1, self.clock

    def note_container(self, container: Any, origin: tuple[str, str]) -> Any:
        """Native code may change a container from now on. Returns it as it was at first."""
        if not isinstance(container, MUTABLE) or container is sys.modules:  # an import happens once, uncompiled too
            return container
        first = container
        if change := self._containers.get(id(container)):
            first, change.appended, change.last = change.old, None, math.inf
        elif entries := self._entries.get(id(container)):
            first = dict(container) | {key: entry.old for key, entry in entries.items()}
            first = {key: value for key, value in first.items() if value is not MISSING}
        self._containers.setdefault(id(container), Change(container, MISSING, contents(first), origin, self.clock))
        return first

    def note_tensor(self, tensor: Tensor) -> None:
        """An outside tensor has come into reach, and its `requires_grad` may change."""
        if tensor._base is None and (tensor._node is None or tensor._node.op is None):
            self._nodes[tensor] = tensor._node

    def original(self, holder: Any, key: Hashable) -> Any:
        """What an entry held at first."""
        if entry := self._entries.get(id(holder), {}).get(key):
            return entry.old
        if (whole := self._containers.get(id(holder))) and not _is_same(contents(holder), whole.old):
            return _as_dict(whole.old).get(key, MISSING)
        return read(holder, key)

    @contextlib.contextmanager
    def forbidden(self, refuse: Callable[[str, str], None]) -> Iterator[None]:
        """A replay runs this block again, so what it changes would be changed twice."""
        before = [(change, contents(change.holder)) for change in self._containers.values()]
        yield
        for change, items in before:
            if not _is_same(contents(change.holder), items):
                refuse(f"it changes {change.origin[1]}, which is state outside it", change.origin[0])

    def finish(self, affected: Sequence[object]) -> None:
        """The function has returned: find what it has changed. Effects may change the `affected` objects."""
        for whole in self._containers.values():
            holder, now = whole.holder, contents(whole.holder)
            if not whole.appended and _is_same(now, whole.old):
                continue
            if isinstance(holder, dict) and _starts_with([*_as_dict(now)], [*_as_dict(whole.old)]):
                entries, first = self._entries.setdefault(id(holder), {}), _as_dict(whole.old)
                for key in _as_dict(now):
                    entries.setdefault(key, Change(holder, key, first.get(key, MISSING), whole.origin, whole.first))
                continue
            self._entries.pop(id(holder), None)
            whole.new = now
            self.made.append(whole)
        for entries in self._entries.values():
            for entry in entries.values():
                entry.new = read(entry.holder, entry.key)
            changed = [entry for entry in entries.values() if entry.new is not entry.old]
            if sum(entry.old is MISSING for entry in changed) > 1 and isinstance(changed[0].holder, dict):
                order = {key: i for i, key in enumerate(dict.keys(changed[0].holder))}
                changed.sort(key=lambda entry: order.get(entry.key, -1))
            self.made += changed
        others = {*map(id, affected)}
        for change in self.made:
            if id(change.holder) in others:
                raise Unreplayable(f"it changes {change.origin[1]}, which is state outside it")
            if change.appended:
                length = len(change.old) + change.appended
                if len(change.new) != min(length, getattr(change.holder, "maxlen", None) or length):
                    raise Unreplayable(f"other code changes {change.origin[1]} while it runs")

    def flipped(self) -> list[Tensor]:
        """The outside leaves whose `requires_grad` has changed."""
        return [
            tensor
            for tensor, old in self._nodes.items()
            if (old is None) != (tensor._node is None) and tensor.is_leaf and not (tensor._node and tensor._node.hooks)
        ]

    def undo(self) -> None:
        """Give entries and containers back what they held at first."""
        for change in reversed(self.made):
            change.make(change.old)

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        """Within the block, all is as it was at first."""
        nodes = {tensor: tensor._node for tensor in self.flipped()}
        try:
            self.undo()
            for tensor in nodes:
                tensor._node = self._nodes[tensor]
            yield
        finally:
            for change in self.made:
                change.make(change.new)
            for tensor, node in nodes.items():
                tensor._node = node

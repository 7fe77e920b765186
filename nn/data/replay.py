"""What it takes to make a sampler or a stream give the same again, so that an epoch can resume by replaying it."""

import contextlib
import copy
import dataclasses
import itertools
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor
from nn.data.dataset import Dataset, IterableDataset
from nn.data.draws import END
from nn.data.generators import get_states, parts, reseed, set_states, signature

# Longer arrays and lists are taken for data, which would not belong in a checkpoint.
_MOST_ENTRIES = 1 << 22


def cannot_resume(what: str) -> RuntimeError:
    """The error for a replay that has not given what the saved epoch had."""
    return RuntimeError(
        f"DataLoader: cannot resume this epoch, because the {what} now gives another order or other batches; it must "
        "have the same items, and draw with autodiff, np.random, random or a generator that is one of its attributes"
    )


@dataclasses.dataclass
class Trail:
    """The record of one pass over an iterable."""

    # The states of the generators at its start.
    start: dict[str, Any] = dataclasses.field(default_factory=dict)
    # How often it has been advanced.
    steps: int = 0
    # For each generator that other code drew from between two steps: the later step, and the seed of the private
    # state that the iterable has had since. Without that, a replay would need the state at every step.
    private: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def _swapped(generators: dict[str, Any], states: dict[str, Any]) -> Iterator[None]:
    """The generators have these `states` within the block, which updates them."""
    outer = get_states(generators)
    try:
        set_states(generators, states)
        yield
        states.update(get_states(generators))
    finally:
        set_states(generators, outer)


class Replay:
    """A pass over `items` that extends its `trail`. `catch_up` first repeats the steps that the trail already has.

    `watch` is for an iterable that may draw at any step, from generators that others use too.
    """

    def __init__(self, items: Iterable, generators: dict[str, Any], trail: Trail, watch: bool = True) -> None:
        self.items, self.generators, self.trail = iter(items), generators, trail
        # The generators that the iterable still shares, each with its signature after the latest step.
        self.shared = {name: b"" for name in generators if name not in trail.private} if watch else {}
        self.drawn: set[str] = set()
        self.states: dict[str, Any] = {}
        if not trail.steps:
            trail.start = get_states(generators)

    def catch_up(self) -> Generator:
        """The items so far. Draw nothing until they end."""
        if not self.trail.steps:
            return
        self.states = dict(self.trail.start)
        self.drawn = set(self.shared)
        with _swapped(self.generators, self.states):
            for step in range(self.trail.steps):
                self._start_private_states(step)
                if (item := next(self.items, END)) is not END:
                    yield item
            self.shared = {name: signature(self.generators[name]) for name in self.shared}

    def _start_private_states(self, step: int) -> None:
        for name, (first, seed) in self.trail.private.items():
            if first == step and name in self.generators:
                reseed(self.generators[name], seed)

    def _signature(self, name: str) -> bytes:
        return signature(self.generators[name], quick=name not in self.drawn)

    def _watched_step(self) -> Any:
        trail = self.trail
        for name, left in list(self.shared.items()):
            self.shared[name] = self._signature(name)
            if left and left != self.shared[name]:
                trail.private[name] = trail.steps, zlib.crc32(left)
                del self.shared[name]
        if trail.private:
            with _swapped({name: own for name, own in self.generators.items() if name in trail.private}, self.states):
                self._start_private_states(trail.steps)
                item = next(self.items, END)
        else:
            item = next(self.items, END)
        for name, before in self.shared.items():
            self.shared[name] = self._signature(name)
            if self.shared[name] != before and name not in self.drawn:
                self.drawn.add(name)
                self.shared[name] = self._signature(name)
        return item

    def __iter__(self) -> Iterator:
        trail = self.trail
        while True:
            item = self._watched_step() if self.shared or trail.private else next(self.items, END)
            trail.steps += 1
            if item is END:
                return
            yield item


def _plain(value: Any) -> Any:
    """The number, list or array that an attribute is or wraps; None for anything else."""
    if isinstance(value, Tensor) and value.device.type == "cpu":
        value = value.detach().numpy()
    if type(value) is np.ndarray:
        return value if value.size <= _MOST_ENTRIES and value.dtype.kind in "biuf" else None
    if type(value) is list:
        return value if len(value) <= _MOST_ENTRIES else None
    return value if type(value) in (int, float, bool) else None


def _described(value: Any, original: Any) -> dict[str, Any] | None:
    """How to get a value back, given the original; None for a list of other objects than the original's."""
    if not isinstance(value, list):
        return {"value": copy.copy(value)}
    places = {id(entry): place for place, entry in enumerate(original)}
    if all(id(entry) in places for entry in value):
        return {"order": np.array([places[id(entry)] for entry in value], np.int64)}
    if all(type(entry) is int and abs(entry) < 2**63 for entry in value):
        return {"numbers": np.array(value, np.int64)}
    return None


def _is_same(value: Any, original: Any) -> bool:
    if isinstance(value, list):
        return all(a is b for a, b in itertools.zip_longest(value, original, fillvalue=END))
    return np.array_equal(value, original, equal_nan=True)


def _assign(holder: Any, name: str, value: Any) -> None:
    present = vars(holder).get(name)
    if isinstance(present, list) and isinstance(value, list):
        present[:] = value  # a sampler may shuffle the data set's own list
    else:
        vars(holder)[name] = ad.tensor(value) if isinstance(present, Tensor) else value


class Attributes:
    """What a sampler or a stream carries from one epoch to the next, such as a count, or a list that it shuffles.

    Only changes are saved: those to its numbers, lists and arrays since this object was made.
    """

    def __init__(self, source: Any) -> None:
        self.originals = [
            (f"{path}.{name}", part, name, copy.copy(plain))
            for path, part in parts("source", source, set())
            if isinstance(part, IterableDataset) or not isinstance(part, Dataset)
            for name, value in vars(part).items()
            if (plain := _plain(value)) is not None
        ]

    def changes(self, undone: bool = False) -> dict[str, Any]:
        """The values of the attributes that have changed; or, if `undone`, those that they had at first."""
        found = {}
        for path, part, name, original in self.originals:
            value = _plain(vars(part).get(name))
            if type(value) is type(original) and not _is_same(value, original):
                found[path] = _described(original if undone else value, original)
        return {path: change for path, change in found.items() if change}

    def restore(self, changes: dict[str, Any]) -> None:
        """Set the attributes to what `changes` gave."""
        for path, part, name, original in self.originals:
            change = changes.get(path, {})
            if "order" in change:
                if change["order"].max(initial=-1) >= len(original):
                    raise cannot_resume("sampler or stream")
                _assign(part, name, [original[place] for place in change["order"].tolist()])
            elif "numbers" in change:
                _assign(part, name, change["numbers"].tolist())
            elif change:
                _assign(part, name, copy.copy(change["value"]))

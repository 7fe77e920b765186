"""What it takes to make a sampler or a stream give the same again, so that an epoch can resume by replaying it."""

import dataclasses
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from ..seeding import END
from .generators import get_states, reseed, signature, swapped


def cannot_resume(what: str) -> RuntimeError:
    """The error for a replay that has not given what the saved epoch had."""
    return RuntimeError(
        f"DataLoader: cannot resume this epoch, because the {what} now gives another order or other batches; it must "
        "have the same items, and draw with autodiff, np.random, random or a seeded generator that it keeps"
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
        with swapped(self.generators, self.states):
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
            with swapped({name: own for name, own in self.generators.items() if name in trail.private}, self.states):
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

"""The draws that `autodiff` makes inside a data set, which follow from a seed and the item's place."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from autodiff.core import mode
from autodiff.random import Generator, current_generator

END = object()


class ItemGenerator(Generator):
    """A generator that moves cheaply to the draws that belong to one item."""

    # While a rank makes its part of a batch at once: the positions of its items, and the length of the whole.
    part: tuple[range, int] | None = None
    # The seed that permutations take in place of this stream's own.
    common_seed: int | None = None

    def move_to(self, seed: int, item: int = 0) -> None:
        """Each item of a seed has 2³² draws to itself."""
        state = self._state._array
        state[0], state[1], self._twister = seed, item << 32, None

    def _move(self, *position: Any) -> Generator:
        self.common_seed = None
        return super()._move(*position)

    def for_permutation(self) -> Generator:
        if self.common_seed is None:
            return self
        common = Generator().set_state(np.array([self.common_seed, self._state._array[1]]))
        self.next_stream()
        return common

    def run(self, function: Callable, *args: Any) -> Any:
        """Call `function` with this stream in place of the default generator."""
        before, mode.generator = mode.generator, self
        try:
            return function(*args)
        finally:
            mode.generator = before

    def iterate(self, items: Iterable) -> Iterator:
        """Iterate with this stream in place of the default generator, but not while the consumer runs."""
        iterator = self.run(iter, items)
        while (item := self.run(next, iterator, END)) is not END:
            yield item


def generator_at(seed: int, item: int = 0) -> ItemGenerator:
    """A new generator, at the first draw of an item."""
    stream = ItemGenerator()
    stream.move_to(seed, item)
    return stream


def draws_per_item(k: int, count: int) -> np.ndarray:
    """Uniform numbers (k, count) for the items of a batch: the same for each, however ranks divide the batch."""
    generator = current_generator()
    positions, length = getattr(generator, "part", None) or ((), 0)
    if len(positions) != count or not length:
        return generator.next_stream().random((k, count))
    return generator.next_stream(lane=0).random((k, length))[:, positions]

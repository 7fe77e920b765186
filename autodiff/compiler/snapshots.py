"""Copies of the data that native code changes unseen by a watcher, as `append` and NumPy's `out=` do."""

from collections import deque
from operator import is_
from typing import Any

import numpy as np

Mutable = np.ndarray | list | dict | set | deque


def _items(container: Mutable) -> list:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


class Snapshot:
    """What an array, or the top level of a container, holds now."""

    def __init__(self, value: Mutable) -> None:
        self.value = value
        self._held: Any = np.array(value) if isinstance(value, np.ndarray) else _items(value)

    def is_stale(self) -> bool:
        """Whether it holds something else by now."""
        if isinstance(self.value, np.ndarray):
            return np.asarray(self.value).tobytes() != self._held.tobytes()
        items = _items(self.value)
        return len(items) != len(self._held) or not all(map(is_, items, self._held))

    def restore(self) -> None:
        """Put back what it held."""
        value, held = self.value, self._held
        if isinstance(value, np.ndarray):
            value[...] = held
            return
        value.clear()
        if isinstance(value, dict):
            for key, item in zip(held, held[len(held) // 2 :], strict=False):
                value[key] = item
        else:
            (value.update if isinstance(value, set) else value.extend)(held)

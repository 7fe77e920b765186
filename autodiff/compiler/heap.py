"""The objects that exist when a recording starts. They are outside state, however the function comes by them."""

import gc
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np


def reachable(roots: Iterable, parts_of: Callable[[Any], Iterable], skips: Callable[[Any], bool] | None = None) -> list:
    """`roots` and their parts at any depth, each once. What it `skips` is neither listed nor looked into."""
    found, stack = {}, list(roots)
    while stack:
        value = stack.pop()
        if id(value) not in found and not (skips and skips(value)):
            found[id(value)] = value
            stack += parts_of(value)
    return list(found.values())


class Heap:
    """What the garbage collector tracks now. It keeps all that alive, so that no id is used again, until `close`."""

    def __init__(self) -> None:
        self._objects = gc.get_objects()
        self._ids = np.sort(np.fromiter(map(id, self._objects), np.int64, len(self._objects)))
        # The garbage collector does not list the classes that `gc.freeze` has set aside.
        self._classes = {*map(id, reachable([object], type.__subclasses__))}
        # By the id of their code: a frame does not show its function, and so not its cells.
        self.functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        for function in self._objects:
            if type(function) is types.FunctionType:
                self.functions[id(function.__code__)].append(function)

    def __contains__(self, value: object) -> bool:
        at = min(int(self._ids.searchsorted(id(value))), len(self._ids) - 1)
        return self._ids[at] == id(value) or id(value) in self._classes

    def instances(self, cls: type) -> list:
        """The objects of a class."""
        return [value for value in self._objects if issubclass(type(value), cls)]

    def close(self) -> None:
        """Let go of the objects, among which is this one."""
        self._objects.clear()
        self.functions.clear()

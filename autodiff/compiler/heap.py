"""The objects that exist when a recording starts. They are outside state, however the function comes by them."""

import gc
import types
from collections import defaultdict
from typing import TypeVar

import numpy as np

_Instance = TypeVar("_Instance")


def _class_ids() -> set[int]:
    """Every class. The garbage collector does not list those that `gc.freeze` has set aside."""
    found: set[int] = set()
    stack: list[type] = [object]
    while stack:
        if id(cls := stack.pop()) not in found:
            found.add(id(cls))
            stack += type.__subclasses__(cls)
    return found


class Heap:
    """What the garbage collector tracks now. It keeps all that alive, so that no id is used again, until `release`."""

    def __init__(self) -> None:
        self._objects = gc.get_objects()
        self._ids = np.sort(np.fromiter(map(id, self._objects), np.int64, len(self._objects)))
        self._classes = _class_ids()
        # By the id of their code: a frame does not show its function, and so not its cells.
        self.functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        for function in self._objects:
            if type(function) is types.FunctionType:
                self.functions[id(function.__code__)].append(function)

    def __contains__(self, value: object) -> bool:
        at = min(int(self._ids.searchsorted(id(value))), len(self._ids) - 1)
        return self._ids[at] == id(value) or id(value) in self._classes

    def instances(self, cls: type[_Instance]) -> list[_Instance]:
        """The objects of a class."""
        return [value for value in self._objects if issubclass(type(value), cls)]

    def release(self) -> None:
        """Let go of the objects, among which is this one."""
        self._objects.clear()
        self.functions.clear()

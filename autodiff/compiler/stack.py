"""Python does not show its value stack, so a tracer keeps a copy of the top of it, with MISSING for computed values.

An outside list or dict is guarded as a whole, and an outside integer by its value, only when it leaves the copy for a
use that the tracer does not follow. So `log.append(x)` and `self.steps += 1` assume nothing of what came before.
"""

import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from autodiff.compiler.attributes import MISSING, is_reflective
from autodiff.compiler.counters import Count
from autodiff.compiler.guards import TRACKED_CONTAINERS
from autodiff.compiler.outside import OutsideState
from autodiff.compiler.purity import PLAIN, Unreplayable, is_native_function, why_unreplayable
from autodiff.core import mode

SETTERS = ("__setattr__", "__delattr__")


class Method(NamedTuple):
    """Stands on the stack for one of the native methods that the tracer follows, bound to an outside object."""

    holder: Any
    name: str


class StackCopy:
    """The copy for one frame. If that `finds_members`, the counters among an object's attributes mean nothing to it."""

    def __init__(self, outside: OutsideState, is_users: bool, finds_members: bool) -> None:
        self.outside, self.guards, self.counters = outside, outside.guards, outside.guards.counters
        self.is_users, self._finds_members = is_users, finds_members
        self.stack: list[Any] = []

    def _take(self, count: int) -> list[Any]:
        """Take values off the stack. What the caller does not follow, it must let `_escape`."""
        kept = max(len(self.stack) - count, 0)
        taken, self.stack = self.stack[kept:], self.stack[:kept]
        return [MISSING] * (count - len(taken)) + taken

    def _pop(self, count: int) -> list[Any]:
        return [*map(self._settled, self._take(count))]

    def _is_tracked(self, value: object, kind: type = object) -> bool:
        """Whether a value is an outside container, of some kind, that is not guarded as a whole for being here."""
        is_plain = type(value) in TRACKED_CONTAINERS and isinstance(value, kind)
        return is_plain and (self.outside.repeats_changes or type(value) is dict) and self.guards.knows(value)

    def _has_guarded_class(self, value: object) -> bool:
        return self._is_tracked(value) or (type(value) is Count and not value.has_unseen_term)

    def _settled(self, value: Any) -> object:
        """Stop following a count, a container or its method: guard all of it, and give what it stands for."""
        if type(value) is Count:
            self.counters.assume(value, "{}", self.guards.origin)
            return MISSING if value.has_unseen_term else value.value
        if type(value) is Method:
            if value.name in SETTERS:
                self.outside.note_assignment(value.holder, None)
            self._settled(value.holder)
            return MISSING
        if self._is_tracked(value):
            self._use(value)
        return value

    def _use(self, value: object) -> None:
        strict = self.is_users or not isinstance(value, dict | tuple | set | frozenset)
        self.guards.use(value, strict, pins=not (self._finds_members and id(value) in self.guards.own_tables))

    def _push(self, value: object) -> None:
        self.stack.append(value)
        if value is MISSING or value is mode or isinstance(value, (Count, Method, *PLAIN)):
            return
        if not self.guards.knows(value):
            if is_native_function(value) and (reason := why_unreplayable(value)):
                raise Unreplayable(reason)
            if not (isinstance(value, types.ModuleType) or is_reflective(value) or self.outside.is_outside(value)):
                return
            self.guards.adopt(value)
        if not (isinstance(value, types.ModuleType) or is_reflective(value) or self._is_tracked(value)):
            self._use(value)

    def _flush(self) -> None:
        self._escape(self._take(len(self.stack)))

    def _escape(self, values: Sequence[object], shown: bool = False) -> None:
        """Values leave the stack for code that may not be watched. If `shown`, it may print or compare them."""
        for value in map(self._settled, values):
            if isinstance(value, types.ModuleType) or is_reflective(value):
                self.guards.use(value, strict=self.is_users)
            elif shown and isinstance(value, types.SimpleNamespace) and self.guards.knows(value):
                self.guards.note_own_attributes(value, strict=False)

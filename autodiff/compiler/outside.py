"""The outside state that watched code has reached: whatever existed before the watch.

Where the object of an attribute is not known, as in `layers[i].weight`, that attribute is guarded on every outside
object in reach, and on each that comes into reach later.
"""

import gc
import inspect
import types
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from autodiff.compiler.attributes import GETTERS, MISSING, is_reflective, names_read_by, static_attribute, users_bases
from autodiff.compiler.guards import Guards
from autodiff.compiler.heap import Heap
from autodiff.compiler.purity import CACHED, PLAIN, is_native
from autodiff.core import Tensor


def _weakly(method: Callable) -> Callable:
    reference = weakref.WeakMethod(method)
    return lambda *args: reference()(*args)  # type: ignore[misc]


def _cached_results(cached: Any) -> list[object]:
    """The objects, other than plain values, that an `lru_cache` function can return without running."""
    parts = [x for x in gc.get_referents(cached) if x is not vars(cached) and x is not cached.__wrapped__]
    # A bounded cache shows its keys and results before its table, and the other kind only the table.
    table = [x for x in parts if type(x) is dict][-1]
    keys = {id(table), *map(id, table)}
    results = table.values() if cached.cache_info().maxsize is None else [x for x in parts if id(x) not in keys]
    return [x for x in results if not isinstance(x, (type, *PLAIN)) and type(x) is not object]


class OutsideState:
    """Is told what running code does, fills `guards`, and notes the first `obstacle` to a replay."""

    # Whether stores and appends are noted for a replay to repeat. Otherwise a list is guarded whole at first sight.
    repeats_changes = False

    def __init__(self, heap: Heap) -> None:
        # Weakly, so that no cycle keeps the tensors in reach until the next collection.
        self.heap, self.guards = heap, Guards(_weakly(self._reach), _weakly(self._escape))
        self.on_tensor: Callable[[Tensor], None] = lambda tensor: None
        self.obstacle: str | None = None
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        # The `lru_cache` functions that have been used, with their counts of misses at first.
        self._caches: dict[Any, int] = {}
        # The objects that an unknown value may be, and how attributes of unknown values were used.
        self._candidates: dict[int, object] = {}
        self._unresolved: set[tuple[str | None, bool]] = set()

    def is_outside(self, value: object) -> bool:
        """Whether an object was made before the watch."""
        return self.guards.knows(value) or value in self.heap

    def functions_of(self, frame: types.FrameType) -> set[types.FunctionType]:
        """The outside functions that a frame may be running."""
        return {*self.heap.functions_of(frame), *self._functions.get(id(frame.f_code), ())}

    def inherited_cells(self, name: str) -> list[types.CellType]:
        """The outside cells that a function made by the recorded one may have for a variable, and that need guards."""
        return []

    def refuse(self, reason: str, where: str = "") -> None:
        """Note that a line (by default the one now running) cannot be replayed, and stop looking."""
        self.obstacle = self.obstacle or f"{where or self.guards.where}: {reason}"

    def filled_cache(self) -> str | None:
        """The name of a cached function that has run since the watch began, and so may have kept a new object."""
        return next((x.__qualname__ for x, misses in self._caches.items() if x.cache_info().misses != misses), None)

    def on_instruction(self) -> None:
        """An instruction is about to run."""

    def on_store(self, holder: object, name: str) -> None:
        """Part of an outside object is about to be assigned or deleted; or perhaps one is, if `holder` is MISSING."""

    def note_assignment(self, holder: object, name: str | None, deletes: bool = False) -> None:
        """An attribute (None: any) of an outside object is about to change; or of any, if `holder` is MISSING."""
        guards = self.guards
        for target in [*self._candidates.values()] if holder is MISSING else [holder]:
            if isinstance(target, type):
                if name and not is_native(target):
                    guards.note_item(target, name)
                    guards.changes.note_entry(target, name, guards.origin)
            elif name and isinstance(slot := inspect.getattr_static(type(target), name, 0), types.MemberDescriptorType):
                if not (is_native(slot.__objclass__) or isinstance(target, Tensor)):
                    guards.changes.note_entry(target, slot, guards.origin)
            elif (table := guards.note_own_table(target)) is not None:
                if name is None or (deletes and name in table):  # which changes the order of the others
                    guards.use(table, strict=False, pins=name is None)
                if name:
                    guards.note_item(table, name, pins=(id(table), name) not in guards.counters.storing)
                    guards.changes.note_entry(table, name, guards.origin)

    def _reach(self, value: object) -> None:
        """An outside object has come into reach."""
        if isinstance(value, Tensor):
            self.guards.changes.note_tensor(value)
            self.on_tensor(value)
        elif isinstance(value, types.FunctionType):
            self._functions[id(value.__code__)].append(value)
        if not isinstance(value, types.ModuleType):
            self._add_candidate(value)

    def _escape(self, value: object, strict: bool) -> None:
        """An outside object goes where its use cannot be followed."""
        if isinstance(value, types.ModuleType):
            self._add_candidate(value)
        elif isinstance(value, CACHED):
            self._caches.setdefault(value, value.cache_info().misses)
            for result in _cached_results(value):
                self.guards.adopt(result)
                self.guards.use(result, strict=False)
        elif is_reflective(value):
            self.read_unknown(None, strict)
        elif isinstance(value, GETTERS):
            for name in names_read_by(value):
                self.read_unknown(name)

    def _add_candidate(self, value: object) -> None:
        if id(value) not in self._candidates:
            self._candidates[id(value)] = value
            for name, strict in list(self._unresolved):
                self._guard_candidate(value, name, strict)

    def _guard_candidate(self, holder: object, name: str | None, strict: bool) -> None:
        if name is None:
            self.guards.note_all_attributes(holder, strict)
        elif name == "__dict__":
            self.guards.note_own_attributes(holder, strict=False)
        elif (
            strict
            or static_attribute(holder, name) is not MISSING
            or any(name in vars(base) for base in users_bases(holder))
        ):
            self.guards.use(self.guards.note_attribute(holder, name))

    def read_unknown(self, name: str | None, strict: bool = False) -> None:
        """An attribute (None: any) is used of some object.

        If `strict`, an object that lacks the attribute must go on lacking it; or else all must be watchable.
        """
        if (name, strict) not in self._unresolved:
            self._unresolved.add((name, strict))
            for holder in list(self._candidates.values()):
                self._guard_candidate(holder, name, strict)

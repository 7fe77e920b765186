"""Users' ops in a recording. Their code runs at times of its own, so each kind has a watcher of its own.

The body of a primitive runs again in each replay, so it may read anything. A rule that a later `backward` will need
is rehearsed while recording, on zeros, so it must leave no effect.
"""

import contextlib
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from autodiff import marks
from autodiff.autograd.function import Function
from autodiff.compiler.attributes import MISSING, users_bases
from autodiff.compiler.bytecode import names_assigned_by
from autodiff.compiler.frames import is_standard
from autodiff.compiler.guards import Guards
from autodiff.compiler.heap import Heap, reachable
from autodiff.compiler.purity import CONTAINERS, PLAIN
from autodiff.compiler.snapshots import Mutable, Snapshot
from autodiff.compiler.watcher import Watcher
from autodiff.core import Tensor, using
from autodiff.ops.elementwise import Elementwise
from autodiff.ops.index.writes import undo
from autodiff.transforms.custom import UserOp
from autodiff.trees import map_leaves

# A body that runs longer is watched no further.
_MOST_INSTRUCTIONS = 20_000


class Host(Protocol):
    """The recorder of the function that calls a user's op."""

    watcher: Watcher
    guards: Guards
    refuse: Callable[..., None]

    def is_outside(self, tensor: Tensor) -> bool: ...


def _held_by(op: object, options: dict, is_outside: Callable[[object], bool]) -> list[object]:
    """What a user's op and its options refer to at any depth, looking into no tensor and no outside object."""
    if not isinstance(op, UserOp | Elementwise):  # it runs an opaque rule of an op that has had its turn
        return []
    roots = [*options.values()]
    if not is_outside(op):
        roots += op.function, *(rule.function for rule in (*op.rules.values(), op.joint, op.first_order) if rule)

    def parts_of(value: object) -> list:
        if is_outside(value) or isinstance(value, Tensor):
            return []
        if isinstance(value, types.FunctionType):
            return gc.get_referents(*value.__closure__ or (), value.__defaults__, value.__kwdefaults__)
        return gc.get_referents(value)

    return reachable(roots, parts_of, lambda value: value is op or isinstance(value, (types.ModuleType, type, *PLAIN)))


def within(root: Any) -> list[Any]:
    """An object, and the containers and objects that it holds at any depth, apart from tensors and code."""

    def parts_of(value: Any) -> list:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, CONTAINERS) else ()
        return [*items, getattr(value, "__dict__", None)]

    return reachable([root], parts_of, lambda x: callable(x) or isinstance(x, (Tensor, types.ModuleType, *PLAIN)))


def has_users_code(value: Any) -> bool:
    """Whether one of the objects `within` another is of a user's class, or holds a user's function."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, CONTAINERS) else ()
    return bool(users_bases(value)) or any(callable(x) and not marks.is_library(marks.namespace_of(x)) for x in items)


class BodyWatcher(Watcher):
    """Finds what a primitive's body reads, to tell afterwards whether that has changed. It skips others' packages."""

    def __init__(self, heap: Heap) -> None:
        super().__init__(heap)
        # Whether running the body once more would go unnoticed.
        self.is_pure = True
        # The line and the name of its first assignment to outside state, which may have left the value as it was.
        self._store: tuple[str, str] | None = None
        # The names that its code assigns, whether or not it has this time.
        self._assignable: set[str] = set()
        # The outside data that it shares with code whose reads a replay takes for granted.
        self.shared: list[Mutable] = []
        self._journal: list[tuple[Tensor, np.ndarray]] = []
        self._instructions = 0

    def hold(self, op: Any, options: dict, recorder: Host) -> None:
        """A replay calls this very op with these very options, even where the function would have made new ones."""
        self.guards.what = "what it closes over"
        for value in _held_by(op, options, recorder.watcher.is_outside):
            if recorder.guards.knows(value):
                recorder.guards.pin(value)
            elif isinstance(value, Tensor) and not recorder.is_outside(value):
                recorder.refuse(f"{op.name} closes over a tensor that the function computes; pass it as an input")
            self.guards.adopt(value)

    def report(self, name: str, recorder: Host) -> None:
        """Refuse the recording if the body has changed outside state, or what it read has changed since."""
        if self._store:
            recorder.refuse(f"{name} changes {self._store[1]}, which is state outside it", self._store[0])
        if any(recorder.is_outside(tensor) for tensor, _ in self._journal):
            recorder.refuse(f"{name} writes an outside tensor, or draws random numbers")
        if type(found := self.guards.build()((), {})) is int:
            where, what = self.guards.origins[found]
            recorder.refuse(f"{name} uses {what}, which changes during the call", where)
        at_risk = self._assignable & {what for _, what in self.guards.origins}
        for where, what in recorder.guards.origins:
            if what in at_risk:
                recorder.refuse(f"it reads {what}, which {name} may change", where)
        self.shared += [x for x in self.guards.objects if isinstance(x, Mutable) and recorder.guards.knows(x)]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with using(journal=self._journal), super().watching():
            yield

    def follows(self, frame: types.FrameType) -> bool:
        if marks.is_third_party(frame.f_code.co_filename) or not super().follows(frame):
            return False
        if is_standard(frame):
            return self._follows_standard_library()
        if frame.f_code.co_name != "__init__":  # whose object is new
            self._assignable |= names_assigned_by(frame.f_code)
        return True

    def _follows_standard_library(self) -> bool:
        # Its state, such as the filters of warnings or a logger's cache, is no reason to give up replays.
        self.is_pure = False
        return False

    def refuse(self, reason: str, where: str = "") -> None:
        self.is_pure = False

    def on_instruction(self) -> None:
        self._instructions += 1
        if self._instructions > _MOST_INSTRUCTIONS:
            self.obstacle = "it runs too long"

    def on_store(self, holder: object, name: str) -> None:
        if holder is not MISSING:
            self._store = self._store or (self.guards.where, name)

    def _reach(self, value: object) -> None:
        if isinstance(value, np.ndarray):
            self.guards.pin(value)
        super()._reach(value)


class Body:
    """The function of a Python step that runs a user's code. Its first call, which is the recorded one, is watched."""

    def __init__(self, name: str, function: Callable, watcher: BodyWatcher) -> None:
        self._name, self._function, self._shared = name, function, watcher.shared
        self._watcher: BodyWatcher | None = watcher
        self._unused: list = []

    def __call__(self, *arrays: Any) -> Any:
        if self._watcher is None:
            return self._unused.pop() if self._unused else self._again(arrays)
        watcher, self._watcher = self._watcher, None
        with watcher.watching():
            result = self._function(*arrays)
        if not watcher.is_pure:
            # The replay that ends this recording must not print, or draw from a generator, a second time.
            self._unused.append(map_leaves(lambda array: array if array is None else array.copy(), result))
        return result

    def _again(self, arrays: tuple) -> Any:
        # A write that left the values as they were has passed unseen while recording.
        snapshots = [*map(Snapshot, self._shared)]
        result = self._function(*arrays)
        if snapshot := next(filter(Snapshot.is_stale, snapshots), None):
            raise RuntimeError(
                f"compile: {self._name} has changed an outside {type(snapshot.value).__name__} that the rest of the "
                "function reads; return those values from the op instead"
            )
        return result


class Stopped(BaseException):
    """Ends a rehearsal from within the rule, whose `except Exception` does not catch it. Its args say why and where."""


class Rehearsal(Watcher):
    """Stops a rule that could change outside state, or reads an outside tensor. It undoes what native code changes."""

    def __init__(self, heap: Heap, forward: Guards) -> None:
        super().__init__(heap)
        self.forward, self.guards.where = forward, forward.where
        self.guards.what = "a method of its class"
        # Whether any code has run that is not the library's own.
        self.has_run = False
        # Each with the origin of its first use.
        self._snapshots: list[tuple[Snapshot, str, str]] = []
        for value in forward.objects:
            if isinstance(value, type) and issubclass(value, Function):
                self.guards.adopt(value)
                self.guards.use(value)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with super().watching():
                yield
        finally:
            changed = [entry for entry in self._snapshots if entry[0].is_stale()]
            for snapshot, _, _ in reversed(changed):
                snapshot.restore()
        for _, where, what in changed:
            self.refuse(f"it changes {what}", where)

    def follows(self, frame: types.FrameType) -> bool:
        # The library's own rules depend on their arguments alone.
        is_called = frame.f_back is not None and frame.f_back.f_trace is not None
        return (is_called or not marks.is_library(frame.f_globals)) and super().follows(frame)

    def is_outside(self, value: object) -> bool:
        return self.forward.knows(value) or super().is_outside(value)

    def inherited_cells(self, name: str) -> list[types.CellType]:
        return self.forward.cells[name]

    def refuse(self, reason: str, where: str = "") -> None:
        raise Stopped(reason, where or self.guards.where)

    def on_instruction(self) -> None:
        self.has_run = True

    def on_store(self, holder: object, name: str) -> None:
        self.refuse(f"it changes {name}")

    def _reach(self, value: object) -> None:
        if isinstance(value, Tensor):
            self.refuse(f"it uses {self.guards.what}, an outside tensor")
        if isinstance(value, Mutable):
            self._snapshots.append((Snapshot(value), self.guards.where, self.guards.what))
        if self.forward.knows(value) and (isinstance(value, Mutable) or id(value) in self.forward.records):
            # The rule's guards are on this very object, so its like would not serve.
            self.forward.pin(value)
        super()._reach(value)


class RehearsedBody(Rehearsal, BodyWatcher):
    """A primitive's body or an opaque rule, in a rehearsal."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with super().watching():
                yield
        finally:
            undo(self._journal)

    def _follows_standard_library(self) -> bool:
        return True

"""Users' ops in a recording. Their code runs at times of its own, so each kind has a watcher of its own.

The body of a primitive runs again in each replay, so it may read anything. A rule that a later `backward` will need
is rehearsed while recording, on zeros, so it must be stopped before it has any effect.
"""

import contextlib
import gc
import site
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.autograd.function import Function
from autodiff.compiler.attributes import MISSING
from autodiff.compiler.guards import Guards
from autodiff.compiler.heap import Heap
from autodiff.compiler.purity import PLAIN, is_library, is_record
from autodiff.compiler.watcher import Watcher
from autodiff.core.elementwise import Elementwise
from autodiff.core.modes import using
from autodiff.core.storage import undo
from autodiff.core.tensor import Tensor
from autodiff.transforms.custom import UserOp
from autodiff.transforms.trees import map_leaves

if TYPE_CHECKING:
    from autodiff.compiler.recorder import Recorder

# A body that runs longer is watched no further.
_MOST_INSTRUCTIONS = 20_000
_PACKAGES = (*site.getsitepackages(), site.getusersitepackages())


def _held_by(op: Any, options: dict, is_outside: Callable[[Any], bool]) -> list[Any]:
    """What a user's op and its options refer to at any depth, looking into no tensor and no outside object."""
    if not isinstance(op, UserOp | Elementwise):  # it runs an opaque rule of an op that has had its turn
        return []
    found, stack = {}, [*options.values()]
    if not is_outside(op):
        stack += op.function, *(rule.function for rule in (*op.rules.values(), op.joint, op.first_order) if rule)
    while stack:
        value = stack.pop()
        if id(value) in found or value is op or isinstance(value, (types.ModuleType, type, *PLAIN)):
            continue
        found[id(value)] = value
        if is_outside(value) or isinstance(value, Tensor):
            continue
        if isinstance(value, types.FunctionType):
            stack += gc.get_referents(*value.__closure__ or (), value.__defaults__, value.__kwdefaults__)
        else:
            stack += gc.get_referents(value)
    return list(found.values())


class BodyWatcher(Watcher):
    """Finds what a primitive's body reads, to tell afterwards whether that has changed. It skips installed packages."""

    def __init__(self, heap: Heap) -> None:
        super().__init__(heap)
        # Whether running the body once more would go unnoticed.
        self.is_pure = True
        # The line and the name of its first assignment to outside state, which may have left the value as it was.
        self._store: tuple[str, str] | None = None
        self._journal: list[tuple[Tensor, np.ndarray]] = []
        self._instructions = 0

    def hold(self, op: Any, options: dict, recorder: "Recorder") -> None:
        """A replay calls this very op with these very options, even where the function would have made new ones."""
        self.guards.what = "what it closes over"
        for value in _held_by(op, options, recorder.watcher.is_outside):
            if recorder.guards.knows(value):
                recorder.guards.pin(value)
            elif isinstance(value, Tensor) and not recorder.is_outside(value):
                recorder.refuse(f"{op.name} closes over a tensor that the function computes; pass it as an input")
            self.guards.adopt(value)

    def report(self, name: str, recorder: "Recorder") -> None:
        """Refuse the recording if the body has changed outside state, or what it read has changed since."""
        if self._store:
            recorder.refuse(f"{name} changes {self._store[1]}, which is state outside it", self._store[0])
        if any(recorder.is_outside(tensor) for tensor, _ in self._journal):
            recorder.refuse(f"{name} writes an outside tensor, or draws random numbers")
        if type(found := self.guards.build()((), {})) is int:
            where, what = self.guards.origins[found]
            recorder.refuse(f"{name} uses {what}, which changes during the call", where)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with using(journal=self._journal), super().watching():
            yield

    def follows(self, frame: types.FrameType) -> bool:
        return not frame.f_code.co_filename.startswith(_PACKAGES) and super().follows(frame)

    def refuse(self, reason: str, where: str = "") -> None:
        self.is_pure = False

    def on_instruction(self) -> None:
        self._instructions += 1
        if self._instructions > _MOST_INSTRUCTIONS:
            self.obstacle = "it runs too long"

    def on_store(self, holder: Any, name: str) -> None:
        if holder is not MISSING:
            self._store = self._store or (self.guards.where, name)

    def _reach(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self.guards.pin(value)
        super()._reach(value)


class Body:
    """The function of a Python step that runs a user's code. Its first call, which is the recorded one, is watched."""

    def __init__(self, function: Callable, watcher: BodyWatcher) -> None:
        self._function = function
        self._watcher: BodyWatcher | None = watcher
        self._unused: list = []

    def __call__(self, *arrays: Any) -> Any:
        if self._watcher is None:
            return self._unused.pop() if self._unused else self._function(*arrays)
        watcher, self._watcher = self._watcher, None
        with watcher.watching():
            result = self._function(*arrays)
        if not watcher.is_pure:
            # The replay that ends this recording must not print, or draw from a generator, a second time.
            self._unused.append(map_leaves(lambda array: array if array is None else array.copy(), result))
        return result


class Stopped(BaseException):
    """Ends a rehearsal from within the rule, whose `except Exception` does not catch it."""

    def __init__(self, reason: str, where: str) -> None:
        self.reason, self.where = reason, where


class Rehearsal(Watcher):
    """Lets a rule read code, numbers and strings. It stops one that could change outside state, or reads other data."""

    def __init__(self, heap: Heap, forward: Guards) -> None:
        super().__init__(heap)
        self.forward, self.guards.where = forward, forward.where
        self.guards.what = "a method of its class"
        # Whether any code has run that is not the library's own.
        self.has_run = False
        for value in forward.objects:
            if isinstance(value, type) and issubclass(value, Function):
                self.guards.adopt(value)
                self.guards.use(value)

    def follows(self, frame: types.FrameType) -> bool:
        # The library's own rules depend on their arguments alone.
        is_called = frame.f_back is not None and frame.f_back.f_trace is not None
        return (is_called or not is_library(frame.f_globals.get("__name__"))) and super().follows(frame)

    def is_outside(self, value: Any) -> bool:
        return self.forward.knows(value) or super().is_outside(value)

    def refuse(self, reason: str, where: str = "") -> None:
        raise Stopped(reason, where or self.guards.where)

    def on_instruction(self) -> None:
        self.has_run = True

    def on_store(self, holder: Any, name: str) -> None:
        self.refuse(f"it changes {name}")

    def _reach(self, value: Any) -> None:
        if isinstance(value, (Tensor, np.ndarray, list, dict, set, deque)) or is_record(value):
            self.refuse(f"it uses {self.guards.what}, an outside {type(value).__name__}")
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

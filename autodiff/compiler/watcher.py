"""Watching Python code run, to find every piece of outside state that it reads or writes.

`frames.py` follows each function's instructions through chains such as `self.layer.weight`. Where it has lost track,
as in `layers[i].weight`, the watcher guards that attribute on every outside object in reach.
"""

import contextlib
import gc
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sized
from typing import Any

from autodiff.compiler.attributes import GETTERS, MISSING, is_reflective, names_read_by, static_attribute, users_bases
from autodiff.compiler.frames import FrameWatch, first_argument, is_standard, is_users, may_catch
from autodiff.compiler.guards import Guards
from autodiff.compiler.heap import Heap
from autodiff.compiler.purity import is_trusted
from autodiff.compiler.switches import Switches
from autodiff.core.tensor import Tensor


def _weakly(method: Callable) -> Callable:
    reference: Any = weakref.WeakMethod(method)
    return lambda *args: reference()(*args)


class Watcher:
    """Fills `guards` while `watching()`, and notes the first `obstacle` to a replay. It never disturbs the code."""

    def __init__(self, heap: Heap) -> None:
        # Weakly, so that no cycle keeps the tensors in reach until the next collection.
        self.heap, self.guards = heap, Guards(_weakly(self._reach), _weakly(self._hand_over))
        self.switches = Switches()
        self.on_tensor: Callable[[Tensor], None] = lambda tensor: None
        self.obstacle: str | None = None
        self._importing = False
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        # The objects that an unknown value may be, and how attributes of unknown values were used.
        self._candidates: dict[int, Any] = {}
        self._loose: set[tuple[str | None, bool]] = set()

    def is_outside(self, value: Any) -> bool:
        """Whether an object was made before the watch."""
        return self.guards.knows(value) or value in self.heap

    def functions_with(self, code: types.CodeType) -> set[types.FunctionType]:
        """The outside functions that have this code."""
        return {*self.heap.functions.get(id(code), ()), *self._functions.get(id(code), ())}

    def inherited_cells(self, name: str) -> list[types.CellType]:
        """The outside cells that a function made by the recorded one may have for a variable, and that need guards."""
        return []

    def refuse(self, reason: str, where: str = "") -> None:
        """Note that a line (by default the one now running) cannot be replayed, and stop looking."""
        self.obstacle = self.obstacle or f"{where or self.guards.where}: {reason}"

    def on_instruction(self) -> None:
        """An instruction is about to run."""

    def on_store(self, holder: Any, name: str) -> None:
        """Part of an outside object is about to be assigned or deleted; or perhaps one is, if `holder` is MISSING."""
        if self.guards.knows(holder):
            self.switches.note_attribute(holder, name)

    def is_inside_try(self) -> bool:
        """Whether the user's watched code would handle an exception raised now."""
        frame: types.FrameType | None = sys._getframe()
        while frame is not None:
            is_watched = isinstance(getattr(frame.f_trace, "__self__", None), FrameWatch)
            if is_watched and is_users(frame) and may_catch(frame):
                return True
            frame = frame.f_back
        return False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the functions called in this block."""
        before, collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # it would run finalisers that are none of the function's doing
        sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no such events unless some frame has asked before
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            if collecting:
                gc.enable()

    @staticmethod
    @contextlib.contextmanager
    def paused() -> Iterator[None]:
        """Do not watch what a replay will run again anyway."""
        before = sys.gettrace()
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(before)

    def _reach(self, value: Any) -> None:
        """An outside object has come into reach."""
        if isinstance(value, Tensor):
            self.switches.note_tensor(value)
            self.on_tensor(value)
        elif isinstance(value, types.FunctionType):
            self._functions[id(value.__code__)].append(value)
        if not isinstance(value, types.ModuleType):
            self._add_candidate(value)

    def _hand_over(self, value: Any, strict: bool) -> None:
        """An outside object goes where its use cannot be followed."""
        if isinstance(value, types.ModuleType):
            self._add_candidate(value)
        elif is_reflective(value):
            self.read_unknown(None, strict)
        elif isinstance(value, GETTERS):
            for name in names_read_by(value):
                self.read_unknown(name)

    def _add_candidate(self, value: Any) -> None:
        if id(value) not in self._candidates:
            self._candidates[id(value)] = value
            for name, strict in list(self._loose):
                self._read_loosely(value, name, strict)

    def _read_loosely(self, holder: Any, name: str | None, strict: bool) -> None:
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
        if (name, strict) not in self._loose:
            self._loose.add((name, strict))
            for holder in list(self._candidates.values()):
                self._read_loosely(holder, name, strict)

    def follows(self, frame: types.FrameType) -> bool:
        """Whether a function that is starting has to be watched."""
        if is_trusted(frame.f_globals):
            return False
        if not is_standard(frame):
            return True
        # The standard library matters where watched code calls it, which a weak reference's callback is not;
        if frame.f_back is not None and frame.f_back.f_trace is not None and "weakref" not in frame.f_code.co_filename:
            return True
        # and where trusted code calls an outside function, or reads an outside container, that it has been handed.
        holder = first_argument(frame)
        return id(frame.f_code) in self._functions or (self.guards.knows(holder) and isinstance(holder, Sized))

    def _on_import_event(self, frame: types.FrameType, event: str, arg: Any) -> Callable:
        self._importing = event != "return"
        return self._on_import_event

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Callable | None:
        if self.obstacle or self._importing:
            return None
        if frame.f_code.co_name == "_find_and_load":  # an import happens once, in eager mode too
            self._importing, frame.f_trace_lines = True, False
            return self._on_import_event
        if not self.follows(frame):
            return None
        # From Python 3.13 on, the flag takes effect only on a frame that has its function already.
        frame.f_trace = FrameWatch(self, frame).on_event
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        return frame.f_trace

"""Watching Python code run, to find every piece of outside state that it reads or writes."""

import contextlib
import gc
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, ClassVar

from autodiff import grad_mode, marks
from autodiff.compiler.bytecode import may_catch
from autodiff.compiler.frames import FrameTracer, first_argument, is_standard, is_users
from autodiff.compiler.outside import OutsideState
from autodiff.compiler.purity import is_trusted


def _leads_on(frame: types.FrameType) -> bool:
    """Whether a frame is the user's, a layer's, or that of a decorator such as `no_grad`."""
    return frame.f_globals is vars(grad_mode) or not (is_trusted(frame.f_globals) or is_standard(frame))


def _happens_once(frame: types.FrameType) -> bool:
    """Whether a frame is an import, or the library's making or loading of a kernel. Eager calls do not repeat those."""
    if frame.f_code.co_name == "_find_and_load":
        return True
    is_compilers = str(frame.f_globals.get("__name__")).partition(".")[0] in ("llvmlite", "numba")
    return is_compilers and frame.f_back is not None and marks.is_library(frame.f_back.f_globals)


class Watcher(OutsideState):
    """While `watching()`, it gives a tracer to each function that it `follows`. It never disturbs the code."""

    _is_skipping = False
    # The globals of the library's trusted modules, by id. Most calls are of their functions.
    _trusted: ClassVar[dict[int, dict]] = {}
    # The calls under way at the first obstacle, outermost first: the code and the line of each.
    calls: Sequence[tuple[types.CodeType, int]] = ()
    _outermost = 0

    def refuse(self, reason: str, where: str = "") -> None:
        if self._outermost and not self.obstacle:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            inside = [*itertools.takewhile(lambda frame: id(frame) != self._outermost, frames)][::-1]
            self.calls = [(frame.f_code, frame.f_lineno) for frame in itertools.takewhile(_leads_on, inside)]
        super().refuse(reason, where)

    def is_inside_try(self, is_built_in: bool) -> bool:
        """Whether the user's watched code would handle the error of an op that is running: a built-in one, or not."""
        frame: types.FrameType | None = sys._getframe()
        while frame is not None:
            is_watched = isinstance(getattr(frame.f_trace, "__self__", None), FrameTracer)
            if is_watched and is_users(frame) and may_catch(frame, is_built_in):
                return True
            frame = frame.f_back
        return False

    def call(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        """Make a call under the watch."""
        self._outermost = id(sys._getframe())
        try:
            with self.watching():
                return function(*args, **kwargs)
        finally:
            self._outermost = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the functions called in this block."""
        before, collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # it would run finalisers that are none of the function's doing
        # Python 3.12 sends no such events unless some frame has asked before. That frame must never run: with no
        # trace function it would crash the process, while another thread has one.
        (_ for _ in ()).gi_frame.f_trace_opcodes = True  # type: ignore[attr-defined]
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

    def _on_skipped_event(self, frame: types.FrameType, event: str, arg: object) -> Callable:
        self._is_skipping = event != "return"
        return self._on_skipped_event

    def _on_call(self, frame: types.FrameType, event: str, arg: object) -> Callable | None:
        if id(frame.f_globals) in self._trusted or self.obstacle or self._is_skipping:
            return None
        if _happens_once(frame):
            self._is_skipping, frame.f_trace_lines = True, False
            return self._on_skipped_event
        if not self.follows(frame):
            if marks.trust_in(frame.f_globals.get("__file__")):
                self._trusted[id(frame.f_globals)] = frame.f_globals
            return None
        # From Python 3.13 on, the flag takes effect only on a frame that has its function already.
        frame.f_trace = FrameTracer(self, frame).on_event
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        return frame.f_trace

"""Watching Python code run, to find every piece of outside state that it reads or writes."""

import contextlib
import gc
import sys
import types
from collections.abc import Callable, Iterator, Sized
from typing import ClassVar

from autodiff import marks
from autodiff.compiler.bytecode import may_catch
from autodiff.compiler.frames import FrameTracer, first_argument, is_standard, is_users
from autodiff.compiler.outside import OutsideState
from autodiff.compiler.purity import is_trusted


class Watcher(OutsideState):
    """While `watching()`, it gives a tracer to each function that it `follows`. It never disturbs the code."""

    _importing = False
    # The globals of the library's trusted modules, by id. Most calls are of their functions.
    _trusted: ClassVar[dict[int, dict]] = {}

    def is_inside_try(self, is_built_in: bool) -> bool:
        """Whether the user's watched code would handle the error of an op that is running: a built-in one, or not."""
        frame: types.FrameType | None = sys._getframe()
        while frame is not None:
            is_watched = isinstance(getattr(frame.f_trace, "__self__", None), FrameTracer)
            if is_watched and is_users(frame) and may_catch(frame, is_built_in):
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

    def _on_import_event(self, frame: types.FrameType, event: str, arg: object) -> Callable:
        self._importing = event != "return"
        return self._on_import_event

    def _on_call(self, frame: types.FrameType, event: str, arg: object) -> Callable | None:
        if id(frame.f_globals) in self._trusted or self.obstacle or self._importing:
            return None
        if frame.f_code.co_name == "_find_and_load":  # an import happens once, in eager mode too
            self._importing, frame.f_trace_lines = True, False
            return self._on_import_event
        if not self.follows(frame):
            if marks.trust_in(frame.f_globals.get("__file__")):
                self._trusted[id(frame.f_globals)] = frame.f_globals
            return None
        # From Python 3.13 on, the flag takes effect only on a frame that has its function already.
        frame.f_trace = FrameTracer(self, frame).on_event
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        return frame.f_trace

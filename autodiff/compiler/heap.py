"""The objects that exist when a recording starts. They are outside state, however the function comes by them.

There may be millions, so they are never listed. The garbage collector lists the objects that are new instead, and
outside tensors and functions are met one by one, as the function uses them.
"""

import ctypes
import functools
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any

from autodiff.compiler.purity import is_native
from autodiff.core import Tensor
from autodiff.kernels import fork_safe_lock

_SLOT: Any = vars(Tensor)["_array"]
_read, _write = _SLOT.__get__, _SLOT.__set__
# From Python 3.13 on, a class that has been changed 1,000 times loses its attribute cache for good.
_MOST_LISTENINGS = 300 if sys.version_info >= (3, 13) else sys.maxsize
_listenings, _lock = itertools.count(), fork_safe_lock()
# The heaps that hear of tensors, by their threads. While there are any, `Tensor._array` is `_HEARD`.
_listeners: dict[int, "Heap"] = {}


def reachable(roots: Iterable, parts_of: Callable[[Any], Iterable], skips: Callable[[Any], bool] | None = None) -> list:
    """`roots` and their parts at any depth, each once. What it `skips` is neither listed nor looked into."""
    found, stack = {}, list(roots)
    while stack:
        value = stack.pop()
        if id(value) not in found and not (skips and skips(value)):
            found[id(value)] = value
            stack += parts_of(value)
    return list(found.values())


def _get_array(tensor: Tensor) -> Any:
    if (heap := _listeners.get(get_ident())) is not None and id(tensor) not in heap.met:
        heap.meet(tensor)
    return _read(tensor)


def _set_array(tensor: Tensor, array: Any) -> None:
    if (heap := _listeners.get(get_ident())) is not None and id(tensor) not in heap.met:
        heap.meet(tensor)
    _write(tensor, array)


_HEARD = property(_get_array, _set_array)


def _word(address: int) -> int:
    """A pointer, without the low bits in which Python may keep flags."""
    return ctypes.c_size_t.from_address(address).value & ~3


def _running_frame(frame: types.FrameType) -> int:
    """The address of the interpreter's own record of a frame, which follows `f_back` in the frame's object."""
    return _word(id(frame) + object.__basicsize__ + 8)


@functools.cache
def _function_offset() -> int | None:
    """Where that record holds its function, which a frame does not show. None on a Python that we do not know."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 16) or sys.maxsize < 2**32:
        return None
    start, function = _running_frame(sys._getframe()), _function_offset.__wrapped__
    return next((offset for offset in range(0, 24, 8) if _word(start + offset) == id(function)), None)


class Heap:
    """`value in heap` says whether an object that the garbage collector tracks was there before this, until `close`."""

    def __init__(self) -> None:
        # A recording makes many objects that last, which would set off collections of the whole heap.
        self._was_collecting = gc.isenabled()
        gc.disable()
        gc.collect(0)
        # The old objects that are known, kept alive so that no id is used again. The first are those that still count
        # as young: none, unless another thread is collecting, or this Python has no generations.
        self._old = {id(value): value for value in gc.get_objects(0)}
        self._knows_all = id(sys.modules) in self._old
        # No old object can have the id that a new one has had.
        self._new: set[int] = set()
        self.met: set[int] = set()
        self._on_tensor: Callable[[Tensor], None] | None = None
        self._has_listed = False
        gc.callbacks.append(self._before_collection)

    def _before_collection(self, phase: str, details: dict) -> None:
        if phase == "start":
            self._new.update(map(id, gc.get_objects(0)))

    def __contains__(self, value: object) -> bool:
        if (key := id(value)) in self._old:
            return True
        if key in self._new or not gc.is_tracked(value):
            return isinstance(value, type) and is_native(value)
        if self._knows_all:
            return False
        # A collection makes the young objects old, so each is listed only once. It runs no finaliser under the watch.
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            self._before_collection("start", {})
            gc.collect(0)
        finally:
            sys.settrace(tracer)
        if key not in self._new:
            self._old[key] = value
        return key not in self._new

    def functions_of(self, frame: types.FrameType) -> list[types.FunctionType]:
        """The old functions among those that a frame may be running."""
        if (offset := _function_offset()) is None:
            found = gc.get_referrers(frame.f_code)
        else:
            address = _word(_running_frame(frame) + offset)
            found = [ctypes.cast(address, ctypes.py_object).value] if address else []
        return [x for x in found if type(x) is types.FunctionType and x.__code__ is frame.f_code and x in self]

    def listen(self, on_tensor: Callable[[Tensor], None]) -> None:
        """Give `on_tensor` each old tensor, before this thread first reads or replaces its array."""
        self._on_tensor = on_tensor
        with _lock:
            if get_ident() not in _listeners and next(_listenings) < _MOST_LISTENINGS:
                _listeners[get_ident()] = self
                Tensor._array = _HEARD
                return
        self.meet_all()

    def meet(self, tensor: Tensor) -> None:
        """Pass a tensor on, if it is old."""
        self.met.add(id(tensor))
        try:
            _read(tensor)
        except AttributeError:  # it is being made
            self._new.add(id(tensor))
        if self._on_tensor and tensor in self:
            self._on_tensor(tensor)

    def meet_all(self) -> None:
        """Pass on every old tensor. This alone takes time in proportion to the heap."""
        if not self._has_listed:
            self._has_listed = True
            for value in gc.get_objects():
                if issubclass(type(value), Tensor) and id(value) not in self.met:
                    self.meet(value)

    def close(self) -> None:
        """Stop listening, and let go of the objects."""
        with _lock:
            if _listeners.get(get_ident()) is self:
                del _listeners[get_ident()]
                if not _listeners:
                    Tensor._array = _SLOT
        gc.callbacks.remove(self._before_collection)
        self._old.clear()
        self._on_tensor = None
        if self._was_collecting:
            gc.enable()

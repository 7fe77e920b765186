"""Python objects on their way between a DataLoader and its workers.

Large arrays stay out of the pickle. They go from their own memory into a socket, and from there into pooled memory,
so a batch needs neither room in /dev/shm nor a file descriptor.
"""

import contextlib
import functools
import io
import pickle
import socket
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy as np

from autodiff import Tensor, bfloat16, kernels
from autodiff.coercion import canonical
from autodiff.compiler.heap import reachable
from autodiff.core import wrap

# Smaller arrays cost less to copy than to send apart.
_APART_BYTES = 1 << 15
_WAIT_FOR_ALL = getattr(socket, "MSG_WAITALL", 0)
# A pickle, and the arrays that it refers to.
Frames = Sequence[Any]


def send(connection: socket.socket, frames: Frames) -> None:
    """Write how many frames there are, their lengths, and the frames."""
    header = np.array([len(frames), *map(len, frames)], np.int64).tobytes()
    for frame in (header, *frames):
        connection.sendall(frame)


def _read(connection: socket.socket, size: int) -> np.ndarray:
    rest = (frame := kernels.empty((size,), np.dtype(np.uint8))).data
    while rest:
        if not (count := connection.recv_into(rest, 0, _WAIT_FOR_ALL)):
            raise EOFError
        rest = rest[count:]
    return frame


def receive(connection: socket.socket) -> Frames:
    """What `send` wrote. EOFError if the other end is closed."""
    count = _read(connection, 8).view(np.int64).item()
    return [_read(connection, size) for size in _read(connection, 8 * count).view(np.int64).tolist()]


def unpack(frames: Frames) -> Any:
    """The object that `pack` was given. Its arrays use the frames' memory."""
    return pickle.loads(frames[0], buffers=frames[1:])


@functools.lru_cache(maxsize=256)
def _own_class(identity: int, name: str) -> type:
    """The class of this process that has this `id`."""
    for cls in reachable([object], type.__subclasses__):
        if id(cls) == identity and cls.__qualname__ == name:
            return cls
    raise TypeError(f"DataLoader: a worker sent a {name}, a class that it made itself; define it outside the data set")


class _Pickler(cloudpickle.Pickler):
    """It also takes what multiprocessing can send, and notes the classes that no import would find."""

    def __init__(self, file: io.BytesIO, **options: Any) -> None:
        self.dispatch_table = ChainMap(cloudpickle.Pickler.dispatch_table, ForkingPickler(file).dispatch_table)
        super().__init__(file, pickle.HIGHEST_PROTOCOL, **options)
        self.classes: dict[type, int] = {}

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes[value] = id(value)
        return reduced


def with_definitions(value: Any) -> bytes:
    """The pickle of a value, with the code that a notebook or a function has defined, and of those classes' `id`s."""
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump((value, pickler.classes))  # which is complete by the time that its turn comes
    except (pickle.PicklingError, TypeError):
        if not hasattr(sys.modules["__main__"], "__file__"):
            raise
        # The code may use a global such as a lock, which the worker has anyway from importing the script.
        ForkingPickler(file := io.BytesIO()).dump((value, {}))
    return file.getvalue()


class _MessagePickler(_Pickler):
    identify: Callable[[type], int | None] | None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and not value.requires_grad and value.device.type == "cpu":
            return _arrived, (value._values("DataLoader"),), value.__reduce__()[2]  # its own way back copies the array
        if type(value) is np.ndarray and value.dtype == bfloat16:  # which has no buffer to send apart
            return np.ndarray.view, (value.view(np.uint16), bfloat16)
        reduced = super().reducer_override(value)
        is_defined_locally = isinstance(value, type) and reduced is not NotImplemented
        if is_defined_locally and self.identify and (identity := self.identify(value)):
            return _own_class, (identity, value.__qualname__)
        return reduced


def pack(value: Any, identify: Callable[[type], int | None] | None = None) -> Frames:
    """The frames of a value. `identify` gives the `id` that a class has in the receiving process.

    Sent with its definition, a class would arrive as another one, which `except` and `isinstance` do not know.
    """
    apart = []

    def stays(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= _APART_BYTES:
            apart.append(buffer.raw())
        return buffer.raw().nbytes < _APART_BYTES

    pickler = _MessagePickler(file := io.BytesIO(), buffer_callback=stays)
    pickler.identify = identify
    pickler.dump(value)
    return [file.getbuffer(), *apart]


class Failure:
    """An exception of a worker, in forms of which one is sure to arrive."""

    def __init__(self, error: Exception, identify: Callable[[type], int | None]) -> None:
        self.message, self.traceback = str(error), "".join(traceback.format_exception(error)).rstrip()
        self.forms = {}
        for name, form in {"whole": error, "class": type(error), "attributes": vars(error)}.items():
            with contextlib.suppress(Exception):
                self.forms[name] = [*map(bytes, pack(form, identify))]

    def _form(self, name: str, default: Any) -> Any:
        try:
            return unpack(self.forms[name])
        except Exception:
            return default

    def error(self, origin: str) -> Exception:
        """The exception, with its traceback as a note."""
        error = self._form("whole", None)
        # Pickle calls the class with the exception's message, which one that has other arguments misreads.
        if error is None or str(error) != self.message:
            kind = self._form("class", RuntimeError)
            error = kind.__new__(kind)
            error.args = (self.message,)
            vars(error).update(self._form("attributes", {}))
        error.add_note(f"In {origin}:\n{self.traceback}")
        return error


def _arrived(values: Any) -> Tensor:
    return wrap(canonical(values))

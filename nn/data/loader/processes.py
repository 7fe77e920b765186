"""Worker processes: each has a copy of one object, and calls its methods on request."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import stat
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

from . import transport

# How often to look whether a process at the other end still lives, should a third one hold its pipe open.
_POLL_SECONDS = 0.5
# How long a worker that is told to end may take to finish its batch.
_GRACE_SECONDS = 5.0
# Room for a batch of small images, and few switches between the processes for a large one. The system may allow less.
_SOCKET_BYTES = 4 << 20


def context_for(choice: BaseContext | str | None) -> Any:
    """The chosen context; else that of `set_start_method`; else on Linux fork, which needs no `if __name__` guard."""
    if isinstance(choice, multiprocessing.context.BaseContext):
        return choice
    default = "fork" if sys.platform == "linux" else "spawn"
    return multiprocessing.get_context(choice or multiprocessing.get_start_method(allow_none=True) or default)


@contextlib.contextmanager
def start_method_kept() -> Iterator[None]:
    """Spawning a process or making a lock fixes Python's default method, which `context_for` takes for a choice."""
    is_unset = multiprocessing.get_start_method(allow_none=True) is None
    try:
        yield
    finally:
        if is_unset:
            multiprocessing.set_start_method(None, force=True)


def _end_with_parent() -> None:
    # Elsewhere `is_alive` watches a pipe, which a third process may hold open. Windows never changes a parent's id.
    parent_id = os.getppid if sys.platform != "win32" else lambda: 0
    parent, first = multiprocessing.parent_process(), parent_id()
    while parent is not None and parent.is_alive() and parent_id() == first:
        parent.join(_POLL_SECONDS)
    os._exit(1)


def _reopen_files() -> None:
    """After a fork, processes share their position in each open file, and would read each other's records."""
    if sys.platform != "linux":
        return
    import fcntl

    for descriptor in map(int, os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ()):
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            # What is written, such as a log, must stay shared.
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
                with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as own:
                    own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), descriptor, os.get_inheritable(descriptor))


@contextlib.contextmanager
def _interrupts_held(method: str) -> Iterator[None]:
    """A new process inherits this, and so survives a Ctrl-C before it can ignore it. A fork server would keep it."""
    if sys.platform == "win32" or method == "forkserver":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Payload:
    """The object for a worker. A forked one inherits it, and any other gets None and then `pickled` by its socket.

    Locks and shared values pickle only while a process starts. But a start hangs if the process dies with much unread.
    """

    def __init__(self, server: Any) -> None:
        self.server, self.pickled = server, b""

    def __reduce__(self) -> tuple:
        self.pickled = transport.with_definitions(self.server)
        return _Payload, (None,)


def _serve(connection: socket.socket, payload: _Payload) -> None:
    """The life of a worker."""
    # Ctrl-C reaches every process of the terminal, and the parent may want more batches before it stops.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection.setblocking(True)
    server, identify = payload.server, id
    if server is not None:
        gc.freeze()  # collecting would copy the parent's pages, and run its finalizers
        _reopen_files()
    with contextlib.suppress(EOFError, ConnectionError):
        pickled = transport.receive(connection)[0]
        while True:
            request = transport.receive(connection)
            try:
                if server is None:
                    server, classes = pickle.loads(pickled)
                    identify, pickled = classes.get, None
                method, arguments = transport.unpack(request)
                reply = transport.pack(getattr(server, method)(*arguments), identify)
            except Exception as error:
                reply = transport.pack(transport.Failure(error, identify))
            transport.send(connection, reply)


class Call(Future):
    """A request to a worker. Its result is the frames of the reply, or None if the worker has ended."""

    worker: int


def _collect(connection: socket.socket, calls: deque[Call]) -> None:
    """Take in a worker's replies while the caller computes."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            try:
                frames = transport.receive(connection)
            except MemoryError as error:
                calls.popleft().set_exception(error)
                break
            calls.popleft().set_result(frames)
            del frames
    while calls:
        calls.popleft().set_result(None)


def _stop(owner: int, processes: list, connections: list[socket.socket], threads: list[threading.Thread]) -> None:
    if os.getpid() != owner:  # a forked process has a copy of the pool
        return
    for connection in connections:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
    deadline = time.monotonic() + _GRACE_SECONDS
    try:
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()
            process.join()
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(_POLL_SECONDS)
        for connection in connections:
            connection.close()


class Pool:
    """`count` processes, each with a copy of `server`. They end at `close`, or with this object, or with the parent."""

    def __init__(self, server: Any, count: int, context: Any) -> None:
        self._processes: list = []
        self._connections: list[socket.socket] = []
        self._calls: list[deque[Call]] = [deque() for _ in range(count)]
        threads: list[threading.Thread] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), self._processes, self._connections, threads)
        with self.killed_on_error():
            payloads = [self._start(server, context, worker) for worker in range(count)]
            for worker, payload in enumerate(payloads):
                self._send(worker, [payload.pickled])
                payload.pickled = b""
        for connection, calls in zip(self._connections, self._calls, strict=True):
            threads.append(threading.Thread(target=_collect, args=(connection, calls), daemon=True))
            threads[-1].start()

    def _start(self, server: Any, context: Any, worker: int) -> _Payload:
        (ours, theirs), payload = socket.socketpair(), _Payload(server)
        self._connections.append(ours)
        with theirs, start_method_kept(), _interrupts_held(context.get_start_method()):
            ours.setblocking(True)
            with contextlib.suppress(OSError):
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            name = f"DataLoader worker {worker}"
            process = context.Process(target=_serve, args=(theirs, payload), name=name, daemon=True)
            process.start()
            self._processes.append(process)
        return payload

    def _send(self, worker: int, frames: transport.Frames) -> None:
        with contextlib.suppress(ConnectionError):  # `wait` reports a worker that has died
            transport.send(self._connections[worker], frames)

    @contextlib.contextmanager
    def killed_on_error(self) -> Iterator[None]:
        """If the block raises, close, without waiting for a worker that may be stuck."""
        try:
            yield
        except BaseException:
            for process in self._processes:
                process.kill()
            self.close()
            raise

    def call(self, worker: int, method: str, *arguments: Any) -> Call:
        """Have a worker call a method, after those that it has been asked for."""
        call, frames = Call(), transport.pack((method, arguments))
        call.worker = worker
        with self.killed_on_error():  # half a request would garble the next
            self._calls[worker].append(call)
            self._send(worker, frames)
        return call

    def wait(self, calls: Collection[Call], timeout: float) -> Call:
        """The first of the calls that is answered. It raises if a worker dies, or after a `timeout` that is not 0."""
        deadline = time.monotonic() + (timeout or float("inf"))
        with self.killed_on_error():
            while not (done := [call for call in calls if call.done()]):
                if (left := deadline - time.monotonic()) <= 0:
                    raise RuntimeError(f"DataLoader timed out: no batch came within the timeout of {timeout} s")
                if not wait(calls, min(left, _POLL_SECONDS), FIRST_COMPLETED).done:
                    for process in self._processes:
                        if not process.is_alive():
                            raise _died(process)
            if done[0].result() is None:
                raise _died(self._processes[done[0].worker])
        return done[0]

    def result(self, call: Call) -> Any:
        """What an answered call returned. If it raised, so does this."""
        result = transport.unpack(call.result())
        if isinstance(result, transport.Failure):
            raise result.error(self._processes[call.worker].name)
        return result

    def call_all(self, method: str, arguments: list[tuple], timeout: float) -> list:
        """What a method returns in each worker, given its own arguments."""
        calls = [self.call(worker, method, *own) for worker, own in enumerate(arguments)]
        return [self.result(self.wait([call], timeout)) for call in calls]


def _died(process: BaseProcess) -> RuntimeError:
    process.join(_GRACE_SECONDS)
    code = process.exitcode or 0
    cause = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with exit code {code}"
    hint = "it may have run out of memory" if code < 0 else "its own error, if any, is printed above"
    return RuntimeError(
        f"{process.name} (pid {process.pid}) died: it exited unexpectedly {cause}; {hint}. "
        "num_workers=0 runs the data set in this process"
    )

"""The ranks, on MPI's buffer calls. Nothing is pickled, and this is the only module that imports mpi4py.

Every collective call has a rendezvous, in which each rank says what it is doing. So ranks that have parted ways, or one
that has ended, give an error where MPI would wait for ever or mix up two messages.
"""

import collections
import functools
import json
import os
import signal
import struct
import sys
import time
import zlib
from collections.abc import Sequence
from types import TracebackType

import numpy as np
from mpi4py import MPI

from autodiff.kernels import cores
from autodiff.kernels.usable_cores import allowed_cpus

from . import ranks

# What a rank is doing, a checksum of the details, and how many bytes it has to send.
_ANSWER = struct.Struct("<112sQQ")
_UNLIKE = "on other shapes or dtypes, or after other steps"
# A waiting rank polls for so many seconds. Then it naps for a share of the time so far, to leave its core to others.
_POLLING, _NAP_SHARE, _LONGEST_NAP = 0.002, 1 / 32, 0.01
# MPI counts elements in 32 bits.
_MOST_ELEMENTS = 1 << 30
# A launcher that is told to abort drops the output that it has not yet read.
_SECONDS_FOR_OUTPUT = 0.2
if sys.platform == "win32":
    _yield_core = functools.partial(time.sleep, 0)  # which on Linux would take 50 µs
else:
    _yield_core = os.sched_yield


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    return [array[start : start + _MOST_ELEMENTS] for start in range(0, len(array), _MOST_ELEMENTS)]


def share_of_cores(own: Sequence[int], of_host: Sequence[Sequence[int]], alone: int) -> int:
    """A rank's share of the threads that it would use `alone`, given its logical CPUs and every rank's on its host."""
    users = collections.Counter(core for allowed in of_host for core in allowed)
    return max(1, int(alone * sum(1 / users[core] for core in own) / len(own) + 1e-9))


class World:
    """All the processes that the launcher has started. Every rank must make the same calls, in the same order."""

    def __init__(self, expected: int) -> None:
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        if self.size != expected:
            raise RuntimeError(
                f"the launcher has started {expected} processes, but MPI sees {self.size}: use the mpiexec of the MPI "
                f"that mpi4py loads ({MPI.get_vendor()[0]}), or give srun an --mpi option that suits it. "
                f"{ranks.ALONE}"
            )
        # Transfers start whenever their data is ready, so they have an order of their own.
        self._calls, self._transfers = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        self._under_way: list[MPI.Request] = []
        self._started = 0
        self._show_exception, sys.excepthook = sys.excepthook, self._on_exception
        self._share_cores()

    def _share_cores(self) -> None:
        own = allowed_cpus()
        host = MPI.Get_processor_name()
        places = map(json.loads, self.gather("starting", json.dumps([host, own]).encode()))
        threads = share_of_cores(own, [allowed for name, allowed in places if name == host], cores.default_threads())
        if "OMP_NUM_THREADS" not in os.environ and cores.get_num_threads() == cores.default_threads():
            cores.set_num_threads(threads)

    def _on_exception(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            self._show_exception(kind, error, traceback)
        finally:
            reason = kind.__name__
            if ranks.training.step.stand_in:
                reason += ", in a batch with no item for it, which drop_last=True avoids"
            self._abort(reason, 128 + signal.SIGINT if kind is KeyboardInterrupt else 1)

    def _abort(self, reason: str, status: int) -> None:
        try:
            print(f"rank {self.rank} of {self.size} ends all ranks: {reason}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            time.sleep(_SECONDS_FOR_OUTPUT)
        finally:
            MPI.COMM_WORLD.Abort(status)
            os._exit(status)  # MPICH's call returns, and this rank would go on to report a second error

    def leave(self) -> None:
        """Wait for the others to end too. If they wait for this rank instead, end them."""
        try:
            if not MPI.Is_finalized():
                sys.stdout.flush()
                self.rendezvous("exiting")
        except (RuntimeError, KeyboardInterrupt) as error:
            self._abort(str(error) or type(error).__name__, 1)

    def rendezvous(self, doing: str, details: object = None, unlike: str = _UNLIKE, length: int = 0) -> list[int]:
        """Wait for all ranks, and give the `length` of each. They must be `doing` the same, with equal `details`.

        `unlike` tells the user what it means if those differ.
        """
        checksum = zlib.crc32(repr((details, self._started)).encode())
        own, received = _ANSWER.pack(doing.encode(), checksum, length), bytearray(_ANSWER.size * self.size)
        request, began = self._calls.Iallgather([own, MPI.BYTE], [received, MPI.BYTE]), time.monotonic()
        while not request.Test():
            waited = time.monotonic() - began
            _yield_core() if waited < _POLLING else time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP))
        answers = list(_ANSWER.iter_unpack(received))
        for rank, answer in enumerate(answers):
            if answer[:2] != answers[0][:2]:
                first, other = (text.rstrip(b"\0").decode(errors="replace") for text in (answers[0][0], answer[0]))
                if first == other:
                    raise RuntimeError(f"ranks 0 and {rank} are both {first}, but {unlike}")
                raise RuntimeError(
                    f"rank 0 is {first} while rank {rank} is {other}: all ranks must take the same steps"
                )
        return [answer[2] for answer in answers]

    @staticmethod
    def _wait(requests: list[MPI.Request]) -> None:
        """For work that every rank has started. MPI's own wait would hold a core that another rank may need."""
        while not MPI.Request.Testall(requests):
            _yield_core()

    def gather(self, doing: str, content: bytes) -> list[bytes]:
        """The `content` of each rank."""
        lengths = self.rendezvous(doing, length=len(content))
        received, ends = np.empty(sum(lengths), np.uint8), np.cumsum(lengths)
        self._wait([self._calls.Iallgatherv([content, MPI.BYTE], [received, lengths, MPI.BYTE])])
        return [part.tobytes() for part in np.split(received, ends[:-1])]

    def broadcast(self, doing: str, content: bytes, details: object = None, unlike: str = _UNLIKE) -> bytes:
        """The `content` of rank 0."""
        length = self.rendezvous(doing, details, unlike, len(content))[0]
        received = np.empty(length, np.uint8) if self.rank else np.frombuffer(content, np.uint8)
        self._wait([self._calls.Ibcast(piece) for piece in _pieces(received)])
        return received.tobytes() if self.rank else content

    def sum(self, doing: str, values: np.ndarray) -> np.ndarray:
        """The sum of each rank's `values`."""
        total = np.array(values, order="C")
        self.rendezvous(doing, (total.shape, total.dtype.str))
        self._wait([self._calls.Iallreduce(MPI.IN_PLACE, piece) for piece in _pieces(total.reshape(-1))])
        return total

    def start_sum(self, flat: np.ndarray) -> None:
        """Start to add up a vector over the ranks, in place. It is ready after `finish`."""
        self._under_way += [self._transfers.Iallreduce(MPI.IN_PLACE, piece) for piece in _pieces(flat)]
        self._started += 1

    def start_broadcast(self, flat: np.ndarray) -> None:
        """Start to overwrite a vector with that of rank 0. It is ready after `finish`."""
        self._under_way += [self._transfers.Ibcast(piece) for piece in _pieces(flat)]
        self._started += 1

    def progress(self) -> None:
        """MPI moves data only during its calls."""
        if self._under_way and MPI.Request.Testall(self._under_way):
            self._under_way = []

    def finish(self, doing: str, details: object, unlike: str) -> None:
        """Wait for what has been started."""
        self.rendezvous(doing, details, unlike)
        self._wait(self._under_way)
        self._under_way = []

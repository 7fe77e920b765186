"""The ranks, on MPI's buffer calls. Nothing is pickled here, and no other module calls MPI.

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
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import numpy as np
from mpi4py import MPI

from autodiff.distributed.joining import ALONE, circumstances
from autodiff.errors import DistError
from autodiff.kernels import cores
from autodiff.kernels.usable_cores import allowed_cpus

# What a rank is doing, a checksum of the details, and how many bytes it has to send.
_ANSWER = struct.Struct("<112sQQ")
_UNLIKE = "on other shapes or dtypes, or after other steps"
# A waiting rank polls for so many seconds. Then it naps for a share of the time so far, to leave its core to others.
_POLLING, _NAP_SHARE, _LONGEST_NAP = 0.002, 1 / 32, 0.01
# MPI moves a message's data only while it is polled, so a rank that waits for one takes shorter naps.
_LONGEST_NAP_IN_TRANSFER = 0.0002
# What a rank sent just before it ended has so many seconds of naps in which to arrive.
_GRACE = 2.0
_EXCHANGE_TAG, _FAREWELL_TAG = 0, 1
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


class Communicator:
    """Some ranks, which are `members` of the world. Each must make the same collective calls, in the same order.

    Methods that start something give its requests, for `wait`. `ended` gives the ranks of the world that have ended.
    """

    def __init__(self, communicator: Any, members: Sequence[int], ended: Callable[[], set[int]]) -> None:
        self.rank, self.size, self.members, self._ended = communicator.rank, communicator.size, members, ended
        # Gradients leave whenever they are ready, so they have an order of their own.
        self._calls, self._transfers = communicator, communicator.Dup()
        self._under_way: list[MPI.Request] = []
        self._started = 0
        # The seconds after which a wait raises.
        self.timeout: float | None = None

    def part(self, members: Sequence[int]) -> "Communicator":
        """A new communicator of these ranks. Each of them must ask for it, and the others need not."""
        communicator = self._calls.Create_group(self._calls.group.Incl(members))
        return Communicator(communicator, [self.members[rank] for rank in members], self._ended)

    def wait(
        self,
        requests: list,
        doing: str,
        peers: Sequence[int] | None = None,
        longest_nap: float = 0.0,
        statuses: list | None = None,
    ) -> None:
        """Wait for requests, which need the ranks `peers`, or all. MPI's own wait would hold a core."""
        began, napped = time.monotonic(), 0.0
        while not MPI.Request.Testall(requests, statuses):
            if (waited := time.monotonic() - began) < _POLLING:
                _yield_core()
                continue
            nap = min(waited * _NAP_SHARE, longest_nap if waited < _GRACE else longest_nap or _LONGEST_NAP_IN_TRANSFER)
            time.sleep(nap) if nap else _yield_core()
            if waited < _GRACE / 8:
                continue
            needed = self.members if peers is None else [self.members[rank] for rank in peers]
            if (ended := self._ended().intersection(needed)) and (napped := napped + nap) > _GRACE:
                raise DistError(f"rank {min(ended)} has ended while rank {self.members[self.rank]} is {doing}")
            if self.timeout is not None and waited > self.timeout:
                raise DistError(f"rank {self.members[self.rank]} has timed out after {self.timeout:g} s {doing}")

    @staticmethod
    def is_done(requests: list) -> bool:
        """Whether `wait` would return at once."""
        return all(not request or request.Get_status() for request in requests)

    def start_rendezvous(
        self, doing: str, details: object = None, unlike: str = _UNLIKE, length: int = 0
    ) -> Callable[[], list[int]]:
        """Say what this rank is doing. Gives the rest of `rendezvous`, which waits."""
        checksum = zlib.crc32(repr((details, self._started)).encode())
        own, received = _ANSWER.pack(doing.encode(), checksum, length), bytearray(_ANSWER.size * self.size)
        request = self._calls.Iallgather([own, MPI.BYTE], [received, MPI.BYTE])

        def finish() -> list[int]:
            self.wait([request], doing, longest_nap=_LONGEST_NAP)
            answers = list(_ANSWER.iter_unpack(received))
            for rank, answer in zip(self.members, answers, strict=True):
                if answer[:2] != answers[0][:2]:
                    first, other = (text.rstrip(b"\0").decode(errors="replace") for text in (answers[0][0], answer[0]))
                    if first == other:
                        raise DistError(f"ranks {self.members[0]} and {rank} are both {first}, but {unlike}")
                    raise DistError(
                        f"rank {self.members[0]} is {first} while rank {rank} is {other}: "
                        "all ranks must take the same steps"
                    )
            return [answer[2] for answer in answers]

        return finish

    def rendezvous(self, doing: str, details: object = None, unlike: str = _UNLIKE, length: int = 0) -> list[int]:
        """Wait for all ranks, and give the `length` of each. They must be `doing` the same, with equal `details`.

        `unlike` tells the user what it means if those differ.
        """
        return self.start_rendezvous(doing, details, unlike, length)()

    def start_reduction(self, flat: np.ndarray, operation: str) -> list:
        """Start to combine a vector over the ranks, in place, by MPI's operation of this name."""
        return [self._calls.Iallreduce(MPI.IN_PLACE, piece, getattr(MPI, operation)) for piece in _pieces(flat)]

    def start_copy(self, flat: np.ndarray, source: int) -> list:
        """Start to overwrite a vector with that of the rank `source`."""
        return [self._calls.Ibcast(piece, source) for piece in _pieces(flat)]

    def start_send(self, flat: np.ndarray, target: int, tag: int | None) -> Any:
        """Start to send bytes to one rank. Without a `tag`, they are part of a collective call."""
        if tag is None:
            return self._calls.Isend(flat, target, _EXCHANGE_TAG)
        return self._transfers.Issend(flat, target, tag)  # it ends once they have been received, as this rank may

    def start_receive(self, flat: np.ndarray, source: int | None, tag: int | None) -> Any:
        """Start to receive what `start_send` sends, from the rank `source` or from any."""
        source = MPI.ANY_SOURCE if source is None else source
        return (
            self._calls.Irecv(flat, source, _EXCHANGE_TAG) if tag is None else self._transfers.Irecv(flat, source, tag)
        )

    def finish_receive(self, request: Any, length: int, doing: str, source: int | None) -> int:
        """Wait for a message, which must have `length` bytes, and give the rank that has sent it."""
        status, peers = MPI.Status(), [source] if source is not None else [1 - self.rank] if self.size == 2 else []
        try:
            self.wait([request], doing, peers, _LONGEST_NAP_IN_TRANSFER, [status])
        except MPI.Exception as error:
            if MPI.ERR_TRUNCATE not in (error.Get_error_class(), MPI.Get_error_class(status.error)):
                raise
            raise DistError(f"while {doing}, more than the {length} bytes of the tensor have arrived") from None
        if status.count != length:
            raise DistError(f"while {doing}, {status.count} bytes have arrived for a tensor of {length}")
        return status.source

    def finish_send(self, request: Any, doing: str, target: int) -> None:
        """Wait until a message has left."""
        self.wait([request], doing, [target], _LONGEST_NAP_IN_TRANSFER)

    def gather(self, doing: str, content: bytes) -> list[bytes]:
        """The `content` of each rank."""
        lengths = self.rendezvous(doing, length=len(content))
        received, ends = np.empty(sum(lengths), np.uint8), np.cumsum(lengths)
        self.wait([self._calls.Iallgatherv([content, MPI.BYTE], [received, lengths, MPI.BYTE])], doing)
        return [part.tobytes() for part in np.split(received, ends[:-1])]

    def broadcast(self, doing: str, content: bytes, details: object = None, unlike: str = _UNLIKE) -> bytes:
        """The `content` of rank 0."""
        length = self.rendezvous(doing, details, unlike, len(content))[0]
        received = np.empty(length, np.uint8) if self.rank else np.frombuffer(content, np.uint8)
        self.wait(self.start_copy(received, 0), doing)
        return received.tobytes() if self.rank else content

    def sum(self, doing: str, values: np.ndarray) -> np.ndarray:
        """The sum of each rank's `values`."""
        total = np.array(values, order="C")
        self.rendezvous(doing, (total.shape, total.dtype.str))
        self.wait(self.start_reduction(total.reshape(-1), "SUM"), doing)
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
        self.wait(self._under_way, doing)
        self._under_way = []


class World(Communicator):
    """All the ranks: those that mpiexec or srun has started, or those that have come to a `meeting`."""

    def __init__(self, expected: int, meeting: Any) -> None:
        if (size := MPI.COMM_WORLD.size) != expected:
            vendor = MPI.get_vendor()[0]
            if meeting:
                raise DistError(
                    f"{vendor} joins only processes that its own launcher has started: run "
                    f"`mpiexec -n {expected} tapegrad SCRIPT`, or pip install mpich"
                )
            raise DistError(
                f"the launcher has started {expected} processes, but MPI sees {size}: use the mpiexec of the MPI "
                f"that mpi4py loads ({vendor}), or give srun an --mpi option that suits it. {ALONE}"
            )
        super().__init__(MPI.COMM_WORLD.Dup(), range(size), meeting.ended if meeting else self._leaving)
        if not meeting:
            self._show_exception, sys.excepthook = sys.excepthook, self._on_exception
        self._share_cores()
        if meeting:
            meeting.unlink_shared_memory()

    def _leaving(self) -> set[int]:
        return {rank for rank in self.members if self._calls.Iprobe(rank, _FAREWELL_TAG)}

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
            reason = kind.__name__ + "".join(note() for note in circumstances)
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
                others = [rank for rank in range(self.size) if rank != self.rank]
                farewells = [self._calls.Isend(b"", rank, _FAREWELL_TAG) for rank in others]
                self._ended = set  # the ranks that have sent theirs are waiting here too
                self.rendezvous("exiting")
                farewells += [self._calls.Irecv(bytearray(), rank, _FAREWELL_TAG) for rank in others]
                MPI.Request.Waitall(farewells)
        except (RuntimeError, KeyboardInterrupt) as error:
            self._abort(str(error) or type(error).__name__, 1)

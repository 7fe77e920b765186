"""What stands in for mpiexec when processes have been started in another way. Rank 0 runs this file as a script.

As it starts, an MPI of MPICH's family asks its launcher where the other ranks are, in the text protocol PMI-1.
This script answers them. Later it tells each rank which of the others have ended, and it ends after the last of them.
It has a process to itself because mpi4py holds the interpreter's lock while MPI starts. It imports nothing of ours.
"""

import contextlib
import json
import selectors
import signal
import socket
import sys
import uuid

_LONGEST_LINE = 1 << 16
# The answers that are the same for every rank.
_REPLIES = {
    "init": "response_to_init pmi_version=1 pmi_subversion=1",
    "get_maxes": "maxes kvsname_max=256 keylen_max=64 vallen_max=4096",
    "get_appnum": "appnum appnum=0",
    "get_my_kvsname": f"my_kvsname kvsname={uuid.uuid4().hex}",  # MPI names its shared memory after this
    "get_universe_size": "universe_size size=-1",
    "finalize": "finalize_ack",
}


def _tell(connection: socket.socket, line: str) -> None:
    with contextlib.suppress(OSError):  # a rank that has ended is noticed where it is read
        connection.sendall(f"{line}\n".encode())


class Manager:
    """The server of `size` ranks, which connect to `listener`."""

    def __init__(self, listener: socket.socket, size: int) -> None:
        self.listener, self.size = listener, size
        self.selector = selectors.DefaultSelector()
        self.selector.register(listener, selectors.EVENT_READ)
        self.ranks: dict[socket.socket, int] = {}
        self.hosts: dict[int, str] = {}
        self.values: dict[str, str] = {}
        self.at_barrier = 0
        self.have_started: set[socket.socket] = set()

    def serve(self) -> None:
        """Answer until every rank has ended, or one has that the others need in order to start."""
        while self.ranks or not self.hosts:
            for key, _ in self.selector.select():
                if key.fileobj is self.listener:
                    self.selector.register(self.listener.accept()[0], selectors.EVENT_READ, bytearray())
                else:
                    self._read(key.fileobj, key.data)  # type: ignore[arg-type]

    def _read(self, connection: socket.socket, unread: bytearray) -> None:
        try:
            unread += (received := connection.recv(_LONGEST_LINE))
            *lines, unread[:] = unread.split(b"\n")
            for line in lines:
                (self._answer if connection in self.ranks else self._admit)(connection, line.decode())
            if received and len(unread) < _LONGEST_LINE:
                return
        except (OSError, ValueError, TypeError, KeyError):
            pass
        self._drop(connection)

    def _admit(self, connection: socket.socket, line: str) -> None:
        rank, size, host = json.loads(line)
        if size != self.size or rank not in range(size) or rank in self.hosts:
            reason = f"rank 0 expects {self.size} processes" if size != self.size else "another process has that rank"
            _tell(connection, reason)
            raise ValueError(reason)
        self.ranks[connection], self.hosts[rank] = rank, str(host)
        if len(self.hosts) == self.size:
            self.selector.unregister(self.listener)
            self.listener.close()
            # Ranks on one host then talk through shared memory.
            names = list(dict.fromkeys(self.hosts[rank] for rank in range(size)))
            nodes = ",".join(f"({names.index(self.hosts[rank])},1,1)" for rank in range(size if names[1:] else 1))
            self.values["PMI_process_mapping"] = f"(vector,{nodes})"
            self._tell_all("ready")

    def _answer(self, connection: socket.socket, line: str) -> None:
        fields = dict(field.partition("=")[::2] for field in line.split())
        match fields["cmd"]:
            case "put":
                self.values[fields["key"]] = fields["value"]
                _tell(connection, "cmd=put_result rc=0")
            case "get":
                value = self.values.get(fields["key"])
                _tell(connection, f"cmd=get_result {'rc=-1 msg=unknown' if value is None else f'rc=0 value={value}'}")
            case "barrier_in":
                self.at_barrier += 1
                if self.at_barrier % self.size == 0:
                    self._tell_all("cmd=barrier_out rc=0")
            case "started":  # our own word, after which MPI no longer reads the connection
                self.have_started.add(connection)
            case command:
                _tell(connection, f"cmd={_REPLIES[command]} rc=0")

    def _tell_all(self, line: str) -> None:
        for connection in self.ranks:
            _tell(connection, line)

    def _drop(self, connection: socket.socket) -> None:
        self.selector.unregister(connection)
        connection.close()
        if (rank := self.ranks.pop(connection, None)) is not None:
            if connection not in self.have_started:
                sys.exit(1)
            self._tell_all(str(rank))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the ranks decide what Ctrl-C means
    Manager(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])).serve()

"""How processes that no mpiexec has started find each other: at an address, where rank 0 starts `manager.py`."""

import contextlib
import faulthandler
import importlib
import ipaddress
import json
import os
import re
import select
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

from autodiff.errors import DistError

_SECONDS_BETWEEN_TRIES = 0.02
_MOST_SECONDS_TO_START = 300


def _listen(host: str, port: int) -> socket.socket:
    """A socket at this address. A host's name may mean another address to each rank, so it stands for all of them."""
    try:
        interface = str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        interface = ""
    try:
        return socket.create_server((interface, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise DistError(
            f"rank 0 cannot listen at {host}:{port} ({error.strerror}): choose another MASTER_PORT, and make "
            "MASTER_ADDR the host of rank 0"
        ) from error


class Meeting:
    """A rank's connection to the manager. Making one waits for all `size` ranks, for up to `timeout` seconds.

    The `url` is tcp://HOST:PORT, or file://PATH of a file that all can reach, in which rank 0 leaves such an address.
    """

    def __init__(self, url: str, rank: int, size: int, timeout: float) -> None:
        if sys.platform == "win32":
            raise DistError(f"on Windows, start several processes with `mpiexec -n {size} tapegrad SCRIPT`")
        self.rank, self.size, self._deadline = rank, size, time.monotonic() + timeout
        self._ended: set[int] = set()
        parts = urlsplit(url)
        file = Path(unquote(parts.netloc + parts.path)) if parts.scheme == "file" else None
        address = None if file else (parts.hostname or "", parts.port or 0)
        if file and file.exists() and file.stat().st_size and not file.read_bytes().startswith(b"tcp://"):
            raise DistError(f"{file} holds other data: give init_method the path of a new or empty file")
        try:
            self._connection = self._host(address, file) if rank == 0 else self._connect(address, file)
            answer = self._introduce()
        except TimeoutError:
            raise DistError(f"rank {rank} has waited {timeout:g} s at {url}, and not all {size} ranks came") from None
        finally:
            if file and rank == 0:
                file.unlink(missing_ok=True)
        if answer != "ready":
            self._connection.close()
            raise DistError(f"rank {rank} of {size} cannot join at {url}: {answer or 'another rank has ended'}")
        os.register_at_fork(after_in_child=self._connection.close)  # or a loader's worker would hide this rank's end

    def _host(self, address: tuple[str, int] | None, file: Path | None) -> socket.socket:
        host, port = address or (socket.gethostname(), 0)
        with _listen(host, port) as listener:
            script = Path(__file__).with_name("manager.py")
            command = [sys.executable, "-I", "-S", str(script), str(listener.fileno()), str(self.size)]
            quiet = subprocess.DEVNULL
            self._manager = subprocess.Popen(command, stdin=quiet, stdout=quiet, pass_fds=[listener.fileno()])
            self._manager.returncode = 0  # it outlives this process if another rank does, so nothing waits for it
            interface, port = listener.getsockname()[:2]
            connection = socket.create_connection(("127.0.0.1" if interface == "0.0.0.0" else interface, port))
        if file:
            file.write_text(f"tcp://{host}:{port}\n")
        return connection

    def _connect(self, address: tuple[str, int] | None, file: Path | None) -> socket.socket:
        while (left := self._deadline - time.monotonic()) > 0:
            with contextlib.suppress(ConnectionError, FileNotFoundError):
                if file and (text := file.read_text(errors="replace")).startswith("tcp://") and text.endswith("\n"):
                    parts = urlsplit(text.strip())
                    is_here = parts.hostname == socket.gethostname().lower()
                    address = "127.0.0.1" if is_here else parts.hostname or "", parts.port or 0
                if address:
                    return socket.create_connection(address, left)
            time.sleep(_SECONDS_BETWEEN_TRIES)
        raise TimeoutError

    def _introduce(self) -> str:
        try:
            self._connection.settimeout(max(self._deadline - time.monotonic(), _SECONDS_BETWEEN_TRIES))
            self._connection.sendall(f"{json.dumps([self.rank, self.size, socket.gethostname()])}\n".encode())
            answer = self._line()
        except BaseException:
            self._connection.close()
            raise
        self._connection.settimeout(None)
        return answer

    def _line(self) -> str:
        """The manager's next line, which is empty if it has ended. Nothing is read ahead."""
        with contextlib.suppress(ConnectionError), self._connection.makefile("rb", buffering=0) as stream:
            return stream.readline().decode(errors="replace").strip()
        return ""

    def start_mpi(self) -> None:
        """Import mpi4py, whose MPI then takes the manager for its launcher."""
        import mpi4py

        # Finalizing would wait for the other ranks, which may be waiting for this one.
        mpi4py.rc.finalize = False
        variables = {"PMI_FD": self._connection.fileno(), "PMI_RANK": self.rank, "PMI_SIZE": self.size}
        os.environ.update({name: str(value) for name, value in variables.items()})
        # If another rank dies now, MPI may wait for it in native code. This timer needs no Python to end the wait.
        faulthandler.dump_traceback_later(_MOST_SECONDS_TO_START, exit=True, file=2)
        try:
            importlib.import_module("mpi4py.MPI")
        finally:
            faulthandler.cancel_dump_traceback_later()
            for name in variables:
                del os.environ[name]
        self._connection.sendall(b"cmd=started\n")

    @staticmethod
    def unlink_shared_memory() -> None:
        """Once all ranks have started, remove the names of the memory that they share, as finalizing MPI would."""
        with contextlib.suppress(OSError):
            for name in re.findall(r"/dev/shm/mpich_\S+$", Path("/proc/self/maps").read_text(), re.MULTILINE):
                Path(name).unlink(missing_ok=True)

    def ended(self) -> set[int]:
        """The ranks whose processes have ended."""
        poll = select.poll()  # type: ignore[attr-defined, unused-ignore]
        poll.register(self._connection, select.POLLIN)  # type: ignore[attr-defined, unused-ignore]
        while poll.poll(0) and (line := self._line()):
            self._ended.add(int(line))
        return self._ended

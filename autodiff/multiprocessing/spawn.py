"""Running a function in several processes, which all end if one fails."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

__all__ = [
    "ProcessContext", "ProcessException", "ProcessExitedException", "ProcessRaisedException", "SpawnContext", "spawn",
    "start_processes",
]  # fmt: skip
_SECONDS_TO_END = 30


class ProcessException(Exception):
    """The process with the number `error_index` has failed."""

    def __init__(self, msg: str, error_index: int = 0, pid: int = 0) -> None:
        super().__init__(msg)
        self.msg, self.error_index, self.pid, self.error_pid = msg, error_index, pid, pid


class ProcessRaisedException(ProcessException):
    """A process's function has raised. The message has its traceback."""


class ProcessExitedException(ProcessException):
    """A process has been killed by the signal `signal_name`, or has exited with an `exit_code` other than 0."""

    def __init__(
        self, msg: str, error_index: int = 0, error_pid: int = 0, exit_code: int = 1, signal_name: str | None = None
    ) -> None:
        super().__init__(msg, error_index, error_pid)
        self.exit_code, self.signal_name = exit_code, signal_name


def _end_with(parent: Any) -> None:
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _run(function: Callable, index: int, args: Sequence, report: Any, is_joined: bool) -> None:
    if is_joined:
        threading.Thread(target=_end_with, args=[multiprocessing.parent_process()], daemon=True).start()
    try:
        function(index, *args)
    except KeyboardInterrupt:
        pass  # the parent has been interrupted too, and reports it
    except Exception:
        report.send_bytes(traceback.format_exc().encode(errors="replace"))
        sys.exit(1)


class ProcessContext:
    """The `processes` that `start_processes` has started."""

    def __init__(self, processes: list, reports: list) -> None:
        self.processes = processes
        self.sentinels = {process.sentinel: index for index, process in enumerate(processes)}
        self._reports = {report: index for index, report in enumerate(reports)}
        self._tracebacks: dict[int, str] = {}

    def pids(self) -> list[int]:
        """The id of each process."""
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait up to `timeout` seconds for news of a process, and say whether all have ended.

        If one has failed, the others get `grace_period` seconds and are then ended, and this raises its error.
        """
        ready = multiprocessing.connection.wait([*self._reports, *self.sentinels], timeout) if self.sentinels else []
        for report in [report for report in self._reports if report.poll()]:
            index = self._reports.pop(report)
            with report:
                try:
                    self._tracebacks[index] = report.recv_bytes().decode()
                except EOFError:
                    continue
        ended = [self.sentinels.pop(sentinel) for sentinel in ready if sentinel in self.sentinels]
        for index in ended:
            self.processes[index].join()
        if failed := [*self._tracebacks, *(index for index in ended if self.processes[index].exitcode)]:
            error = self._error(failed[0])
            self._end_all(grace_period or 0, failed[0])
            raise error
        return not self.sentinels

    def _error(self, index: int) -> ProcessException:
        pid, code = self.processes[index].pid, self.processes[index].exitcode
        if index in self._tracebacks:
            message = f"\n\n-- Process {index} terminated with the following error:\n{self._tracebacks[index]}"
            return ProcessRaisedException(message, index, pid)
        name = next((known.name for known in signal.Signals if known == -code), None)
        how = f"signal {name}" if name else f"exit code {code}"
        return ProcessExitedException(f"process {index} terminated with {how}", index, pid, code, name)

    def _end_all(self, grace_period: float, failed: int) -> None:
        self.processes[failed].join(1)  # it may still be writing out what it has printed
        for seconds, action in (grace_period, "terminate"), (_SECONDS_TO_END, "kill"):
            deadline = time.monotonic() + seconds
            for process in self.processes:
                process.join(max(deadline - time.monotonic(), 0))
            for process in self.processes:
                getattr(process, action)()
        for process in self.processes:
            process.join()
        self.sentinels.clear()


SpawnContext = ProcessContext


def start_processes(
    fn: Callable,
    args: Sequence = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Run `fn(index, *args)` in each of `nprocs` new processes, and wait for them; or return them, unless `join`."""
    context: Any = multiprocessing.get_context(start_method)
    processes, reports = [], []
    try:
        for index in range(nprocs):
            report, child_end = context.Pipe(duplex=False)
            with child_end:
                process = context.Process(target=_run, args=(fn, index, args, child_end, join), daemon=daemon)
                process.start()
            processes.append(process)
            reports.append(report)
    except BaseException:
        for process in processes:  # they would wait for the rest
            process.terminate()
        raise
    started = ProcessContext(processes, reports)
    while join and not started.join():
        pass
    return None if join else started


def spawn(
    fn: Callable,
    args: Sequence = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """`start_processes`. The processes import the script anew, so `fn` must stand at the top level of a module."""
    return start_processes(fn, args, nprocs, join, daemon, start_method)

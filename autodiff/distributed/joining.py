"""This process's place among those that a launcher has started. MPI loads only where there are several."""

import atexit
import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from autodiff.errors import DistError

# Where launchers put the number of processes. Slurm's comes last: mpiexec may start its own helpers with srun.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# What the mpiexec of Open MPI and that of MPICH set, and srun does not.
_MPIEXEC_VARIABLES = {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"}
# A rank's own children inherit those, and this one tells them apart.
_PROCESS_VARIABLE = "TAPEGRAD_RANK_PROCESS"
ALONE = "To train in this process alone, call fit with parallel=False"
DEFAULT_SECONDS = 1800
# The `World` that this process has joined, and the process's id, since a forked child inherits this list.
_joined: list[tuple[Any, int]] = []
# Each of these gives what it has to add to the report of an exception that ends all ranks.
circumstances: list[Callable[[], str]] = []


def _is_typed_in_a_slurm_shell() -> bool:
    """Whether this is a command in the shell of `srun --pty`, which inherits the size of a step that it is no part of.

    Of Slurm's tasks, only one with a terminal leads a session. An interactive shell gives each command its own process
    group, and a script does not.
    """
    if sys.platform == "win32" or "SLURM_PTY_PORT" not in os.environ or not _MPIEXEC_VARIABLES.isdisjoint(os.environ):
        return False
    try:
        task = int(os.environ["SLURM_TASK_PID"])
        return os.getsid(task) == task != os.getpgrp()
    except (KeyError, OSError):  # a container may hide the task
        return False


_IN_A_SLURM_SHELL = _is_typed_in_a_slurm_shell()


def started_by_mpi() -> int:
    """How many processes mpiexec or srun has started, this one included."""
    if _IN_A_SLURM_SHELL:
        return 1
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)


def is_torchelastic_launched() -> bool:
    """Whether `python -m autodiff.distributed.run` or torchrun has started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def launched() -> int:
    """How many ranks there are, this one included, whether or not they have joined yet."""
    if _joined:
        return _joined[0][0].size
    return int(os.environ.get("WORLD_SIZE", 1)) if is_torchelastic_launched() else started_by_mpi()


def _is_rank() -> bool:
    return launched() > 1 and os.environ.setdefault(_PROCESS_VARIABLE, str(os.getpid())) == str(os.getpid())


def _refuse_child() -> None:
    names = [name for name in (*_SIZE_VARIABLES, "TORCHELASTIC_RUN_ID") if name in os.environ]
    cure = f"start it without {', '.join(names)} in its environment" if names else "start it by spawn, not by fork"
    raise DistError(
        f"this process is a child of a rank, and cannot join the ranks: call fit with parallel=False, or {cure}"
    )


def world() -> Any:
    """The `World` of all ranks, which the first call joins; None in a process that runs alone."""
    if _joined and _joined[0][1] == os.getpid():
        return _joined[0][0]
    if launched() == 1:
        return None
    if _joined or not _is_rank():
        _refuse_child()
    if is_torchelastic_launched():
        return meet(master_url(), int(os.environ["RANK"]), launched(), DEFAULT_SECONDS)
    return _join(launched(), None)


def master_url() -> str:
    """The address that MASTER_ADDR and MASTER_PORT give."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        raise DistError(
            "PyTorch's own torchrun holds the port at which the ranks would meet: give the same arguments to "
            "`tapegrad -m torch.distributed.run`, or for a script that imports autodiff, to "
            "`python -m autodiff.distributed.run`"
        )
    host, port = required("MASTER_ADDR"), required("MASTER_PORT")
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port}"


def required(variable: str) -> str:
    """The value of a variable that a launcher sets."""
    if not os.environ.get(variable):
        raise ValueError(
            f"the ranks cannot meet, as the environment variable {variable} is not set: start the script with "
            "`tapegrad -m torch.distributed.run --nproc_per_node=N SCRIPT`, or give init_process_group a rank, a "
            'world_size and an init_method such as "tcp://127.0.0.1:29500"'
        )
    return os.environ[variable]


def meet(url: str, rank: int, size: int, timeout: float) -> Any:
    """Join the other processes that call this with the same `url` and `size`, and return their `World`."""
    from autodiff.distributed.meeting import Meeting

    parts = urlsplit(url)
    if not (parts.scheme == "file" or (parts.scheme == "tcp" and parts.hostname and parts.port)):
        raise ValueError(f"expected env://, tcp://HOST:PORT or file://PATH as the place to meet, got {url!r}")
    if importlib.util.find_spec("mpi4py") is None:
        raise _no_mpi(size, "no module named mpi4py")
    if "mpi4py.MPI" in sys.modules:
        raise DistError(
            "MPI has already started in this process, and can do so only once: import mpi4py after the ranks have "
            f"met, or start them with `mpiexec -n {size} tapegrad SCRIPT`"
        )
    return _join(size, Meeting(url, rank, size, timeout))


def has_joined() -> bool:
    """Whether this process, or the one that it was forked from, has joined other ranks."""
    return bool(_joined)


def _no_mpi(size: int, reason: object) -> ImportError:
    return ImportError(
        f"this is one of {size} processes, which need mpi4py and an MPI library to train one model: "
        f"pip install 'tapegrad[mpi]', and also mpich if the system has no MPI ({reason}). {ALONE}"
    )


def _join(size: int, meeting: Any) -> Any:
    try:
        if meeting:
            meeting.start_mpi()
        from autodiff.distributed.communicator import World
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI library
        raise _no_mpi(size, error) from error
    _joined.append((World(size, meeting), os.getpid()))
    return world()


def _leave() -> None:
    if not _is_rank():
        return
    # MPICH's launcher overlooks a process that ends before it has joined, and the others would wait for ever.
    if "PMI_FD" in os.environ:
        with contextlib.suppress(ImportError):
            world()
    if _joined:
        world().leave()


if _is_rank() and not is_torchelastic_launched():
    atexit.register(_leave)

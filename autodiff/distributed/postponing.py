"""Keeping MPI unstarted while a library only asks whether mpiexec has started this process.

Importing `mpi4py.MPI` starts MPI, which can start only once. A process that has started it alone can no longer join
other ranks. Trainers do that import to look for a cluster, just before they start ranks of their own.
"""

import importlib
import importlib.util
import sys
from typing import Any

from autodiff.distributed.joining import started_by_mpi


class _Unstarted:
    """Stands for `mpi4py.MPI`, or for its attribute `part`. Using any name but those it is given starts MPI."""

    def __init__(self, part: str = "", **known: Any) -> None:
        vars(self).update(known, _part=part)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that look through modules ask for these
            raise AttributeError(name)
        module = importlib.import_module("mpi4py.MPI")
        return getattr(getattr(module, self._part) if self._part else module, name)


def postpone_mpi() -> None:
    """In a process without mpiexec, let `from mpi4py import MPI` say "rank 0 of 1" without starting MPI."""
    if started_by_mpi() == 1 and "mpi4py.MPI" not in sys.modules and importlib.util.find_spec("mpi4py"):
        world = _Unstarted("COMM_WORLD", rank=0, size=1, Get_rank=lambda: 0, Get_size=lambda: 1)
        vars(importlib.import_module("mpi4py"))["MPI"] = _Unstarted(COMM_WORLD=world)

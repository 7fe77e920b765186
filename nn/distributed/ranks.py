"""This process's place among those that a launcher has started. MPI loads only where there are several."""

import atexit
import collections
import contextlib
import dataclasses
import functools
import os
import sys
from typing import Any

from autodiff.ops.effects import assumed
from autodiff.random import default_generator

# Where launchers put the number of processes. Slurm's comes last: mpiexec may start its own helpers with srun.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# What the mpiexec of Open MPI and that of MPICH set, and srun does not.
_MPIEXEC_VARIABLES = {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"}
# A rank's own children inherit those, and this one tells them apart.
_PROCESS_VARIABLE = "TAPEGRAD_RANK_PROCESS"
# Enough for a count to outlast what a loop logs while it accumulates gradients.
_TOTALS_KEPT = 256
ALONE = "To train in this process alone, call fit with parallel=False"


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


def launched() -> int:
    """How many processes the launcher has started, this one included."""
    if _IN_A_SLURM_SHELL:
        return 1
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)


def _is_rank() -> bool:
    return launched() > 1 and os.environ.setdefault(_PROCESS_VARIABLE, str(os.getpid())) == str(os.getpid())


@functools.cache
def world() -> Any:
    """The `World` of all ranks, which the first call joins; None in a process that runs alone."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise RuntimeError(
            f"torchrun would train separate copies of the model: start the script with mpiexec or srun. {ALONE}"
        )
    if launched() == 1:
        return None
    if not _is_rank():
        raise RuntimeError(
            "this process is a child of a rank, and cannot join the ranks: call fit with parallel=False, or start it "
            f"without {', '.join(name for name in _SIZE_VARIABLES if name in os.environ)} in its environment"
        )
    try:
        from .world import World
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI library
        raise ImportError(
            f"this is one of {launched()} processes, which need mpi4py and an MPI library to train one model: "
            f"pip install 'tapegrad[mpi]', and also mpich if the system has no MPI ({error}). {ALONE}"
        ) from error
    return World(launched())


@dataclasses.dataclass
class Step:
    """What is known of the batch that this rank has a part of."""

    # This rank's weight in the mean over the batch. None stands for equal weights.
    share: float | None = None
    # A checksum of the data set and the whole batch's indices, on which the ranks must agree.
    tag: int = 0
    # Whether the batch has no item for this rank, which has been given one that is not to count.
    stand_in: bool = False
    # The length of the whole batch, where that is known, and of this rank's part.
    items: int | None = None
    own_items: int = 0
    # Whether a DistributedSampler has divided the batch, so that the loader's `batch_size` is each rank's.
    is_sampled: bool = False
    # What `nn.parallel.weigh` was given, which overrules the denominators of the losses.
    weight: float | str | None = None


@dataclasses.dataclass
class Training:
    """What loaders, layers and backward passes tell each other."""

    step: Step = dataclasses.field(default_factory=Step)
    # Weak references to each model's `Replica`, oldest first.
    references: list = dataclasses.field(default_factory=list)
    # Whether `fit` or `evaluate` is running on all ranks.
    is_supervised: bool = False
    # How many backward passes have reached a replica.
    passes: int = 0
    # What earlier batches have shown of the numbers that losses are divided by. See `nn.objective.divisors`.
    divisors: dict = dataclasses.field(default_factory=dict)
    # The latest numbers that the user has added up over the ranks, and so may divide a loss by.
    totals: collections.deque = dataclasses.field(default_factory=lambda: collections.deque(maxlen=_TOTALS_KEPT))

    @property
    def replicas(self) -> list:
        """One for each model that the ranks train together."""
        return [replica for reference in self.references if (replica := reference()) is not None]

    def remove(self, reference: Any) -> None:
        """Forget a replica. After the last one, the ranks draw the same random numbers again."""
        self.references = [other for other in self.references if other is not reference]
        if not self.references:
            self.step, self.divisors, default_generator.lane = Step(), {}, 0
            self.totals.clear()


training = Training()


def are_training() -> bool:
    """Whether the ranks train a model together, and so hold parts of one batch."""
    return assumed(lambda: bool(training.references))


def share_of_constant() -> float:
    """How much this rank adds of something that the whole batch has once, such as the 1 in a denominator n + 1."""
    return 1.0 if training.step.items is None else training.step.own_items / max(training.step.items, 1)


def _leave() -> None:
    if not _is_rank():
        return
    # MPICH's launcher overlooks a process that ends before it has joined, and the others would wait for ever.
    if "PMI_FD" in os.environ:
        with contextlib.suppress(ImportError):
            world()
    if world.cache_info().currsize:
        world().leave()


if _is_rank():
    atexit.register(_leave)

"""Process groups: setting them up, and asking them for ranks and sizes."""

import itertools
import operator
import os
from collections.abc import Sequence
from datetime import timedelta
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, ClassVar
from urllib.parse import parse_qs

from autodiff.distributed import joining
from autodiff.errors import DistError
from autodiff.ops.effects import assumed

__all__ = [
    "Backend", "GroupMember", "ProcessGroup", "default_pg_timeout", "destroy_process_group", "get_backend",
    "get_global_rank", "get_group_rank", "get_node_local_rank", "get_process_group_ranks", "get_rank", "get_world_size",
    "group", "init_process_group", "is_available", "is_backend_available", "is_gloo_available", "is_initialized",
    "is_mpi_available", "is_nccl_available", "is_ucc_available", "is_xccl_available", "new_group", "new_subgroups",
]  # fmt: skip

default_pg_timeout = timedelta(seconds=joining.DEFAULT_SECONDS)


class Backend(str):
    """The name of a back end, in lower case. Whichever a program names, MPI carries the data."""

    UNDEFINED, GLOO, NCCL, MPI = "undefined", "gloo", "nccl", "mpi"
    backend_list: ClassVar = [UNDEFINED, GLOO, NCCL, MPI]
    default_device_backend_map: ClassVar = {"cpu": GLOO, "cuda": NCCL}

    def __new__(cls, name: str) -> Any:
        name = str(name).lower()
        if any(part.rpartition(":")[2] not in cls.backend_list for part in name.split(",")):
            raise ValueError(f'expected the back end "gloo", "nccl" or "mpi", got {name!r}')
        return name


class ProcessGroup:
    """Some of the processes, which `init_process_group` and `new_group` make. `ranks` are their global ranks."""

    def __init__(self, ranks: Sequence[int], own_rank: int, backend: str, timeout: timedelta | None) -> None:
        if not isinstance(timeout, timedelta | None):
            raise TypeError(f"timeout must be a datetime.timedelta, got {timeout!r}")
        self.ranks, self.backend, self._rank = list(ranks), backend, list(ranks).index(own_rank)
        # A group of one process needs no MPI, and has no communicator.
        self.communicator: Any = joining.world().part(ranks) if len(ranks) > 1 else None
        if self.communicator:
            self.communicator.timeout = (timeout or default_pg_timeout).total_seconds()
        # The collective calls that have been started and not waited for, oldest first.
        self.pending: list = []
        self.is_destroyed = False

    def rank(self) -> int:
        """This process's rank in the group."""
        return self._rank

    def size(self) -> int:
        """The number of processes."""
        return len(self.ranks)

    def name(self) -> str:
        """The name of the back end."""
        return self.backend

    def __deepcopy__(self, memo: dict) -> "ProcessGroup":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a ProcessGroup belongs to running processes, and cannot be pickled")


# WORLD is the default group, of all processes. `new_group` gives NON_GROUP_MEMBER to those that it leaves out.
group = GroupMember = SimpleNamespace(WORLD=None, NON_GROUP_MEMBER=-100)
_groups: list[ProcessGroup] = []


def is_available() -> bool:
    """True. Several processes also need the `mpi` extra, and say so if it is missing."""
    return True


def is_gloo_available() -> bool:
    """True: a program may name this back end."""
    return True


def is_mpi_available() -> bool:
    """Whether mpi4py is installed."""
    return find_spec("mpi4py") is not None


def is_nccl_available() -> bool:
    """False: there is no back end that sends from one GPU straight to another."""
    return False


is_ucc_available = is_xccl_available = is_nccl_available


def is_backend_available(backend: str) -> bool:
    """Whether the back end of this name is available."""
    return backend.lower() == Backend.GLOO or (backend.lower() == Backend.MPI and is_mpi_available())


def is_initialized() -> bool:
    """Whether there is a default group."""
    return assumed(lambda: group.WORLD is not None)


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int | None = -1,
    store: None = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
) -> None:
    """Wait for all `world_size` processes, and make the default group of them.

    They meet at `init_method`: "tcp://HOST:PORT" on the host of rank 0, "file://PATH", or by default "env://", which
    reads MASTER_ADDR and MASTER_PORT. `rank` and `world_size` default to RANK and WORLD_SIZE. Under mpiexec or srun
    none of these is needed, and a process that no launcher has started is rank 0 of 1. Any wait raises after `timeout`.
    """
    if group.WORLD is not None:
        raise ValueError("init_process_group: trying to initialize the default process group twice")
    if store is not None:
        raise NotImplementedError('init_process_group takes no store: pass init_method="tcp://HOST:PORT" instead')
    if not isinstance(timeout, timedelta | None):
        raise TypeError(f"init_process_group: timeout must be a datetime.timedelta, got {timeout!r}")
    backend = Backend(backend or Backend.GLOO)
    url, _, query = (init_method or "env://").partition("?")
    rank, size = _given(rank, "rank", query), _given(world_size, "world_size", query)
    is_started = joining.has_joined() or (joining.started_by_mpi() > 1 and not joining.is_torchelastic_launched())
    if is_started and not (size == 1 and joining.has_joined()):
        world = joining.world()
        if rank not in (None, world.rank) or size not in (None, world.size):
            raise DistError(
                f"init_process_group: asked for rank {rank} of {size}, but this process is rank {world.rank} of "
                f"{world.size} for as long as it runs: leave both out, or start new processes"
            )
        rank, size = world.rank, world.size
    elif size is None and rank is None and _is_surely_alone(url):
        rank, size = 0, 1
    else:
        size = int(joining.required("WORLD_SIZE")) if size is None else size
        rank = (0 if size == 1 else int(joining.required("RANK"))) if rank is None else rank
        if not 0 <= rank < size:
            raise ValueError(f"init_process_group: rank must be from 0 to world_size - 1, got {rank} and {size}")
        if size > 1:
            url = joining.master_url() if url == "env://" else url
            joining.meet(url, rank, size, (timeout or default_pg_timeout).total_seconds())
    group.WORLD = ProcessGroup(range(size), rank, backend, timeout)
    _groups.append(group.WORLD)


def _is_surely_alone(url: str) -> bool:
    """Whether nothing suggests that this process is one of several, each of which would train by itself."""
    from multiprocessing import parent_process

    return url == "env://" and "MASTER_ADDR" not in os.environ and parent_process() is None


def _given(value: int | None, name: str, query: str) -> int | None:
    """An argument of `init_process_group`, or else what the URL's query or the environment says; None if nothing."""
    if value is not None and value != -1:
        return operator.index(value)
    text = parse_qs(query).get(name, [os.environ.get(name.upper())])[0]
    return int(text) if text else None


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Finish what a group has under way, and close it. Closing the default group closes all."""
    if (chosen := member_of(group)) is None:
        return
    for closing in list(_groups) if chosen is GroupMember.WORLD else [chosen]:
        if closing.pending:
            closing.pending[-1].wait()
        closing.is_destroyed = True
        _groups.remove(closing)
    if chosen is GroupMember.WORLD:
        GroupMember.WORLD = None


def _get_default_group() -> ProcessGroup:
    if group.WORLD is None:
        raise ValueError("Default process group has not been initialized: call init_process_group first")
    return group.WORLD


def member_of(group: Any) -> ProcessGroup | None:
    """The group that a `group` argument stands for, or None if this process is not in it."""
    if group is None:
        return _get_default_group()
    if isinstance(group, ProcessGroup):
        if group.is_destroyed:
            raise ValueError("this process group has been destroyed")
        return group
    if isinstance(group, int) and group == GroupMember.NON_GROUP_MEMBER:
        return None
    raise TypeError(f"group must be a ProcessGroup or None, got {type(group).__name__}")


def _own(group: Any) -> ProcessGroup:
    if (chosen := member_of(group)) is None:
        raise ValueError("this process is not in the group")
    return chosen


def get_rank(group: ProcessGroup | None = None) -> int:
    """This process's rank in the group, from 0; or -1 if it is not in it."""
    return chosen.rank() if (chosen := member_of(group)) else -1


def get_world_size(group: ProcessGroup | None = None) -> int:
    """The number of processes in the group; or -1 if this one is not in it."""
    return chosen.size() if (chosen := member_of(group)) else -1


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """This process's rank on its host, from LOCAL_RANK."""
    if (rank := os.environ.get("LOCAL_RANK", fallback_rank)) is None:
        raise RuntimeError("get_node_local_rank: LOCAL_RANK is not set, and there is no fallback_rank")
    return int(rank)


def get_backend(group: ProcessGroup | None = None) -> str:
    """The name of the back end that the group was asked for."""
    return _own(group).backend


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    """The global ranks of the group's processes."""
    return list(_own(group).ranks)


def get_group_rank(group: ProcessGroup | None, global_rank: int) -> int:
    """The rank in the group of the process with this global rank."""
    if global_rank not in (ranks := _own(group).ranks):
        raise ValueError(f"global rank {global_rank} is not part of the group, whose ranks are {ranks}")
    return ranks.index(global_rank)


def get_global_rank(group: ProcessGroup | None, group_rank: int) -> int:
    """The global rank of the process with this rank in the group."""
    if group_rank not in range(len(ranks := _own(group).ranks)):
        raise ValueError(f"rank {group_rank} is not part of a group of {len(ranks)}")
    return ranks[group_rank]


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: Any = None,
) -> Any:
    """A group of these global ranks, in rising order; or `GroupMember.NON_GROUP_MEMBER` on any other rank."""
    world = _get_default_group()
    ranks = world.ranks if ranks is None else sorted(map(operator.index, ranks))
    if len(set(ranks)) < len(ranks) or not set(ranks) <= set(world.ranks):
        raise ValueError(f"new_group: expected different ranks below {world.size()}, got {ranks}")
    if world.rank() not in ranks:
        return GroupMember.NON_GROUP_MEMBER
    _groups.append(ProcessGroup(ranks, world.rank(), Backend(backend or world.backend), timeout))
    return _groups[-1]


def new_subgroups(
    group_size: int, group: ProcessGroup | None = None, timeout: timedelta | None = None, backend: str | None = None
) -> tuple[ProcessGroup, list]:
    """Cut a group into groups of `group_size` neighbours. Gives this process's, and all of them."""
    ranks = _own(group).ranks
    if group_size < 1 or len(ranks) % group_size:
        raise ValueError(f"new_subgroups: group_size must divide the {len(ranks)} ranks, got {group_size}")
    cuts = itertools.pairwise(range(0, len(ranks) + 1, group_size))
    groups = [new_group(ranks[start:stop], timeout, backend) for start, stop in cuts]
    return groups[get_rank(group) // group_size], groups

"""Python's `multiprocessing`, with `spawn`, which runs a function in several processes and reports their errors.

A tensor that is sent to another process is shared with it if `share_memory_` has been called, and otherwise copied.
"""

import multiprocessing as _standard
from multiprocessing import *

from autodiff.multiprocessing.spawn import *
from autodiff.ops.shape.sharing import send_by_descriptor
from autodiff.parameter import Buffer, Parameter

__all__ = [*_standard.__all__, "ProcessContext", "ProcessExitedException", "ProcessRaisedException", "SpawnContext"]  # noqa: F405
__all__ += ["get_all_sharing_strategies", "get_sharing_strategy", "set_sharing_strategy", "spawn", "start_processes"]  # noqa: F405
_strategy = ["file_descriptor"]
send_by_descriptor(Parameter)
send_by_descriptor(Buffer)


def get_all_sharing_strategies() -> set[str]:
    """The names that `set_sharing_strategy` takes."""
    return {"file_descriptor", "file_system"}


def get_sharing_strategy() -> str:
    """The name that `set_sharing_strategy` was last given."""
    return _strategy[0]


def set_sharing_strategy(new_strategy: str) -> None:
    """Accept PyTorch's choice of how to share memory. Shared tensors always travel as file descriptors here."""
    if new_strategy not in get_all_sharing_strategies():
        raise ValueError(f"expected one of {sorted(get_all_sharing_strategies())}, got {new_strategy!r}")
    _strategy[0] = new_strategy


def __getattr__(name: str) -> object:
    """The standard library's modules, such as `pool` and `queues`, once they have been imported."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(_standard, name)

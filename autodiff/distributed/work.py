"""What every exchange of tensors is made of: their values as arrays, and the `Work` that writes the results back."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import Tensor, wrap
from autodiff.distributed.groups import ProcessGroup, get_global_rank, get_group_rank, member_of
from autodiff.grad_mode import no_grad


class Work:
    """An exchange that is under way. Its tensors hold their results once `wait` has returned."""

    def __init__(self, group: ProcessGroup, requests: list, finish: Callable[[], Any], results: Sequence) -> None:
        self._group, self._requests, self._results = group, requests, list(results)
        self._finish: Callable[[], Any] | None = finish
        self._outcome: Any = None

    def wait(self, timeout: Any = None) -> bool:
        """Wait for this exchange, and for the group's collective calls that were started before it."""
        pending, communicator = self._group.pending, self._group.communicator
        if timeout and communicator:
            usual, communicator.timeout = communicator.timeout, timeout.total_seconds()
            try:
                return self.wait()
            finally:
                communicator.timeout = usual
        while self in pending:
            pending.pop(0)._complete()
        self._complete()
        return True

    def _complete(self) -> None:
        if self._finish:
            finish, self._finish = self._finish, None
            self._outcome = finish()

    def is_completed(self) -> bool:
        """Whether the tensors hold their results."""
        return (not self._requests or self._group.communicator.is_done(self._requests)) and self.wait()

    def result(self) -> list[Tensor]:
        """The tensors that the exchange writes, once it has."""
        self.wait()
        return self._results

    def _source_rank(self) -> int:
        """For a message that is received, its sender's rank in the group."""
        self.wait()
        return self._outcome


def joined(group: Any, name: str) -> ProcessGroup | None:
    """The group that a call is for. If this process is not in it, the call warns and does nothing."""
    if (chosen := member_of(group)) is None:
        warnings.warn(f"{name} does nothing on a rank that does not belong to the given group", stacklevel=3)
    return chosen


def peer(group: ProcessGroup, global_rank: int | None, group_rank: int | None, default: int | None = None) -> int:
    """The rank in the group of a process that is named in either way."""
    if global_rank is None and group_rank is None:
        global_rank = default
    if (global_rank is None) == (group_rank is None):
        raise ValueError("name the other process once: by its global rank, or by its rank in the group")
    return get_group_rank(group, get_global_rank(group, group_rank) if global_rank is None else global_rank)  # type: ignore[arg-type]


def checked(tensor: Any, name: str) -> Tensor:
    """The argument, which must be a tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    return tensor


def values_of(tensor: Tensor, name: str) -> np.ndarray:
    """A flat copy of a tensor's values."""
    return np.array(kernels.to_host(checked(tensor, name)._values(name)), order="C").reshape(-1)


def room_for(tensor: Tensor, name: str) -> np.ndarray:
    """A flat array in which a tensor's new values can arrive."""
    return np.empty(checked(tensor, name).numel(), tensor._array.dtype)


def store(tensor: Tensor, flat: np.ndarray) -> None:
    """Overwrite a tensor. The tape does not record it, so an exchange has no gradient."""
    with no_grad():
        tensor.copy_(wrap(flat.astype(tensor._array.dtype, copy=False).reshape(tensor._array.shape)))

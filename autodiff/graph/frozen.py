"""Read-only copies, as `state_dict` gives, which are deferred until they are used or their source changes."""

from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import Tensor, mode, storage_of, wrap
from autodiff.devices import strided
from autodiff.graph.deferral import NoStorage, stand_in_for
from autodiff.ops.memory import Copy


def _frozen(array: Any) -> Any:
    copy = kernels.as_array(kernels.copy(array, order=range(array.ndim)))
    copy.flags.writeable = False
    return copy


class _Snapshot(Copy):
    """In place of `Work`: a copy that is made when it is first used, or else just before its source changes."""

    __slots__ = ("results", "source")

    def __init__(self, source: np.ndarray) -> None:
        self.source: np.ndarray | None = source
        self.results: list = []

    def compute(self) -> np.ndarray:
        # A copy that a write has overtaken comes second to the one that the writer made.
        if (source := self.source) is not None:
            self.results.append(_frozen(source))
            del self.results[1:]
            self.source = None
            super().release()
        return self.results[0]

    def release(self) -> None:
        self.compute()


class _ReadOnly(NoStorage):
    """A tensor without a storage would take a write by moving to new memory, so a frozen one always has a storage."""

    __slots__ = ()
    is_replaceable = False

    @staticmethod
    def settle(tensor: Tensor) -> None:
        NoStorage.settle(tensor)
        storage_of(tensor)


def frozen_copy(tensor: Tensor, asker: str) -> Tensor:
    """A read-only copy of a tensor's values, in C order. A large one takes no memory until it is needed."""
    if tensor.layout is not strided:
        return tensor._with(frozen_copy(tensor._entries()[1], asker))  # type: ignore[attr-defined]
    array = tensor._values(asker)
    is_external = tensor._storage is not None and tensor._storage.external
    is_steady = type(array) is np.ndarray and not (mode.handlers or is_external)
    if not is_steady or not (snapshot := _Snapshot(array)).follow(array):
        storage_of(frozen := wrap(_frozen(array)))
        return frozen
    later: Any = wrap(stand_in_for(array.shape, array))
    later._array.work, later._storage = snapshot, _ReadOnly()
    return later

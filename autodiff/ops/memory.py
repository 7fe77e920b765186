"""Changing or asking about the memory under a tensor, beyond what the tape itself needs."""

import collections
import weakref
from collections.abc import Callable, Iterable
from threading import get_ident
from types import SimpleNamespace
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import ArrayOp, Tensor, become, copy_array, mode, origin, refresh, replay, share, storage_of, writes
from autodiff.core.storage import steps_of
from autodiff.kernels import owner, tuning

_reorder = ArrayOp("reorder", kernels.contiguous)


def become_view(tensor: Tensor, former: Tensor, view_of: Callable) -> None:
    """Make a tensor `view_of` itself. `former`, a blank tensor, takes over as the base of its views."""
    storage_of(tensor)
    former._array, former._node, former._trace = tensor._array, tensor._node, tensor._trace
    former._base, former._version = tensor._base, tensor._version
    share(former, tensor, tensor._recipe)
    view = view_of(former)
    become(tensor, view)
    tensor._recipe, tensor._base, tensor._grad = view._recipe, view._base, None


def put_in_order(tensor: "Tensor") -> None:
    """Move a tensor's storage, with all its aliases, to C order. Arrays that the tape saved stay as they are."""
    storage = storage_of(tensor)
    if storage.aliases is not None:
        storage.array = _reorder(storage.array)
        for alias in [reference() for reference in storage.aliases]:
            if alias is not None and alias._storage is storage and alias._trace is None:
                alias._array = replay(storage.array, steps_of(alias._recipe))
                for handler in mode.intercepting:
                    handler.on_reorder(alias, storage.array)
        storage.aliases = None


def as_if_ordered(tensor: Tensor) -> np.ndarray:
    """An array, not to be read, with the strides that a tensor would have if its storage were in C order."""
    storage = None if tensor._storage is None or tensor._storage.deferred else tensor._storage
    settled = storage is not None and storage.aliases is None and (storage.external or storage.array.flags.c_contiguous)
    if settled and tensor._trace is None:
        return tensor._array
    return replay(np.empty(tensor.shape if storage is None else storage.array.shape, bool), steps_of(tensor._recipe))


def part_from_tape(tensor: Tensor) -> None:
    """Move a tensor's base and its views to memory that the tape copies from, so that no write makes a node stale."""
    refresh(tensor)
    base = origin(tensor)[0]
    if base._trace is None and base._recipe is None and not (storage := storage_of(base)).external:
        base._array = storage.array = copy_array(base._array, order=range(base.ndim))
        storage.aliases, storage.plain, storage.external = None, False, True
        base._version += 1


def last_write(array: np.ndarray) -> int:
    """When an array's memory was last written, or 0."""
    return entry.when if (entry := writes.by_owner.get(id(owner(array)))) else 0


class Patches:
    """The parts of one piece of memory that its latest writes covered, each with its time.

    PyTorch does not see writes through `.data`, and programs use that to fill a buffer whose earlier parts are saved.
    """

    MOST = 64

    def __init__(self, since: int) -> None:
        # Every write after `since` is listed. An interface describes a part without keeping the memory alive.
        self.since, self.parts = since, collections.deque[tuple[int, dict]]()

    def spare(self, saved: Any, number: int, latest: int) -> bool:
        """Whether all the writes since node `number`, up to the one at `latest`, have missed the array `saved`."""
        if self.since > number or self.parts[-1][0] != latest:
            return False
        later = (SimpleNamespace(__array_interface__=part) for when, part in self.parts if when > number)
        return not any(np.may_share_memory(saved, np.asarray(part), max_work=10_000) for part in later)  # type: ignore[arg-type]


def note_patch(target: Tensor, part: Any, before: int) -> None:
    """After a write to `part` of a tensor's array, whose memory was last written at the time `before`."""
    if target._storage is None or not target._storage.has_twin or type(part) is not np.ndarray:
        return
    if part.size < target._storage.array.size:
        entry = writes.entry(part)
        if entry.patches is None or entry.patches.parts[-1][0] != before:
            entry.patches = Patches(before)
        entry.patches.parts.append((entry.when, part.__array_interface__))
        if len(entry.patches.parts) > Patches.MOST:
            entry.patches.since = entry.patches.parts.popleft()[0]


class Copy:
    """A copy of an array, kept or put off, that must hear of any change to the array beforehand."""

    __slots__ = ("__weakref__", "_copies")

    def follow(self, array: np.ndarray, any_size: bool = False) -> bool:
        """Have `release` called before the array next changes, or return False if it could change unnoticed.

        A write is noted before it begins, so only the thread that wrote last knows that it has ended. Small
        arrays are refused, unless the caller takes `any_size`, and itself checks that they are not external.
        """
        if not any_size and min(array.nbytes, owner(array).nbytes) < tuning.COPY_LEAST_BYTES:
            return False
        entry = writes.entry(array)
        # First, so that a write which another thread begins meanwhile is either heard of, or seen below.
        copies = self._copies = entry.copies
        copies[weakref.ref(self, lambda reference: copies.pop(reference, None))] = None
        return not entry.exposed and entry.writer in (None, get_ident())

    def release(self) -> None:
        """Stop following the array."""
        self._copies.pop(weakref.ref(self), None)


def before_unnoted_write(arrays: Iterable[np.ndarray]) -> None:
    """Prepare for a write that restores earlier values, and so must not make what the tape has saved stale."""
    writes.finish_readers()
    for array in arrays:
        writes.entry(array).release()

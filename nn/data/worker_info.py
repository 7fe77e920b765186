"""What a data set can learn of the worker that runs it. A stream that asks is trusted to take its own share."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from .dataset import ChainDataset
from .samplers import begun

__all__ = ["WorkerInfo", "get_worker_info"]


class WorkerInfo:
    """A worker's `id` from 0, the `num_workers` there are, its `seed`, and its own copy of the `dataset`."""

    def __init__(self, id: int, num_workers: int, seed: int, dataset: Any) -> None:
        self.id, self.seed, self._num_workers, self._dataset = id, seed, num_workers, dataset

    @property
    def num_workers(self) -> int:
        """How many workers share the data set."""
        this_process.lookups += 1
        this_process.has_counted = True
        return 1 if this_process.reading_alone else self._num_workers

    @property
    def dataset(self) -> Any:
        """This worker's copy."""
        this_process.lookups += 1
        return self._dataset

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, num_workers={self._num_workers}, seed={self.seed})"


@dataclasses.dataclass
class _Process:
    info: WorkerInfo | None = None
    # How often `get_worker_info` has been called, and how often code has looked up what it takes to divide a stream.
    calls: int = 0
    lookups: int = 0
    # Whether one of those lookups was of `num_workers`.
    has_counted: bool = False
    # The `id` of each stream that has asked. It may remember the answer in later epochs.
    dividing: set[int] = dataclasses.field(default_factory=set)
    # How many streams are open that have not asked, and that the first worker therefore reads alone.
    reading_alone: int = 0


this_process = _Process()


def get_worker_info() -> WorkerInfo | None:
    """In a DataLoader's worker, its `id`, `num_workers`, `seed` and `dataset`. None in any other process."""
    this_process.calls += 1
    return this_process.info


def own_share(stream: Iterable, info: WorkerInfo) -> Iterator:
    """The items of a stream that this worker is to give. The first worker alone reads one that does not divide itself.

    A stream shows that it does by asking before its first item. One that asks later is told of a single worker.
    """
    questions = this_process.calls, this_process.lookups
    if type(stream) is ChainDataset:
        items = begun(item for member in stream.datasets for item in own_share(member, info))
    else:
        items = begun(stream)
    if questions != (this_process.calls, this_process.lookups):
        this_process.dividing.add(id(stream))
    if id(stream) in this_process.dividing:
        yield from items
    elif info.id == 0:
        this_process.reading_alone += 1
        try:
            yield from items
        finally:
            this_process.reading_alone -= 1

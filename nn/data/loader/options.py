"""The arguments of a DataLoader, checked and kept as attributes."""

import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, Generic

from autodiff.counts import require_count
from autodiff.random import Generator

from ..collate import default_collate, default_convert
from ..dataset import Indexable, Item, IterableDataset, holds_only_tensors
from ..samplers import BatchSampler, RandomSampler, SequentialSampler
from .fetching import Fetcher
from .processes import context_for


class LoaderOptions(Generic[Item]):
    """What the loader of `base.py` and that of `plain.py` share."""

    dataset: Any
    sampler: Any
    batch_sampler: Any

    def __init__(
        self,
        dataset: Indexable,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable | None = None,
        batch_sampler: Iterable | None = None,
        num_workers: int = 0,
        collate_fn: Callable | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        self._streaming = isinstance(dataset, IterableDataset)
        if self._streaming and (shuffle or sampler is not None or batch_sampler is not None):
            raise ValueError("DataLoader: an IterableDataset has its own order, and takes no shuffle or sampler")
        if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
            raise ValueError("DataLoader: batch_sampler excludes batch_size, shuffle, sampler and drop_last")
        if sampler is not None and shuffle:
            raise ValueError("DataLoader: sampler excludes shuffle")
        if batch_size is None and drop_last:
            raise ValueError("DataLoader: drop_last needs a batch_size")
        if timeout < 0:
            raise ValueError(f"DataLoader: timeout cannot be negative, got {timeout}")
        self.dataset, self.drop_last, self.generator, self.pin_memory = dataset, drop_last, generator, pin_memory
        self.timeout, self.worker_init_fn = timeout, worker_init_fn
        self.persistent_workers, self.in_order, self.pin_memory_device = persistent_workers, in_order, pin_memory_device
        self.multiprocessing_context = multiprocessing_context and context_for(multiprocessing_context)
        self.num_workers = require_count("DataLoader", "num_workers", num_workers, least=0)
        self.prefetch_factor: Any = 2 if num_workers else None
        if prefetch_factor is not None:
            self.prefetch_factor = require_count("DataLoader", "prefetch_factor", prefetch_factor)
        usual = default_convert if batch_size is None else default_collate
        self.collate_fn = usual if collate_fn is None else collate_fn
        self.batch_size = None
        if batch_size is not None and batch_sampler is None:
            self.batch_size = require_count("DataLoader", "batch_size", batch_size)
        if batch_sampler is None:
            sampler = self._default_sampler(bool(shuffle)) if sampler is None else sampler
            if batch_size is not None and sampler is not None:
                batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.sampler, self.batch_sampler = sampler, batch_sampler

    def _default_sampler(self, shuffle: bool) -> Iterable | None:
        if self._streaming:
            return None
        return RandomSampler(self.dataset) if shuffle else SequentialSampler(self.dataset)

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def _is_batched(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def _fetcher(self) -> Fetcher:
        return Fetcher(self.dataset, self.collate_fn, self._is_batched, self.batch_size, self.drop_last)

    @property
    def _runs_no_user_code(self) -> bool:
        return holds_only_tensors(self.dataset) and self.collate_fn in (default_collate, default_convert)

    def _worker_count(self) -> int:
        """0 where slicing tensors is faster than sending them, and in a process that may start no others."""
        if not self.num_workers or self.worker_init_fn is not None:
            return self.num_workers
        return 0 if self._runs_no_user_code or multiprocessing.current_process().daemon else self.num_workers

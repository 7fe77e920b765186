"""The DataLoader of a program that says `import torch`. It keeps no position, and knows nothing of ranks.

Samplers and data sets draw from the default generator, and every worker reads the whole of a stream.
"""

import functools
import itertools
import multiprocessing
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import autodiff as ad
from autodiff.random import current_generator

from ..dataset import Item, IterableDataset
from ..resume import generators
from ..samplers import RandomSampler, Sampler, SequentialSampler, count_groups, in_groups
from ..worker_info import WorkerInfo, this_process
from .fetching import Fetcher
from .options import LoaderOptions
from .processes import Call, Pool, context_for


class Endless(Sampler[None]):
    """The sampler of a stream, which has no indices."""

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


class DataLoader(LoaderOptions[Item]):
    """Batches of a data set, with PyTorch's arguments and meaning. `pin_memory` has no effect."""

    # The iterator that owns persistent workers.
    _iterator: "WorkersIterator | None" = None
    # Subclasses turn this off, under its mangled name, to replace their sampler.
    __initialized = False

    @functools.wraps(LoaderOptions.__init__)  # type: ignore[misc]
    def __init__(self, dataset: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(dataset, *args, **kwargs)
        if self.sampler is None:
            self.sampler = self._default_sampler(shuffle=False)
        self.__initialized = True

    def _default_sampler(self, shuffle: bool) -> Iterable:
        if self._streaming:
            return Endless()
        return RandomSampler(self.dataset, generator=self.generator) if shuffle else SequentialSampler(self.dataset)

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__initialized and name in ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last"):
            raise ValueError(f"DataLoader: {name} cannot be set once the loader is made; make another loader")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None}

    @property
    def _auto_collation(self) -> bool:
        return self._is_batched

    def __len__(self) -> int:
        if self._streaming:
            return count_groups(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self._index_sampler)

    def _get_iterator(self) -> Any:
        return WorkersIterator(self) if self._worker_count() else LocalIterator(self)

    def __iter__(self) -> Iterator:
        if self._iterator is not None and self._iterator._pool.close.alive:
            self._iterator._reset(self)
            return self._iterator
        iterator = self._get_iterator()
        if self.persistent_workers and isinstance(iterator, WorkersIterator):
            self._iterator = iterator
        return iterator


class _Reader:
    """Makes batches, in this process or as a worker. Each method is a request that a worker serves."""

    def __init__(self, fetcher: Fetcher, worker_init_fn: Callable | None) -> None:
        self.fetcher, self.worker_init_fn, self.dtype = fetcher, worker_init_fn, ad.get_default_dtype()
        self.is_stream = isinstance(fetcher.dataset, IterableDataset)

    def start(self, id: int, count: int, seed: int) -> None:
        ad.set_num_threads(1)
        ad.set_default_dtype(self.dtype)
        ad.manual_seed(seed)
        random.seed(seed)
        generators.reseed(generators.GLOBAL["numpy"], seed)
        this_process.info = WorkerInfo(id, count, seed, self.fetcher.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(id)

    def begin(self) -> None:
        if self.is_stream:
            self.groups = in_groups(iter(self.fetcher.dataset), self.fetcher.batch_size or 1, self.fetcher.drop_last)

    def read(self, indices: Any) -> list:
        """A list of the next batch, which is empty at the end of the data."""
        fetcher = self.fetcher
        try:
            if not self.is_stream:
                return [fetcher.collated(indices, itertools.count())]
            group = next(self.groups)
        except StopIteration:  # which ends the epoch in PyTorch, also when an item raises it
            return []
        return [fetcher.collate_fn(group if fetcher.batched else group[0])]


class BatchIterator:
    """What `iter(loader)` gives. After an item's error it goes on with the next batch."""

    def __init__(self, loader: DataLoader) -> None:
        self._dataset, self._index_sampler = loader.dataset, loader._index_sampler
        self._sampler_iter = iter(self._index_sampler)
        self._reader = _Reader(loader._fetcher, loader.worker_init_fn)
        self._base_seed = int((loader.generator or current_generator()).next_stream().integers(2**63))

    def __iter__(self) -> "BatchIterator":
        return self

    def __len__(self) -> int:
        return len(self._index_sampler)

    def _next_data(self) -> Any:
        raise NotImplementedError

    def __next__(self) -> Any:
        return self._next_data()


class LocalIterator(BatchIterator):
    """It makes the batches in this process."""

    def __init__(self, loader: DataLoader) -> None:
        super().__init__(loader)
        self._reader.begin()

    def _next_data(self) -> Any:
        return next(iter(self._reader.read(next(self._sampler_iter))))


class WorkersIterator(BatchIterator):
    """It asks the workers in turn, a few batches ahead. They start at once, and end when it is used up or dropped."""

    def __init__(self, loader: DataLoader) -> None:
        if multiprocessing.current_process().daemon:
            raise RuntimeError("DataLoader: a daemon process, such as one of a Pool, cannot start workers")
        super().__init__(loader)
        self._num_workers = count = loader.num_workers
        self._timeout, self._in_order, self._persists = loader.timeout, loader.in_order, loader.persistent_workers
        self._pool = Pool(self._reader, count, context_for(loader.multiprocessing_context))
        # Nobody waits for these until the first batch is wanted, so the workers get ready beside the caller.
        self._preparing = [self._pool.call(id, "start", id, count, self._base_seed + id) for id in range(count)]
        self._reset(loader, first_iter=True)

    def _reset(self, loader: DataLoader, first_iter: bool = False) -> None:
        if not first_iter:
            self._sampler_iter = iter(self._index_sampler)
        self._turns = deque(range(self._num_workers))
        self._preparing += [self._pool.call(worker, "begin") for worker in self._turns]
        self._calls: list[Call] = []
        self._request(self._num_workers * (loader.prefetch_factor or 2))

    def _request(self, count: int) -> None:
        for indices in itertools.islice(self._sampler_iter, count if self._turns else 0):
            worker = self._turns[0]
            if not self._in_order:
                worker = min(self._turns, key=Counter(call.worker for call in self._calls).__getitem__)
            self._turns.rotate(-1)
            self._calls.append(self._pool.call(worker, "read", indices))

    def _next_data(self) -> Any:
        while self._preparing:
            with self._pool.killed_on_error():
                self._pool.result(self._pool.wait([self._preparing.pop(0)], self._timeout))
        while self._calls:
            call = self._pool.wait(self._calls[:1] if self._in_order else self._calls, self._timeout)
            self._calls.remove(call)
            self._request(1)
            if batches := self._pool.result(call):
                return batches[0]
            if not self._reader.is_stream:
                break
            if call.worker in self._turns:
                self._turns.remove(call.worker)
        if not self._persists:
            self._shutdown_workers()
        raise StopIteration

    def _shutdown_workers(self) -> None:
        self._calls, self._preparing = [], []
        self._pool.close()

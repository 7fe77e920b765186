"""The DataLoader.

An epoch draws one seed. Its order and every item's random draws follow from that seed alone, so they are the same on
any number of threads, and the seed with a count of batches is enough to resume.
"""

import contextlib
import dataclasses
import itertools
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic

from autodiff.core.modes import mode
from autodiff.counts import require_count
from autodiff.random import Generator, current_generator
from nn import ranks
from nn.data.collate import default_collate, default_convert
from nn.data.dataset import Item, IterableDataset, whole_batch
from nn.data.samplers import BatchSampler, RandomSampler, SequentialSampler, count_groups, in_groups
from nn.data.sharding import AllRanks, DistributedSampler, Shard, agreed_seed, checksum, emptied, fingerprint
from nn.data.workers import Stream, prefetched

__all__ = ["DataLoader", "get_worker_info"]


def get_worker_info() -> None:
    """None: one thread reads the whole of an IterableDataset, which therefore has no need to split itself."""


@dataclasses.dataclass
class _Epoch:
    seed: int
    # The states that the samplers' own generators had at the start.
    generators: list
    batches: int = 0
    # How often the sampler has been advanced: prefetching runs ahead of `batches`.
    requests: int = 0
    # The indices of the latest batch, or their checksum after loading.
    latest: Any = None
    checksum: int | None = None


def _counted(order: Iterator, epoch: _Epoch) -> Iterator:
    epoch.requests = 1
    for indices in order:
        yield indices
        epoch.requests += 1


def _checksum(indices: Any) -> int:
    return zlib.crc32(repr(indices).encode())


class DataLoader(Generic[Item]):
    """Batches of a data set, with PyTorch's arguments. Workers are threads, and change no result.

    `pin_memory`, `multiprocessing_context`, `persistent_workers` and `in_order` have no effect.

    Ranks that train together each get a part of every batch, and `batch_size` counts the whole. By default that holds
    in `fit`, and for epochs that begin with gradients on while a DistributedDataParallel exists. `shard` overrides it.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
        shard: bool | None = None,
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
        if shard and batch_size is None:
            raise ValueError("DataLoader: shard divides batches, and so needs a batch_size")
        if timeout < 0:
            raise ValueError(f"DataLoader: timeout cannot be negative, got {timeout}")
        self.dataset, self.drop_last, self.generator, self.pin_memory = dataset, drop_last, generator, pin_memory
        self.timeout, self.worker_init_fn, self.shard = timeout, worker_init_fn, shard
        self.num_workers = require_count("DataLoader", "num_workers", num_workers, least=0)
        self.prefetch_factor = require_count(
            "DataLoader", "prefetch_factor", 2 if prefetch_factor is None else prefetch_factor
        )
        self.collate_fn = collate_fn or (default_convert if batch_size is None else default_collate)
        self.batch_size = None
        if batch_size is not None and batch_sampler is None:
            self.batch_size = require_count("DataLoader", "batch_size", batch_size)
        if not self._streaming and batch_sampler is None:
            if sampler is None:
                sampler = RandomSampler(dataset) if shuffle else SequentialSampler(dataset)
            batch_sampler = None if batch_size is None else BatchSampler(sampler, batch_size, drop_last)
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self._epoch: _Epoch | None = None
        self._resuming = False

    @property
    def _order(self) -> Any:
        """The indices of each batch, for all ranks together."""
        batches = self.batch_sampler
        if type(batches) is BatchSampler and (part := self._part) is not None:
            return BatchSampler(AllRanks(part), batches.batch_size * part.num_replicas, batches.drop_last)
        return self.sampler if batches is None else batches

    @property
    def _part(self) -> DistributedSampler | None:
        sampler = getattr(self.batch_sampler, "sampler", self.sampler)
        return sampler if isinstance(sampler, DistributedSampler) else None

    def _own_shard(self) -> Shard:
        """What this rank takes of the batches of an epoch that begins now."""
        if (part := self._part) is not None:
            divides = type(self.batch_sampler) is BatchSampler
            return Shard(part.rank, part.num_replicas, fingerprint(self.dataset)) if divides else Shard()
        wanted = self.shard
        if wanted is None:
            wanted = ranks.training.is_supervised or (mode.grad and ranks.are_training())
        has_batches = self.batch_size is not None or self.batch_sampler is not None
        return Shard(world.rank, world.size) if wanted and has_batches and (world := ranks.world()) else Shard()

    def __len__(self) -> int:
        if self._streaming:
            return count_groups(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self._order)

    def __iter__(self) -> Iterator:
        epoch, shard = self._epoch if self._resuming else None, self._own_shard()
        if epoch is None:
            seed = int((self.generator or current_generator()).next_stream(lane=0).integers(2**62))
            if shard.size > 1 and self._part is None:
                seed = agreed_seed(seed, self._generators(), self.dataset)
            epoch = _Epoch(seed, [generator.get_state() for generator in self._sampler_generators()])
        self._epoch, self._resuming = epoch, False
        jobs, workers = self._jobs(epoch, shard), min(self.num_workers, 1) if self._streaming else self.num_workers
        if workers:
            results = prefetched(jobs, workers, workers * self.prefetch_factor, self.timeout, self.worker_init_fn)
        else:
            results = (job() for job in jobs)
        passes, first = ranks.training.passes, epoch.batches
        with contextlib.closing(results):  # type: ignore[type-var]
            for indices, batch, step in itertools.takewhile(bool, results):
                epoch.batches, epoch.latest, epoch.checksum = epoch.batches + 1, indices, None
                yield batch if step is None else self._announced(batch, step)
        if shard.size > 1:
            ranks.training.step = ranks.Step()
            if epoch.batches > first and ranks.training.passes == passes:
                self._check_meant_to_divide()
        if self._epoch is epoch:
            self._epoch = None

    def _check_meant_to_divide(self) -> None:
        """After an epoch that has not trained, and so may have been counting or scoring items."""
        if self.shard is None and self._part is None and not ranks.training.is_supervised:
            warnings.warn(
                "DataLoader: this loop got only this rank's part of each batch, yet called no backward; for whole "
                "batches put no_grad around the loop or pass shard=False, and for parts pass shard=True",
                stacklevel=3,
            )

    def _announced(self, part: Any, step: ranks.Step) -> Any:
        """Tell the backward pass what this part of a batch counts for."""
        ranks.training.step = step
        # Not every model takes an empty batch, so `fit` and `evaluate` keep the stand-in, and ignore its results.
        if step.stand_in and self.collate_fn is default_collate and not ranks.training.is_supervised:
            return emptied(part)
        return part

    def _jobs(self, epoch: _Epoch, shard: Shard) -> Iterable[Callable]:
        """For each batch to come, a function that gives (indices, batch, step), or None at the end of a stream."""
        stream = Stream()
        stream.move_to(epoch.seed)
        if self._streaming:
            groups = in_groups(self.dataset, self.batch_size, self.drop_last) if self.batch_size else self.dataset
            batches = stream.iterate(self._collated(group, shard) for group in stream.iterate(groups))
            return itertools.repeat(partial(next, itertools.islice(batches, epoch.batches, None), None))
        order = _counted(stream.iterate(self._order), epoch)
        if epoch.batches:
            order = itertools.chain(self._skip(order, epoch), order)
        shared = None if self.num_workers else Stream()
        return (
            partial(self._make_batch, indices, seed, shared, shard)
            for seed, indices in enumerate(order, epoch.seed + epoch.batches + 1)
        )

    def _collated(self, group: Any, shard: Shard) -> tuple:
        if shard.size == 1:
            return None, self.collate_fn(group), None
        part = [group[position] for position in shard.positions(len(group))]
        return None, self.collate_fn(part), shard.step(len(group), checksum(group[0]))

    def _make_batch(self, indices: Any, seed: int, stream: Stream | None, shard: Shard) -> tuple:
        stream = stream or Stream()
        stream.move_to(seed)
        if shard.size == 1:
            return indices, stream.run(self._fetch, indices, itertools.count(), seed, stream), None
        positions = shard.positions(len(indices))
        stream.part, stream.lane = (positions, len(indices)), shard.rank
        part = stream.run(self._fetch, [indices[position] for position in positions], positions, seed, stream)
        return indices, part, shard.step(len(indices), _checksum(indices))

    def _fetch(self, indices: Any, positions: Iterable[int], seed: int, stream: Stream) -> Any:
        dataset = self.dataset
        if self.batch_sampler is None:
            return self.collate_fn(dataset[indices])
        if self.collate_fn is default_collate and (batch := whole_batch(dataset, indices)) is not None:
            return batch
        if hasattr(type(dataset), "__getitems__"):
            return self.collate_fn(dataset.__getitems__(indices))
        items = []
        stream.part, stream.lane = None, 0  # an item's draws follow from its position in the whole batch
        for position, index in zip(positions, indices, strict=False):
            stream.move_to(seed, position)
            try:
                items.append(dataset[index])
            except Exception as error:
                error.add_note(f"DataLoader: raised by item {index} of {type(dataset).__name__}")
                raise
        return self.collate_fn(items)

    def _sampler_generators(self) -> list[Generator]:
        samplers = (self._order, getattr(self._order, "sampler", None))
        return [own for sampler in samplers if isinstance(own := getattr(sampler, "generator", None), Generator)]

    def _generators(self) -> list[Generator]:
        return self._sampler_generators() + ([self.generator] if self.generator else [])

    def _skip(self, order: Iterator, epoch: _Epoch) -> list:
        """Run the sampler as far as it had run when the epoch was saved, and give the indices not yet served."""
        generators = self._sampler_generators()
        present = [generator.get_state() for generator in generators]
        _set_states(generators, epoch.generators)
        latest, *ahead = list(itertools.islice(order, epoch.batches - 1, epoch.requests)) or [None]
        _set_states(generators, present)
        if _checksum(latest) != epoch.checksum:
            raise RuntimeError(
                "DataLoader: cannot resume this epoch, because the sampler now gives another order or other batches; "
                "a random sampler must draw with autodiff, as by ad.randperm"
            )
        return ahead

    def _layout(self) -> dict[str, Any]:
        """What must be the same for a saved position to mean the same."""
        return {
            "items": len(self.dataset) if hasattr(self.dataset, "__len__") and not self._streaming else None,
            # With a DistributedSampler it is each rank's, and may change with their number.
            "batch_size": self.batch_size if self._part is None else None,
            "drop_last": bool(self.drop_last),
            "sampler": type(self.batch_sampler if self.sampler is None else self.sampler).__name__,
            "generators": len(self._generators()),
        }

    def state_dict(self) -> dict[str, Any]:
        """The position of the latest iterator, if it has not ended, and the state of the loader's own generators."""
        position = None
        if (epoch := self._epoch) is not None:
            checksum = _checksum(epoch.latest) if epoch.checksum is None else epoch.checksum
            position = vars(epoch) | {"latest": None, "checksum": checksum}
        generators = [generator.get_state() for generator in self._generators()]
        return {"layout": self._layout(), "position": position, "generators": generators}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next iterator carry on from a saved position."""
        if state_dict["layout"] != self._layout():
            raise ValueError(f"DataLoader: the state is of a loader with {state_dict['layout']}, not {self._layout()}")
        epoch = None if state_dict["position"] is None else _Epoch(**state_dict["position"])
        _set_states(self._generators(), state_dict["generators"])
        self._epoch, self._resuming = epoch, epoch is not None


def _set_states(generators: list[Generator], states: list) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)

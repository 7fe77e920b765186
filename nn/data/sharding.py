"""Dividing each batch among the ranks that train together. Rank r of n takes the items r, r + n, r + 2n and so on."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from autodiff import Tensor
from autodiff.conventions import pytorch
from autodiff.counts import require_count
from autodiff.distributed import groups
from autodiff.random import Generator
from autodiff.trees import leaves

from ..distributed import ranks
from .checksums import checksum
from .collate import _is_detection_target, _sequence_like
from .dataset import ConcatDataset, IterableDataset, Subset, TensorDataset
from .samplers import Sampler, _numbers

__all__ = ["DistributedSampler"]
OWN_DATA = "if each rank is to have data of its own, pass shard=False to the DataLoader"
OTHER_BATCHES = f"every rank needs the same data set, split and order, as from draws with autodiff; {OWN_DATA}"


class Shard(NamedTuple):
    """The part of every batch that one of `size` ranks takes."""

    rank: int = 0
    size: int = 1
    # The data set's `fingerprint`.
    source: int = 0

    def positions(self, length: int) -> range:
        """Where its items stand in a batch. If it has none, the first item stands in, so that there is a batch."""
        return range(self.rank, length, self.size) or range(min(length, 1))

    def step(self, length: int, tag: int) -> ranks.Step:
        """What its part of a batch counts for."""
        count = len(range(self.rank, length, self.size))
        return ranks.Step(count / max(length, 1), tag ^ self.source, stand_in=not count, items=length, own_items=count)


def emptied(batch: Any) -> Any:
    """A batch of no items, given what `default_collate` made of one. A detector's lists keep that item."""
    if isinstance(batch, Tensor):
        return batch[:0]
    if isinstance(batch, dict):
        return {key: emptied(field) for key, field in batch.items()}
    if not isinstance(batch, list | tuple) or any(_is_per_image(field) for field in (batch, *batch)):
        return batch
    return [] if all(isinstance(x, str | bytes) for x in batch) else _sequence_like(batch, [*map(emptied, batch)])


def _is_per_image(field: Any) -> bool:
    return isinstance(field, list) and any(map(_is_detection_target, field))


def fingerprint(dataset: Any) -> int:
    """Something cheap that tells apart the data sets of ranks that have split or made them differently."""
    if isinstance(dataset, Subset):
        return checksum([np.asarray(dataset.indices), fingerprint(dataset.dataset)])
    if isinstance(dataset, ConcatDataset):
        return checksum([*map(fingerprint, dataset.datasets)])
    if isinstance(dataset, TensorDataset):
        return checksum([len(dataset), *(tensor[-1:] for tensor in dataset.tensors)])
    return _length(dataset)


def _length(dataset: Any) -> int:
    return len(dataset) if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else 0


def _column_checksums(dataset: Any) -> dict[str, int]:
    """A checksum of the last entry of each of a data set's lists and arrays, unless it is a cache's None."""
    if isinstance(dataset, Subset):
        return _column_checksums(dataset.dataset)
    found = {}
    for name, member in {"": dataset, **getattr(dataset, "__dict__", {})}.items():
        is_column = isinstance(member, list | tuple | np.ndarray | Tensor) and getattr(member, "shape", None) != ()
        if isinstance(member, Subset):
            found[name] = fingerprint(member)
        elif is_column and 0 < len(member) == _length(dataset) and member[-1] is not None:
            # Hosts may keep the same files in other folders.
            entries = [os.path.basename(x) if isinstance(x, str | os.PathLike) else x for x in leaves(member[-1:])]
            found[name] = checksum(entries)
    return found


def agreed_seed(seed: int, generators: Sequence[Generator], dataset: Any) -> tuple[int, bool]:
    """The seed that rank 0 has drawn for an epoch, and whether its data set looks like this one.

    The `generators` take the states that they have there.
    """
    columns = _column_checksums(dataset)
    own = json.dumps([seed, [generator.get_state().tolist() for generator in generators], columns]).encode()
    doing = "starting an epoch of a DataLoader that all ranks divide (one rank reads alone under no_grad)"
    unlike = (
        "of other data sets; call ad.manual_seed before random data is made or split, and do that before "
        f"DistributedDataParallel; {OWN_DATA}"
    )
    seed, states, theirs = json.loads(ranks.world().broadcast(doing, own, fingerprint(dataset), unlike))
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(np.array(state, np.int64))
    return seed, all(theirs.get(name, own) == own for name, own in columns.items())


def report_unequal_items(dataset: Any, is_chosen: bool) -> None:
    """Raise; or only warn if dividing `is_chosen`, since what differs may be a cache."""
    message = (
        f"DataLoader: this rank's {type(dataset).__name__} seems to hold other items than that of rank 0, so "
        f"dividing the batches repeats or drops some; {OWN_DATA}"
    )
    if not is_chosen:
        raise RuntimeError(f"{message}, and if only a cache differs, shard=True")
    warnings.warn(message, stacklevel=6)


class _Assignable:
    """A property that a subclass may replace by assigning to it."""

    def __init__(self, compute: Callable[[Any], int]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, holder: Any, kind: type | None = None) -> Any:
        return self if holder is None else self.compute(holder)


class DistributedSampler(Sampler[int]):
    """This rank's indices, of an order that follows from `seed` and `set_epoch`. No item is repeated to fill up.

    A DataLoader with this sampler takes `batch_size` items on each rank, and gives all ranks the same number of
    batches. `drop_last` leaves out the items that do not divide by the number of ranks.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if num_replicas is None or rank is None:
            if pytorch.process_groups:
                own = Shard(groups.get_rank(), groups.get_world_size())
            else:
                own = Shard(world.rank, world.size) if (world := ranks.world()) else Shard()
            num_replicas, rank = own.size if num_replicas is None else num_replicas, own.rank if rank is None else rank
        self.num_replicas = require_count("DistributedSampler", "num_replicas", num_replicas)
        self.rank = require_count("DistributedSampler", "rank", rank, least=0)
        if self.rank >= self.num_replicas:
            raise ValueError(f"DistributedSampler: rank must be below num_replicas, got {rank} and {num_replicas}")
        self.dataset, self.shuffle, self.seed, self.drop_last, self.epoch = dataset, shuffle, seed, drop_last, 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. Call it before each epoch, as `nn.fit` does, or the order stays the same."""
        self.epoch = epoch

    @_Assignable
    def num_samples(self) -> int:
        """How many items this rank takes."""
        return len(range(self.rank, self.total_size, self.num_replicas))

    @_Assignable
    def total_size(self) -> int:
        """How many items all ranks take together."""
        if pytorch.padded_shards and not self.drop_last:
            return len(self.dataset) + -len(self.dataset) % self.num_replicas
        return len(self.dataset) - (len(self.dataset) % self.num_replicas if self.drop_last else 0)

    def _of_ranks(self, chosen: slice) -> Iterator[int]:
        if not self.shuffle:
            return (index % len(self.dataset) for index in range(self.total_size)[chosen])
        order = Generator().manual_seed(self.seed + self.epoch).next_stream().permutation(len(self.dataset))
        return _numbers(np.resize(order, self.total_size)[chosen])

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        return self._of_ranks(slice(self.rank, None, self.num_replicas))


class AllRanks(Sampler[int]):
    """The order that a DistributedSampler takes its part of."""

    def __init__(self, part: DistributedSampler) -> None:
        self.part = part

    def __len__(self) -> int:
        return self.part.total_size

    def __iter__(self) -> Iterator[int]:
        return self.part._of_ranks(slice(None))

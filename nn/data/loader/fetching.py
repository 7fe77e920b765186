"""From a data set to batches: the work that is the same in a worker and in the main process."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ...distributed import ranks
from ..checksums import checksum
from ..collate import default_collate
from ..dataset import fetches_lists, whole_batch
from ..samplers import begun, in_groups
from ..seeding import ItemGenerator, generator_at
from ..sharding import Shard

# A stream's items are recognised by about so many entries of each array and list.
_SAMPLE = 256


class Fetched(NamedTuple):
    """A batch, or this rank's part of one."""

    batch: Any
    # What the part counts for.
    step: ranks.Step | None = None
    # Of a stream's batches up to this one.
    checksum: int = 0


@dataclasses.dataclass
class Fetcher:
    """A data set, and how its items make batches."""

    dataset: Any
    collate_fn: Callable
    # Whether items are gathered at all. Only a stream needs to be told how.
    batched: bool
    batch_size: int | None
    drop_last: bool

    @property
    def user_code(self) -> dict[str, Any]:
        """What may draw random numbers, by name."""
        return {"dataset": self.dataset, "collate_fn": self.collate_fn}

    def fetch(self, indices: Any, seed: int, shard: Shard, stream: ItemGenerator) -> Fetched:
        """The batch of these indices, whose draws follow from `seed`."""
        stream.move_to(seed)
        try:
            if shard.size == 1:
                return Fetched(stream.run(self.collated, indices, itertools.count(), seed, stream))
            positions = shard.positions(len(indices))
            stream.part, stream.lane = (positions, len(indices)), shard.rank
            part = stream.run(self.collated, [indices[position] for position in positions], positions, seed, stream)
        except StopIteration as error:  # which would pass for the end of the epoch
            raise RuntimeError(f"DataLoader: {type(self.dataset).__name__} raised StopIteration") from error
        return Fetched(part, shard.step(len(indices), checksum(indices)))

    def collated(
        self, indices: Any, positions: Iterable[int], seed: int = 0, stream: ItemGenerator | None = None
    ) -> Any:
        """The batch of these indices. A `stream` moves to the draws of each item, which has one of `positions`."""
        dataset = self.dataset
        if not self.batched:
            return self.collate_fn(dataset[indices])
        if self.collate_fn is default_collate and (batch := whole_batch(dataset, indices)) is not None:
            return batch
        if fetches_lists(dataset):
            return self.collate_fn(dataset.__getitems__(indices))
        items = []
        if stream is not None:
            stream.part, stream.lane = None, 0  # an item's draws follow from its position in the whole batch
        for position, index in zip(positions, indices, strict=False):
            if stream is not None:
                stream.move_to(seed, position)
            try:
                items.append(dataset[index])
            except Exception as error:
                error.add_note(f"DataLoader: raised by item {index} of {type(dataset).__name__}")
                raise
        return self.collate_fn(items)

    def read(self, items: Iterable, seed: int, shard: Shard, worker: int = 0) -> Iterator[Fetched]:
        """The batches of a stream's `items`. Each worker has other draws, and the first those of the main process."""
        stream = generator_at(seed + worker)
        # A stream that shuffles and then takes its share needs the same order in every worker.
        stream.common_seed = seed if worker else None
        return stream.iterate(self._batches(items, stream, shard))

    def _batches(self, items: Iterable, stream: ItemGenerator, shard: Shard) -> Iterator[Fetched]:
        items, total = begun(items), 0
        stream.common_seed = None
        for group in in_groups(items, self.batch_size or 1, self.drop_last):
            total = checksum(group[:: len(group) - 1 or 1], total, _SAMPLE)  # the first and the last item
            if shard.size == 1:
                yield Fetched(self.collate_fn(group if self.batched else group[0]), None, total)
            else:
                part = [group[position] for position in shard.positions(len(group))]
                yield Fetched(self.collate_fn(part), shard.step(len(group), checksum(group[0])), total)

"""What a worker process does for a DataLoader: each method of `Worker` is a request that it serves."""

import itertools
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import autodiff as ad

from ..checksums import checksum
from ..dataset import IterableDataset
from ..resume import generators
from ..resume.reachable import attributes, generators_in, parts, sampled_state
from ..resume.variables import Attributes
from ..seeding import ItemGenerator, generator_at
from ..sharding import Shard
from ..worker_info import WorkerInfo, own_share, this_process
from .fetching import Fetched, Fetcher
from .positions import Progress

# The draws of `worker_init_fn` are those of an item that no batch is long enough to have.
_START_ITEM = 1 << 30


class Reply(NamedTuple):
    """A batch, or None at the end of a stream, and the state that making it has left the worker in."""

    fetched: Fetched | None
    states: dict[str, Any]
    has_drawn: bool
    # Whether the stream divides itself among the workers.
    shares: bool


def _initialized(stream: Any, worker_init_fn: Callable, info: WorkerInfo) -> tuple[bool, int]:
    """Run the function. Whether it has looked up what divides a stream, and a checksum of what it has changed there."""
    before, seeds = sampled_state(stream).items(), generators.signatures(generators_in({"": stream}))
    generator_at(info.seed, _START_ITEM).run(worker_init_fn, info.id)
    own = generators_in({"": stream})
    changes = [(path, now) for path, now in sampled_state(stream).items() if (path, now) not in before]
    changes = [(path, now) for path, now in changes if path not in own]
    has_only_seeded = not changes and generators.signatures(own) != seeds
    return this_process.has_counted or (this_process.lookups > 0 and not has_only_seeded), checksum(changes)


class Worker:
    """One of `count` workers. Its seed is `seed + id`."""

    def __init__(self, fetcher: Fetcher, worker_init_fn: Callable | None, count: int, seed: int) -> None:
        self.fetcher, self.worker_init_fn, self.count, self.seed = fetcher, worker_init_fn, count, seed
        self.streaming, self.dtype = isinstance(fetcher.dataset, IterableDataset), ad.get_default_dtype()

    def _generators(self) -> dict[str, Any]:
        """Those that the epoch began with, and those that have become attributes since."""
        held = {
            f"{path}.{name}": value
            for path, members in self.namespaces.items()
            for name, value in members.items()
            if issubclass(type(value), generators.KINDS)
        }
        return generators.distinct(generators.GLOBAL | self.found | generators.among(held.items()))

    def start(self, id: int) -> tuple[bool, int]:
        """Seed the process and run `worker_init_fn`. It returns what `_initialized` does."""
        dataset, seed = self.fetcher.dataset, self.seed + id
        self.stream, self.has_begun = ItemGenerator(), False
        ad.set_num_threads(1)
        ad.set_default_dtype(self.dtype)
        self.info = this_process.info = WorkerInfo(id, self.count, seed, dataset)
        # A stream's copies must shuffle alike, if they are to divide the items.
        alike = generators_in({"dataset": dataset}).values() if self.streaming else ()
        for own in generators_in(self.fetcher.user_code).values():
            if own not in alike:
                generators.reseed(own, seed, zlib.crc32(generators.signature(own)))
        ad.manual_seed(seed)
        random.seed(seed)
        generators.reseed(generators.GLOBAL["numpy"], seed)
        stream = dataset if self.streaming else None
        division = _initialized(stream, self.worker_init_fn, self.info) if self.worker_init_fn else (False, 0)
        self.attributes = Attributes(stream)
        return division

    def begin(self, states: dict[str, Any], grad: bool, replays: bool) -> dict[str, Any]:
        """Take up saved `states` for an epoch, and return all the states that it begins with."""
        ad.set_grad_enabled(grad)
        holders = parts(self.fetcher.user_code)
        generators.supply_missing(holders, states)
        self.namespaces = {path: attributes(holder) for path, holder in holders.items()}
        self.found = generators_in(self.fetcher.user_code)
        generators.set_states(own := self._generators(), states)
        if replays or not self.has_begun:  # otherwise a persistent worker's stream carries on as it is
            self.attributes.restore(self.attributes.changes(undone=True) | states.get("attributes", {}))
        self.has_begun, self.signatures = True, generators.signatures(own)
        return generators.get_states(own) | {"attributes": self.attributes.changes()}

    def _reply(self, fetched: Fetched | None) -> Reply:
        own = self._generators()
        states = generators.get_states(own) | ({} if fetched else {"attributes": self.attributes.changes()})
        has_drawn = generators.signatures(own) != self.signatures
        return Reply(fetched, states, has_drawn, id(self.fetcher.dataset) in this_process.dividing)

    def fetch(self, indices: Any, seed: int, shard: Shard) -> Reply:
        """The batch of these indices."""
        if shard.size > 1:
            # Ranks must draw other numbers, and a checkpoint has the states of one rank only.
            for number, generator in enumerate(self._generators().values()):
                generators.reseed(generator, seed, shard.rank, number)
        reply = self._reply(self.fetcher.fetch(indices, seed, shard, self.stream))
        return reply._replace(has_drawn=False) if shard.size > 1 else reply

    def open(self, seed: int, shard: Shard, divided: bool, progress: Progress) -> None:
        """Prepare to read the stream, past the batches that are done. `divided` says that `worker_init_fn` split it."""
        items = self.fetcher.dataset if divided else own_share(self.fetcher.dataset, self.info)
        self.batches = _skipping(self.fetcher.read(items, seed, shard, self.info.id), progress)

    def read(self) -> Reply:
        """The stream's next batch."""
        return self._reply(next(self.batches, None))


def _skipping(batches: Iterator[Fetched], progress: Progress) -> Iterator[Fetched]:
    """The batches of a stream that are still to come."""
    progress.check_replayed(itertools.islice(batches, progress.batches))
    yield from batches

"""One pass of a DataLoader over its data set, in this process or on workers.

An epoch draws one seed. Its order and the draws that `autodiff` makes for each item follow from that seed alone, so
they are the same for any number of workers. Its `Position` holds all else that it takes to carry on.
"""

import contextlib
import itertools
import multiprocessing
from collections import Counter, deque
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

from autodiff.core import mode

from ..checksums import checksum
from ..resume import generators
from ..resume.reachable import generators_in
from ..resume.replay import Replay, cannot_resume
from ..samplers import is_built_in
from ..seeding import ItemGenerator, generator_at
from ..sharding import Shard
from .fetching import Fetched, Fetcher
from .positions import Position, indices_checksum
from .processes import Call, Pool, context_for
from .workers import Reply, Worker

if TYPE_CHECKING:
    from .base import DataLoader


class WorkerGroup:
    """The started workers of a loader. Persistent ones serve the latest epoch that has asked for them."""

    def __init__(self, loader: "DataLoader", fetcher: Fetcher, position: Position) -> None:
        if multiprocessing.current_process().daemon:
            raise RuntimeError("DataLoader: a daemon process, such as one of a Pool, cannot start workers")
        self.count, self.seed, self.epoch = position.workers, position.worker_seed, position
        worker = Worker(fetcher, loader.worker_init_fn, self.count, self.seed)
        self.pool = Pool(worker, self.count, context_for(loader.multiprocessing_context))
        with self.pool.killed_on_error():
            replies = self.pool.call_all("start", [(id,) for id in range(self.count)], loader.timeout)
        # Whether `worker_init_fn` has given each worker its share of a stream.
        self.divided = all(has_asked for has_asked, _ in replies) or len({changes for _, changes in replies}) > 1

    def suits(self, position: Position) -> bool:
        """Whether these workers still run, and are those that the epoch began with."""
        return self.pool.close.alive and (self.count, self.seed) == (position.workers, position.worker_seed)


class Epoch:
    """The batches of a loader from a `position` on, which it keeps up to date."""

    def __init__(self, loader: "DataLoader", position: Position, shard: Shard) -> None:
        self.loader, self.position, self.shard = loader, position, shard
        self.fetcher = loader._fetcher
        # Ranks must agree on the order.
        self.in_order = loader.in_order or shard.size > 1

    def batches(self) -> Generator[Fetched]:
        """Those that are still to come. After an error it may be called again."""
        raise NotImplementedError

    def _worker_group(self) -> WorkerGroup:
        loader, position = self.loader, self.position
        group = loader._worker_group
        if group is None or not group.suits(position):
            group = WorkerGroup(loader, self.fetcher, position)
        if loader.persistent_workers:
            loader._worker_group = group
        group.epoch = position
        return group

    def _from_workers(self) -> Generator[Fetched]:
        """A nested loop over the loader takes its persistent workers away, and this one then takes them back."""
        while True:
            group = self._worker_group()
            try:
                for fetched in self._served(group):
                    yield fetched
                    if group.epoch is not self.position or not group.pool.close.alive:
                        break
                else:
                    return
            finally:
                if group is not self.loader._worker_group:
                    group.pool.close()

    def _served(self, group: WorkerGroup) -> Iterator[Fetched]:
        raise NotImplementedError

    def _begin(self, group: WorkerGroup, states: list[dict[str, Any]]) -> None:
        arguments = [(own, mode.grad, p.batches > 0) for own, p in zip(states, self.position.progress, strict=True)]
        found = group.pool.call_all("begin", arguments, self.loader.timeout)
        for progress, start in zip(self.position.progress, found, strict=True):
            if not progress.batches:
                progress.start = progress.latest = start

    def _note(self, worker: int, reply: Reply) -> None:
        progress = self.position.progress[worker]
        progress.latest = progress.latest | reply.states
        progress.has_drawn |= reply.has_drawn
        if reply.fetched:
            progress.batches, progress.checksum = progress.batches + 1, reply.fetched.checksum


class IndexedEpoch(Epoch):
    """Over a data set with indices. Batch k is made by worker k mod n, unless they may come in any order."""

    def __init__(self, loader: "DataLoader", position: Position, shard: Shard) -> None:
        super().__init__(loader, position, shard)
        order = loader._order
        self.watch = not is_built_in(order)
        drawn_from = loader._all_generators() if self.watch else loader._named_generators()
        replay = Replay(generator_at(position.seed).iterate(order), drawn_from, position.trail, self.watch)
        if position.trail.steps:
            self._catch_up(replay)
        self.requests = self._requests(replay, position, self.watch)
        # The batch that has raised. The caller may go on without it; a checkpoint still has it to come.
        self.failed: int | None = None

    def _catch_up(self, replay: Replay) -> None:
        position, total, latest, found = self.position, 0, None, {}
        for number, indices in enumerate(replay.catch_up()):
            total = checksum(indices, total) if self.watch else 0
            if number in position.waiting:
                found[number] = indices
            elif position.latest and number == position.latest[0]:
                latest = indices_checksum(indices)
        if latest != position.latest_checksum or position.checksum not in (None, total):
            raise cannot_resume("sampler")
        position.waiting, position.checksum = found, total

    @staticmethod
    def _requests(replay: Replay, position: Position, watch: bool) -> Iterator[int]:
        """The number of each new batch, whose indices are then `waiting`."""
        for number, indices in enumerate(replay, position.trail.steps):
            position.waiting[number] = indices
            if watch:
                position.checksum = checksum(indices, position.checksum or 0)
            yield number

    def _numbers(self) -> Iterator[int]:
        return itertools.chain(list(self.position.waiting), self.requests)

    def _give(self, number: int) -> None:
        position = self.position
        position.latest, position.latest_checksum, self.failed = (number, position.waiting.pop(number)), None, None

    def batches(self) -> Generator[Fetched]:
        if self.failed is not None:
            self._give(self.failed)
        return self._from_workers() if self.position.workers else self._made_here()

    def _made_here(self) -> Generator[Fetched]:
        position, stream = self.position, ItemGenerator()
        for number in self._numbers():
            try:
                fetched = self.fetcher.fetch(position.waiting[number], position.seed + number + 1, self.shard, stream)
            except Exception:
                self.failed = number
                raise
            self._give(number)
            yield fetched

    def _served(self, group: WorkerGroup) -> Iterator[Fetched]:
        position, pool, numbers = self.position, group.pool, self._numbers()
        self._begin(group, [progress.latest for progress in position.progress])
        calls: dict[Call, int] = {}

        def request(count: int) -> None:
            for number in itertools.islice(numbers, count):
                worker = number % group.count
                if not self.in_order:
                    worker = min(range(group.count), key=Counter(call.worker for call in calls).__getitem__)
                seed = position.seed + number + 1
                calls[pool.call(worker, "fetch", position.waiting[number], seed, self.shard)] = number

        request(group.count * self.loader.prefetch_factor)
        while calls:
            call = pool.wait([next(iter(calls))] if self.in_order else calls, self.loader.timeout)
            self.failed = number = calls.pop(call)
            reply = pool.result(call)
            self._note(call.worker, reply)
            self._give(number)
            request(1)
            yield reply.fetched


class StreamEpoch(Epoch):
    """Over an IterableDataset. Workers that share it give a batch in turn, until each has no more."""

    # Whether the stream has raised, which ends it.
    has_failed = False

    def batches(self) -> Generator[Fetched]:
        if self.has_failed:
            return
        try:
            yield from self._from_workers() if self.position.workers else self._read_here()
        except Exception:
            self.has_failed = True
            raise

    def _read_here(self) -> Iterator[Fetched]:
        position, progress = self.position, self.position.progress[0]
        batches = self.fetcher.read(self.loader.dataset, position.seed, self.shard)
        replay = Replay(batches, self.loader._all_generators(), position.trail)
        with contextlib.closing(replay.catch_up()) as done:
            progress.check_replayed(done)
        for fetched in replay:
            progress.batches, progress.checksum = progress.batches + 1, fetched.checksum
            yield fetched

    def _served(self, group: WorkerGroup) -> Iterator[Fetched]:
        position, pool, ahead = self.position, group.pool, self.loader.prefetch_factor
        self._begin(group, [progress.start or progress.latest for progress in position.progress])
        for worker, progress in enumerate(position.progress):
            pool.call(worker, "open", position.seed, self.shard, group.divided, progress)
        # The others wait until the first has shown that the stream divides itself. Else they might take items from a
        # file or a queue that all copies share.
        calls = {0: deque(pool.call(0, "read") for _ in range(ahead))}
        if group.divided or pool.result(pool.wait([calls[0][0]], self.loader.timeout)).shares:
            for worker in range(1, group.count):
                calls[worker] = deque(pool.call(worker, "read") for _ in range(ahead))
        own = {} if self.loader.persistent_workers else generators_in({"dataset": self.loader.dataset})
        while calls:
            in_turn = sorted(calls, key=lambda worker: (worker - position.turn) % group.count)
            firsts = [calls[worker][0] for worker in in_turn[: 1 if self.in_order else None]]
            worker = pool.wait(firsts, self.loader.timeout).worker
            reply = pool.result(calls[worker].popleft())
            if worker == 0:  # or the next epoch's copies would shuffle as these have
                generators.follow(own, position.progress[0].latest, reply.states)
            self._note(worker, reply)
            position.turn = worker + 1
            if reply.fetched is None:
                del calls[worker]
            else:
                calls[worker].append(pool.call(worker, "read"))
                yield reply.fetched

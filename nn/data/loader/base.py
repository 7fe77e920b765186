"""The DataLoader: how ranks divide its batches, and its saved state. `epochs.py` makes the batches."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any

from autodiff.core import mode
from autodiff.random import Generator, current_generator

from ...distributed import ranks
from ..dataset import Indexable, Item
from ..resume import generators
from ..resume.reachable import Branches, branches, generators_in, parts
from ..resume.variables import Attributes
from ..samplers import BatchSampler, count_groups, is_built_in
from ..sharding import AllRanks, DistributedSampler, Shard, agreed_seed, fingerprint, report_unequal_items
from .epochs import Epoch, IndexedEpoch, StreamEpoch, WorkerGroup
from .options import LoaderOptions
from .positions import Position, Progress, upgraded
from .rank_weights import with_weights


class DataLoader(LoaderOptions[Item]):
    """Batches of a data set, with PyTorch's arguments. `pin_memory` has no effect.

    Workers are processes, each with a copy of the data set and its own seeds for `random` and `np.random`.

    Ranks that train together each get a part of every batch, and `batch_size` counts the whole. By default that holds
    in `fit`, and for epochs that begin with gradients on while a DistributedDataParallel exists. `shard` overrides it.
    """

    # Persistent workers, once they have started.
    _worker_group: WorkerGroup | None = None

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
        shard: bool | None = None,
    ) -> None:
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last,
            timeout, worker_init_fn, multiprocessing_context, generator,
            prefetch_factor=2 if prefetch_factor is None else prefetch_factor, persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        if shard and batch_size is None:
            raise ValueError("DataLoader: shard divides batches, and so needs a batch_size")
        self.shard = shard
        self._position: Position | None = None
        self._resuming = self._has_divided = False
        self._attributes: Attributes | None = None
        # The generators' signatures as the epoch began.
        self._signatures: dict[str, bytes] = {}
        # The seed and the progress of persistent workers, which the next epoch carries on from.
        self._carried: tuple[int, list[Progress]] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        is_copied = name in ("dataset", "batch_size", "sampler", "drop_last") and "_position" in vars(self)
        if is_copied and self.batch_sampler is not None and value is not getattr(self, name):
            raise ValueError(f"DataLoader: the batch sampler would not see a new {name}; make another loader")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_worker_group": None}

    @property
    def _order(self) -> Any:
        """The indices of each batch, for all ranks together."""
        batches = self._index_sampler
        if self._divides_part and (part := self._part) is not None:
            return BatchSampler(AllRanks(part), batches.batch_size * part.num_replicas, batches.drop_last)
        return batches

    @property
    def _part(self) -> DistributedSampler | None:
        sampler = getattr(self.batch_sampler, "sampler", self.sampler)
        return sampler if isinstance(sampler, DistributedSampler) else None

    @property
    def _divides_part(self) -> bool:
        """Whether the loader knows what a DistributedSampler gives the other ranks: no subclass has changed it."""
        is_plain = getattr(type(self._part), "__iter__", None) is DistributedSampler.__iter__
        return is_plain and type(self._index_sampler) is BatchSampler

    def _own_shard(self) -> Shard:
        """What this rank takes of the batches of an epoch that begins now."""
        if (part := self._part) is not None:
            return Shard(part.rank, part.num_replicas, fingerprint(self.dataset)) if self._divides_part else Shard()
        wanted = self.shard
        if wanted is None:
            wanted = ranks.training.is_supervised or (mode.grad and ranks.are_training())
        return Shard(world.rank, world.size) if wanted and self._is_batched and (world := ranks.world()) else Shard()

    def __len__(self) -> int:
        if self._streaming:
            return count_groups(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self._order)

    def __iter__(self) -> Iterator:
        return self._get_iterator()

    def _get_iterator(self) -> Iterator:
        return LoaderIterator(self)

    def _source_attributes(self) -> Attributes:
        if self._attributes is None:
            source = self.dataset if self._streaming else self._index_sampler
            self._attributes = Attributes(None if is_built_in(source) else source)
        return self._attributes

    def _new_position(self, shard: Shard) -> Position:
        seed = int((self.generator or current_generator()).next_stream(lane=0).integers(2**62))
        if shard.size > 1 and self._part is None:
            seed, holds_same = agreed_seed(seed, self._generators(), self.dataset)
            # In later epochs, caches differ.
            if not holds_same and not self._has_divided:
                report_unequal_items(self.dataset, is_chosen=bool(self.shard))
            self._has_divided = True
        workers = self._worker_count()
        position = Position(seed, workers, seed)
        if workers and self._carried and len(self._carried[1]) == workers:
            position.worker_seed, before = self._carried
            position.progress = [Progress(latest=progress.latest) for progress in before]
        return position

    def _begin_epoch(self) -> Epoch:
        """A new epoch, or the rest of one that has been loaded."""
        shard, position = self._own_shard(), self._position if self._resuming else None
        if position is None:
            position = self._new_position(shard)
            is_certain = self._runs_no_user_code and is_built_in(self._order)
            self._signatures = generators.signatures({} if is_certain else self._all_generators())
        else:
            self._source_attributes().restore(position.attributes)
        position.attributes = self._source_attributes().changes()
        self._position, self._resuming = position, False
        if self.persistent_workers and position.workers:
            self._carried = position.worker_seed, position.progress
        return (StreamEpoch if self._streaming else IndexedEpoch)(self, position, shard)

    def _epoch_batches(self, epoch: Epoch) -> Iterator:
        with contextlib.closing(epoch.batches()) as fetched:
            is_whole = epoch.shard.size == 1
            for batch in (own.batch for own in fetched) if is_whole else with_weights(fetched, epoch.shard, self):
                epoch.position.given += 1
                yield batch
        if self._position is epoch.position:
            self._position = None

    def _generators(self) -> list[Generator]:
        """Those that the samplers and the loader have been given."""
        holders = (order := self._order, getattr(order, "sampler", None), self)
        return [own for holder in holders if isinstance(own := getattr(holder, "generator", None), Generator)]

    def _named_generators(self) -> dict[str, Any]:
        return generators.distinct({str(number): own for number, own in enumerate(self._generators())})

    def _all_generators(self) -> dict[str, Any]:
        """Every one that the data set, `collate_fn` or the sampler may draw from in this process."""
        held = generators_in(self._fetcher.user_code | {"sampler": self._index_sampler})
        return generators.distinct(self._named_generators() | generators.GLOBAL | held)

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

    def _state_suffices(self, used: int) -> bool:
        """Whether `state_dict` can bring back a caller that has `used` so many batches of the present epoch."""
        return used == (self._position.given if self._position else 0) and self._source_attributes().are_whole()

    def state_dict(self) -> dict[str, Any]:
        """The position of the latest iterator, if it has not ended, and the state of what decides later batches."""
        own, attributes, position, drawn = self._all_generators(), self._source_attributes(), None, []
        if self._position is not None:
            position = self._position.saved()
            position["attributes"] = attributes.changes(undone=True) | position["attributes"]
            drawn = [name for name, now in generators.signatures(own).items() if self._signatures.get(name, now) != now]
        kept = {name: generator for name, generator in own.items() if name in drawn or name not in generators.GLOBAL}
        carried = (self._carried[0], [own.latest for own in self._carried[1]]) if self._carried else None
        return {
            "layout": self._layout(),
            "position": position,
            "generators": generators.get_states(kept),
            "drawn": drawn,
            "attributes": attributes.changes(),
            "workers": copy.deepcopy(carried),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next iterator carry on from a saved position.

        This sets `np.random` and `random` too, if the saved epoch had drawn from them.
        """
        if state_dict["layout"] != self._layout():
            raise ValueError(f"DataLoader: the state is of a loader with {state_dict['layout']}, not {self._layout()}")
        state, workers = copy.deepcopy(state_dict), self._worker_count()
        if "workers" not in state:
            state = upgraded(state, self._streaming, workers)
        position = state["position"] and Position.loaded(state["position"])
        if position and position.workers != workers:
            # Otherwise the rest of the epoch needs the workers that it began with.
            has_drawn = any(own.has_drawn for own in position.progress) if position.workers else state["drawn"]
            if not (self._streaming or has_drawn):
                position = dataclasses.replace(position, workers=workers, progress=[])
        self._source_attributes().restore(state["attributes"])
        # A replay makes the generators that the sampler or the stream made in this epoch.
        at_start = position.trail.start if position else state["generators"]
        generators.supply_missing(parts({"sampler": self._index_sampler}), at_start)
        generators.supply_missing(parts(self._fetcher.user_code), at_start if self._streaming else state["generators"])
        generators.set_states(own := self._all_generators(), state["generators"])
        self._signatures = generators.signatures(own) | dict.fromkeys(state["drawn"], b"")
        self._position, self._resuming, self._worker_group, self._carried = position, position is not None, None, None
        if self.persistent_workers and state["workers"]:
            self._carried = state["workers"][0], [Progress(latest=states) for states in state["workers"][1]]


@branches.register
def _options(loader: DataLoader) -> Branches:
    """The rest is what it notes of each epoch."""
    return [(name, option) for name, option in vars(loader).items() if not name.startswith("_")]


class LoaderIterator:
    """What `iter(loader)` gives. Its workers start with the first batch, and end at an error or when it is dropped.

    After an item's error it goes on with the next batch. An error ends a stream.
    """

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self._epoch: Epoch | None = None
        self._batches: Any = None

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._batches is None:
            self._epoch = self._epoch or self._loader._begin_epoch()
            self._batches = self._loader._epoch_batches(self._epoch)
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except BaseException:
            self._batches = None
            raise

    def close(self) -> None:
        """End the epoch here."""
        if self._batches is not None:
            self._batches.close()

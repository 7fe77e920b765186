"""The batches of a run, epoch by epoch, from wherever a checkpoint left them.

A loader with a `state_dict` finds its own way back. Any other iterable is read again, with each random generator in the
state that it had then, and must give the same batches. If it carries nothing but generators from one epoch to the
next, the last whole epoch is enough to show that. If it does, as when it shuffles a list in place, all are read.
A DataLoader is read again too where its state falls short, as when a subclass fetches ahead.
"""

import base64
import dataclasses
import itertools
import json
import operator
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..data import DataLoader
from ..data.checksums import checksum
from ..data.resume import generators
from ..data.resume.reachable import sampled_state
from ..data.samplers import is_built_in
from ..data.seeding import END

# A batch is recognised by about so many entries of each array and list.
_SAMPLE = 1024


def _to_json(array: np.ndarray) -> dict[str, str]:
    return {"dtype": array.dtype.str, "bytes": base64.b64encode(array.tobytes()).decode()}


def _from_json(entry: dict[str, Any]) -> Any:
    return np.frombuffer(base64.b64decode(entry["bytes"]), entry["dtype"]) if "bytes" in entry else entry


class _StateLog:
    """The states that generators had before some of an epoch's batches. Neighbours are much alike, and compress."""

    def __init__(self) -> None:
        self._compressor, self._content = zlib.compressobj(1), bytearray()

    def add(self, batch: int, states: dict[str, Any]) -> None:
        self._content += self._compressor.compress(json.dumps([batch, states], default=_to_json).encode() + b"\n")

    def saved(self) -> np.ndarray:
        return np.frombuffer(self._content + self._compressor.copy().flush(), np.uint8)

    @staticmethod
    def read(saved: np.ndarray) -> dict[int, dict[str, Any]]:
        return dict(json.loads(line, object_hook=_from_json) for line in zlib.decompress(saved.data).splitlines())


@dataclasses.dataclass
class _Pass:
    """What an iterable has given in one epoch."""

    epoch: int
    batches: int = 0
    checksum: int = 0
    has_ended: bool = False
    log: Any = dataclasses.field(default_factory=_StateLog)

    @property
    def position(self) -> tuple:
        return self.epoch, self.batches, self.checksum, self.has_ended

    def saved(self) -> dict[str, Any]:
        return vars(self) | {"log": self.log.saved() if isinstance(self.log, _StateLog) else self.log}


def state_may_fall_short(loader: Any) -> bool:
    """Whether its `state_dict` is a DataLoader's, while a user's code has a say in which batch comes next."""
    if getattr(loader.state_dict, "__func__", None) is not DataLoader.state_dict:
        return False
    is_wrapped = getattr(type(loader), "__iter__", None) is not DataLoader.__iter__
    return is_wrapped or not is_built_in(loader._index_sampler)  # a stream has none


class Batches:
    """Those of a loader that has a `state_dict`, or of a run that is not saved."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def _read(self, epoch: int) -> Iterator:
        if hasattr(sampler := getattr(self.loader, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        yield from self.loader

    def remaining(self, epoch: int, done: int) -> Iterator:
        """The batches of an epoch after the first `done`."""
        length = operator.length_hint(self.loader) if done and not isinstance(self.loader, DataLoader) else 0
        for number, batch in enumerate(self._read(epoch), done):
            if 0 < length <= number:
                raise RuntimeError(
                    f"fit: the {type(self.loader).__name__} has begun the epoch again, instead of after batch {done}; "
                    "its state_dict() must hold its position"
                )
            yield batch


class ReplayedBatches(Batches):
    """Those of any other iterable, which may draw from `sources`: random generators by name."""

    def __init__(self, loader: Any, sources: dict[str, Any]) -> None:
        super().__init__(loader)
        self.is_fixed = type(loader) in (list, tuple)
        self._sources = {} if self.is_fixed else sources
        self._at_first = {} if self.is_fixed else sampled_state(loader)
        self._carries_state = False
        # The passes that a resumed run would repeat, whether this object has yet to, and the iterator of the last.
        self._passes: list[_Pass] = []
        self._is_behind = False
        self._iterator: Any = None

    def _recorded(self, record: _Pass, script: dict[int, dict[str, Any]]) -> Iterator:
        """An epoch's batches, noted in `record`. `script` has states for generators to take before a batch."""
        batches, sources = self._read(record.epoch), self._sources
        # Each generator as it was when the iterable last drew from it, and after the latest batch.
        left: dict[str, bytes] = {}
        after: dict[str, bytes] = {}
        moves: Counter[str] = Counter()
        while True:
            generators.set_states(sources, script.get(record.batches, {}))
            before = generators.signatures(sources, quick=False)
            moves.update(just_moved := [name for name in sources if before[name] != after.get(name)])
            moved = generators.get_states({name: sources[name] for name in sources if before[name] != left.get(name)})
            batch = next(batches, END)
            after = generators.signatures(sources, quick=False)
            left |= (drawn := {name: now for name, now in after.items() if now != before[name]})
            # Even without a draw, a DataLoader's `Replay` depends on the state at its start, and on the next move.
            needed = drawn.keys() | {name for name in just_moved if moves[name] <= 2}
            if states := {name: state for name, state in moved.items() if name in needed}:
                record.log.add(record.batches, states)
            if batch is END:
                record.has_ended = True
                return
            record.batches, record.checksum = record.batches + 1, checksum(batch, record.checksum, _SAMPLE)
            yield batch

    def _repeats(self, saved: _Pass) -> bool:
        self._passes.append(record := _Pass(saved.epoch))
        self._iterator = self._recorded(record, _StateLog.read(saved.log))
        for _ in itertools.islice(self._iterator, saved.batches + saved.has_ended):
            pass
        return record.position == saved.position

    def _catch_up(self) -> None:
        saved_passes, self._passes, self._is_behind = self._passes, [], False
        with generators.swapped(self._sources, {}):
            for saved in saved_passes:
                if self._repeats(saved):
                    continue
                cause = f"the {type(self.loader).__name__} does not repeat the batches of epoch {saved.epoch + 1}"
                if self._carries_state or not saved_passes[-1].has_ended:
                    raise RuntimeError(
                        f"fit: cannot resume, since {cause}. Make it anew, from the same data and seeds as at first; "
                        "or, if its batches cannot be repeated, give it state_dict() and load_state_dict()"
                    )
                # That epoch is done and has left nothing behind, so no batch is lost or trained on twice.
                print(f"fit: {cause}, so the run goes on with those that it gives now", file=sys.stderr)

    def _forget_needless_passes(self) -> None:
        """Between two epochs."""
        if self.is_fixed:
            self._passes = []
        elif self._passes and not self._carries_state:
            self._carries_state = None in self._at_first.values() or sampled_state(self.loader) != self._at_first
            self._passes = self._passes if self._carries_state else self._passes[-1:]

    def remaining(self, epoch: int, done: int) -> Iterator:
        if self._is_behind:
            self._catch_up()
        if done and not self._passes and hasattr(self.loader, "state_dict"):  # which has found its own way back
            yield from super().remaining(epoch, done)
            return
        if not self._passes or self._passes[-1].epoch != epoch:
            self._passes.append(_Pass(epoch))
            self._iterator = self._recorded(self._passes[-1], {})
        # A file of version 1 has only a count. Unlike `yield from`, islice leaves the iterator open after Ctrl-C.
        yield from itertools.islice(self._iterator, done - self._passes[-1].batches, None)
        self._forget_needless_passes()

    @property
    def backlog(self) -> int:
        """How many batches are to be read again."""
        return sum(record.batches for record in self._passes) if self._is_behind else 0

    def is_needed(self, done: int, has_ended: bool) -> bool:
        """Whether only reading again would find the place after `done` batches, and no state of the loader's."""
        if not hasattr(self.loader, "state_dict"):
            return True
        own = self.loader.state_dict.__self__  # of the DataLoader, which may lie in a wrapper
        return self._is_behind or (bool(self._passes) and not own._state_suffices(0 if has_ended else done))

    def state(self) -> dict[str, Any]:
        """What `resume` needs, in a form that `ad.save` takes."""
        return {"passes": [record.saved() for record in self._passes], "carries_state": self._carries_state}

    def resume(self, state: dict[str, Any]) -> None:
        """Have `remaining` begin by repeating the saved passes."""
        passes = [_Pass(**saved) for saved in state["passes"]]
        self._passes = [record for record in passes if not (self.is_fixed and record.has_ended)]
        self._carries_state, self._is_behind = state["carries_state"], True

    def stands_at(self, state: dict[str, Any]) -> bool:
        """Whether this has read the iterable as far as `state` says and no further, and can read on."""
        if self.is_fixed or self._is_behind or not (self._passes and state["passes"]):
            return False
        can_go_on = self._passes[-1].has_ended or self._iterator.gi_frame is not None
        return can_go_on and self._passes[-1].position == _Pass(**state["passes"][-1]).position

"""The record of an epoch under way, from which a loader can carry on."""

import dataclasses
import zlib
from collections.abc import Iterable
from typing import Any

from ..resume.replay import Trail, cannot_resume
from .fetching import Fetched


def indices_checksum(indices: Any) -> int:
    """Of one batch's indices, as the states of every version have it."""
    return zlib.crc32(repr(indices).encode())


@dataclasses.dataclass
class Progress:
    """How far one worker has come in an epoch, counting only the batches that the caller has been given."""

    # Its generators and its stream's attributes, as the epoch began and after its latest batch.
    start: dict[str, Any] = dataclasses.field(default_factory=dict)
    latest: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Whether it has drawn from those generators.
    has_drawn: bool = False
    # For a stream: how many batches it has given, and their checksum where that is known.
    batches: int = 0
    checksum: int | None = 0

    def check_replayed(self, batches: Iterable[Fetched]) -> None:
        """Drop the batches of a stream that are done, which must be those that were given."""
        count = total = 0
        for fetched in batches:
            count, total = count + 1, fetched.checksum
        if count != self.batches or self.checksum not in (None, total):
            raise cannot_resume("stream")


@dataclasses.dataclass
class Position:
    """How far an epoch has come."""

    seed: int
    # How many workers it runs on, the seed of the first, and the progress of each; or of this process, if it has none.
    workers: int
    worker_seed: int
    progress: list[Progress] = dataclasses.field(default_factory=list)
    # The attributes of the sampler or the stream at the start, and this process's pass over it.
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    trail: Trail = dataclasses.field(default_factory=Trail)
    # The batches that the sampler has been asked for and the caller not yet given: by number, their indices.
    waiting: dict[int, Any] = dataclasses.field(default_factory=dict)
    # The number of the latest batch given, and its indices.
    latest: tuple[Any, Any] | None = None
    # Their checksum, in a position that has been saved; and that of all the indices of a sampler of the user's.
    latest_checksum: int | None = None
    checksum: int | None = 0
    # For a stream: which worker is to give the next batch.
    turn: int = 0
    # How many batches the caller has been given.
    given: int = 0

    def __post_init__(self) -> None:
        self.progress = self.progress or [Progress() for _ in range(self.workers or 1)]

    def saved(self) -> dict[str, Any]:
        """A copy that `ad.save` takes. A replay finds the indices again."""
        number, indices = self.latest or (None, None)
        saved = dataclasses.replace(self, waiting=dict.fromkeys(self.waiting), latest=self.latest and (number, None))
        if self.latest and self.latest_checksum is None:
            saved.latest_checksum = indices_checksum(indices)
        return dataclasses.asdict(saved)

    @classmethod
    def loaded(cls, saved: dict[str, Any]) -> "Position":
        """The reverse of `saved`."""
        progress = [Progress(**own) for own in saved["progress"]]
        return dataclasses.replace(cls(**saved), trail=Trail(**saved["trail"]), progress=progress)


def upgraded(state: dict[str, Any], streaming: bool, workers: int) -> dict[str, Any]:
    """A loader's state of version 0.1, which has a count of batches and the states of autodiff's generators alone."""

    def named(states: list) -> dict[str, Any]:
        return {str(number): own for number, own in enumerate(states)}

    position = None
    if old := state["position"]:
        # One reader had the whole of a stream.
        seed, done = old["seed"], old["batches"]
        new = Position(seed, min(workers, 1), seed, [Progress(batches=done, checksum=None)], checksum=None, given=done)
        if done:
            new.trail = Trail(named(old["generators"]), done if streaming else old["requests"])
            new.waiting = dict.fromkeys(range(done, old["requests"]))
            new.latest, new.latest_checksum = (done - 1, None), old["checksum"]
        position = new.saved()
    absent: dict[str, Any] = {"drawn": [], "attributes": {}, "workers": None}
    return state | absent | {"position": position, "generators": named(state["generators"])}

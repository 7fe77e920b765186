"""The checkpoint of a call of `fit`: what goes into it, and whether a later call may carry on from it."""

import contextlib
import dataclasses
import sys
import textwrap
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autodiff import GradScaler, Tensor, optim
from autodiff.random import current_generator

from ..data.resume import generators
from ..data.resume.reachable import generators_in
from ..distributed import ranks
from ..module import Module
from . import checkpoints, hyperparameters
from .batches import Batches, ReplayedBatches, state_may_fall_short
from .hyperparameters import Settings
from .scores import Means
from .strategy import Strategy


@dataclasses.dataclass
class Progress:
    """What a checkpoint holds of the loop itself."""

    means: Means
    history: dict[str, list[float]]
    epoch: int = 0
    steps: int = 0
    # Whether the epoch's batches are done, and its validation is next.
    trained: bool = False
    best_epoch: int | None = None
    best_weights: dict[str, Tensor] | None = None


class _Call(NamedTuple):
    """How a call of `fit` left its objects, which may be some steps past its checkpoint."""

    began: Settings
    ended: Settings
    batches: ReplayedBatches | None


# By optimizer.
_last_calls: weakref.WeakKeyDictionary[Any, _Call] = weakref.WeakKeyDictionary()


class Checkpoint:
    """A run's objects and the file that they are saved to. `options` are those of `fit` that may not change."""

    def __init__(
        self,
        path: Path,
        model: Module,
        loader: Iterable,
        loss: Callable | None,
        optimizer: optim.Optimizer,
        scheduler: Any,
        scaler: GradScaler | None,
        strategy: Strategy,
        options: dict[str, Any],
    ) -> None:
        self.path, self.loss, self.optimizer, self.scheduler, self.strategy = path, loss, optimizer, scheduler, strategy
        self.model, has_state = checkpoints.unwrapped(model), hasattr(loader, "state_dict")
        self._objects, self._loader = (model, optimizer, scheduler), loader if has_state else None
        self._scaler, self._options = scaler, hyperparameters.of_options(options)
        # A batch is the same size on any number of ranks only if a DataLoader divides it, and that checks its own.
        if not strategy.divides and getattr(loader, "_part", None) is None:
            self._options |= hyperparameters.of_loader(loader)
        self._began = self._settings()
        is_recorded = not has_state or (state_may_fall_short(loader) and not strategy.divides)
        held = generators_in({"model": self.model, "loss": loss, "loader": loader if is_recorded else None})
        self._sources = generators.distinct({"autodiff": current_generator()} | generators.GLOBAL | held)
        self.batches = ReplayedBatches(loader, self._sources) if is_recorded else Batches(loader)

    def _settings(self) -> Settings:
        stepped = hyperparameters.of_optimizer(self.optimizer, self.scheduler)
        return self._options | stepped | hyperparameters.of_loss(self.loss) | hyperparameters.of_model(self.model)

    def save(self, progress: Progress) -> None:
        """Every rank calls it, and the leader writes."""
        own = {"generators": generators.get_states(self._sources)}
        done, has_ended = progress.means.batches, progress.trained
        if isinstance(self.batches, ReplayedBatches) and self.batches.is_needed(done, has_ended):
            own["batches"] = self.batches.state()
        each_rank = _gathered(own) if self.strategy.divides else [own]
        if self.strategy.is_main:
            extra = {
                "fit": vars(progress) | {"means": vars(progress.means)},
                "settings": {"began": self._began, "latest": self._settings()},
                "ranks": each_rank,
            }
            if isinstance(self.loss, Module):
                extra["loss"] = checkpoints.live_state(self.loss)
            if self._scaler is not None:
                extra["scaler"] = self._scaler.state_dict()
            checkpoints.save(self.path, *self._objects, self._loader, extra=extra)
        self.strategy.wait()

    def _check_settings(self, run: dict[str, Any], last: _Call | None) -> None:
        """Each must be as the run began, unless the objects are that run's own, and it has moved them on."""
        saved, given = run["extra"].get("settings"), self._began
        if saved is None:
            began = hyperparameters.of_version_1(run, self.optimizer, self.scheduler)
        elif hyperparameters.differing(saved["latest"], given):
            began = saved["began"]
        else:
            return
        left = last.ended if saved and last and last.began == began else {}
        if changed := [name for name in hyperparameters.differing(began, given) if left.get(name) != given[name]]:
            shown = [name for name in changed if "._" not in name] or changed
            listed = "; ".join(f"{name} {_short(began[name])}, not {_short(given[name])}" for name in shown[:5])
            raise ValueError(
                f"fit: {self.path} is of a run that began with other hyperparameters: {listed}. Give those to resume "
                "it. For a new run, delete the file or give another path; nn.load(path, model) takes over its weights"
            )

    def _own_state(self, extra: dict[str, Any], progress: Progress) -> dict[str, Any]:
        """What this rank saved, as far as it applies to this loader and this number of ranks."""
        if "ranks" not in extra:
            return {}
        rank, size = (ranks.world().rank, ranks.world().size) if self.strategy.divides else (0, 1)
        own = extra["ranks"][rank] if len(extra["ranks"]) == size else {}
        is_replayed = isinstance(self.batches, ReplayedBatches)
        needs_replay = self._loader is None or "batches" in extra["ranks"][0]
        if needs_replay and progress.means.batches and not progress.trained:
            if isinstance(self.batches, ReplayedBatches) and self.batches.is_fixed:
                # A list shows by its checksum whether it is the one that the leader had.
                own = own or {"batches": extra["ranks"][0].get("batches")}
            if not (is_replayed and own.get("batches")):
                raise ValueError(
                    f"fit: {self.path} stops within an epoch of another kind of loader, or of another number of ranks, "
                    f"so a {type(self.batches.loader).__name__} cannot take it up there"
                )
        return own

    def resume(self, start: Progress, epochs: int) -> Progress:
        """Fill the objects from the file, and give how far it had come; or `start`, if there is none."""
        if (run := self.strategy.read(self.path)) is None:
            return start
        extra, last = run["extra"], _last_calls.get(self.optimizer)
        if not isinstance(extra, dict) or "fit" not in extra:
            raise ValueError(f"fit: {self.path} is not from fit; read it with nn.load, and give fit another path")
        progress = Progress(**extra["fit"] | {"means": Means(**extra["fit"]["means"])})
        if progress.best_weights and progress.best_weights.keys() != run["model"].keys():  # of a wrapper, in version 1
            progress.best_weights = dict(zip(run["model"], progress.best_weights.values(), strict=True))
        # A model's own losses come last, once it has named them.
        if list(progress.history)[: len(start.history)] != list(start.history):
            raise ValueError(f"fit: {self.path} records {list(progress.history)}, not {list(start.history)}")
        self._check_settings(run, last)
        own = self._own_state(extra, progress)
        is_replayed = isinstance(self.batches, ReplayedBatches) and "batches" in own
        checkpoints.restore(run, *self._objects, None if is_replayed else self._loader)
        if isinstance(self.loss, Module) and extra.get("loss"):
            self.loss.load_state_dict(extra["loss"])
        if self._scaler is not None and "scaler" in extra:
            self._scaler.load_state_dict(extra["scaler"])
        generators.set_states(self._sources, own.get("generators", {}))
        self._began = extra["settings"]["began"] if "settings" in extra else self._began
        if isinstance(self.batches, ReplayedBatches) and "batches" in own:
            earlier = last and last.batches
            if earlier and earlier.loader is self.batches.loader and earlier.stands_at(own["batches"]):
                self.batches = earlier
            else:
                self.batches.resume(own["batches"])
        if self.strategy.is_main:
            print(self._announcement(progress, epochs, knows_order="ranks" in extra), file=sys.stderr)
        return progress

    def _announcement(self, progress: Progress, epochs: int, knows_order: bool) -> str:
        done = progress.means.batches
        text = f"fit: resuming from {self.path}, with {progress.epoch} of {epochs} epochs"
        text += f" and {done} batches done" if done else " done"
        if progress.epoch >= epochs:
            return f"{text}; delete it to train afresh"
        if isinstance(self.batches, ReplayedBatches) and not self.batches.is_fixed:
            if not knows_order and self._loader is None:
                return f"{text}; it is of version 1, so an iterable that shuffles may go on in another order"
            if self.batches.backlog:
                return f"{text}; first reading {self.batches.backlog} batches again, to find the loader's place"
        return text

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        """The block that trains. However it ends, a later call knows these objects for the run's own."""
        try:
            yield
        finally:
            replayed = self.batches if isinstance(self.batches, ReplayedBatches) and not self.batches.is_fixed else None
            _last_calls[self.optimizer] = _Call(self._began, self._settings(), replayed)


def _short(text: str) -> str:
    return textwrap.shorten(text, 80)


def _gathered(value: Any) -> list:
    from ..parallel import gather

    return gather(value)

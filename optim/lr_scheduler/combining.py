"""Schedules made of other schedules."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from autodiff.ops.effects import replayed

from ..optimizer import Optimizer
from .base import LRScheduler
from .plateau import ReduceLROnPlateau


class _Combination(LRScheduler):
    _unsaved = ("optimizer", "_schedulers")

    def __init__(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        self._schedulers = list(schedulers)
        self._require(bool(self._schedulers), "schedulers", "one or more", schedulers)
        self._attach(optimizer or self._schedulers[0].optimizer)
        for scheduler in self._schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                raise ValueError(f"{self._name} cannot pass a metric to ReduceLROnPlateau: step that one yourself")
            if scheduler.optimizer is not self.optimizer:
                raise ValueError(f"{self._name}: the {scheduler._name} belongs to another optimizer")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def _check_state(self, state: Mapping[str, Any]) -> None:
        super()._check_state(state)
        saved = state.get("_schedulers", ())
        if len(saved) != len(self._schedulers):
            raise ValueError(
                f"{self._name} has {len(self._schedulers)} schedulers, but the state_dict has {len(saved)}"
            )
        for scheduler, own in zip(self._schedulers, saved, strict=True):
            scheduler._check_state(own)

    def _load(self, state: dict[str, Any]) -> None:
        for scheduler, own in zip(self._schedulers, state["_schedulers"], strict=True):
            scheduler.load_state_dict(own)
        super()._load(state)


class ChainedScheduler(_Combination):
    """Step all of `schedulers` at each epoch, so that their factors multiply."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(optimizer, schedulers)

    def _start(self, last_epoch: int = -1) -> None:
        for scheduler in self._schedulers:
            scheduler._start(last_epoch)
        self._last_lr = self._rates()

    @replayed
    def step(self) -> None:
        """Go to the next epoch, and set the rates."""
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._rates()


class SequentialLR(_Combination):
    """Follow `schedulers` in turn. At each of the epochs `milestones`, the next one begins from the first rates."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, schedulers)
        self._milestones, count = list(milestones), len(self._schedulers) - 1
        fits = len(self._milestones) == count and self._milestones == sorted(self._milestones)
        self._require(fits, "milestones", f"{count} rising epochs, one fewer than the schedulers", milestones)
        self._start(last_epoch)

    def _start(self, last_epoch: int = -1) -> None:
        self.last_epoch = -1
        for _ in range(last_epoch + 2):
            self.step()

    @replayed
    def step(self) -> None:
        """Go to the next epoch, and set the rates."""
        self.last_epoch += 1
        scheduler = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch == 0 or self.last_epoch in self._milestones:
            self._set_rates([group["initial_lr"] for group in self.optimizer.param_groups])
            scheduler._start()
        else:
            scheduler.step()
        self._last_lr = self._rates()

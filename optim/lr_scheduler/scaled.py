"""Schedules that multiply the first rate by a function of the epoch."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..optimizer import Optimizer, copied
from .base import LRScheduler


class FactorSchedule(LRScheduler):
    """rate = floor + (first rate − floor) · factor(epoch).

    A step scales the rate that it finds, so several schedules, and changes made by hand, compound.
    """

    def _factor(self, epoch: int) -> float:
        raise NotImplementedError

    def _floor(self) -> float:
        return 0.0

    def _get_closed_form_lr(self) -> list[float]:
        floor = self._floor()
        return [floor + (base - floor) * self._factor(self.last_epoch) for base in self.base_lrs]

    def get_lr(self) -> list[float]:
        if self._step_count == 1 and self.last_epoch > 0:
            return self._rates()  # a loaded optimizer has this epoch's rates already
        before = self._factor(self.last_epoch - 1) if self.last_epoch > 0 else 1
        if before == 0:
            return self._get_closed_form_lr()
        floor, change = self._floor(), self._factor(self.last_epoch) / before
        return self._rates() if change == 1 else [floor + (rate - floor) * change for rate in self._rates()]


class StepLR(FactorSchedule):
    """Multiply the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._require(step_size > 0, "step_size", "above 0", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)


class MultiStepLR(FactorSchedule):
    """Multiply the rate by `gamma` at each of the epochs `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = dict(Counter(map(int, milestones))), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** sum(times for milestone, times in self.milestones.items() if milestone <= epoch)


class ExponentialLR(FactorSchedule):
    """Multiply the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma**epoch


class PolynomialLR(FactorSchedule):
    """Scale the rate by (1 − epoch / total_iters) ** power, which ends at 0."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self._require(total_iters > 0, "total_iters", "above 0", total_iters)
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return (1 - min(epoch / self.total_iters, 1)) ** self.power


class LinearLR(FactorSchedule):
    """Scale the rate by a factor that goes from `start_factor` to `end_factor` in `total_iters` epochs: a warm-up."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 <= start_factor <= 1, "start_factor", "from 0 to 1", start_factor)
        self._require(0 <= end_factor <= 1, "end_factor", "from 0 to 1", end_factor)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        if epoch >= self.total_iters:
            return self.end_factor
        return self.start_factor + (self.end_factor - self.start_factor) * epoch / self.total_iters


class ConstantLR(FactorSchedule):
    """Scale the rate by `factor` for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self._require(0 <= factor <= 1, "factor", "from 0 to 1", factor)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1


class LambdaLR(LRScheduler):
    """Scale the first rate by `lr_lambda(epoch)`: one function, or one for each group.

    A state_dict holds the attributes of callable objects, and nothing of functions.
    """

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable | Sequence[Callable], last_epoch: int = -1) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._for_each_group("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * float(f(self.last_epoch)) for base, f in zip(self.base_lrs, self.lr_lambdas, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        attributes = [None if inspect.isroutine(f) else getattr(f, "__dict__", None) for f in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": copied(attributes)}

    def _check_state(self, state: Mapping[str, Any]) -> None:
        super()._check_state(state)
        self._for_each_group("the saved lr_lambdas", list(state["lr_lambdas"]))

    def _load(self, state: dict[str, Any]) -> None:
        for function, attributes in zip(self.lr_lambdas, state["lr_lambdas"], strict=True):
            if attributes:
                vars(function).update(attributes)
        super()._load(state)


class MultiplicativeLR(LambdaLR):
    """Multiply the rate by `lr_lambda(epoch)` every epoch."""

    def get_lr(self) -> list[float]:
        if self._step_count == 1:
            return self._rates()
        return [rate * float(f(self.last_epoch)) for rate, f in zip(self._rates(), self.lr_lambdas, strict=True)]

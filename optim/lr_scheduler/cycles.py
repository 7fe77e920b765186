"""Schedules that follow a cosine, down or up and down."""

import inspect
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from autodiff.ops.effects import replayed

from ..optimizer import Optimizer, copied
from .base import LRScheduler
from .scaled import FactorSchedule


def _cosine(progress: float) -> float:
    """From 1 down to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(FactorSchedule):
    """Lower the rate to `eta_min` along half a cosine of `T_max` epochs, after which it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._require(T_max > 0, "T_max", "above 0", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return _cosine(epoch / self.T_max)

    def _floor(self) -> float:
        return self.eta_min


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine annealing that starts again after `T_0` epochs, each period `T_mult` times as long as the last.

    `step(epoch)` takes fractions, for a rate that changes within an epoch.
    """

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self._require(T_0 > 0, "T_0", "above 0", T_0)
        self._require(isinstance(T_mult, Integral) and T_mult >= 1, "T_mult", "a whole number from 1 up", T_mult)
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        # The length of the present period, and how much of it has passed.
        self.T_i = T_0
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def _update_lr(self, epoch: float | None = None) -> None:
        if epoch is None and not self._is_initial:
            self.last_epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
        else:
            epoch = self.last_epoch + 1 if epoch is None else epoch
            self._require(epoch >= 0, "epoch", "0 or more", epoch)
            self.last_epoch, self.T_i = math.floor(epoch), self.T_0
            self.T_cur = epoch % self.T_0 if self.T_mult == 1 else epoch
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._set_rates(self.get_lr())

    def get_lr(self) -> list[float]:
        return [self.eta_min + (base - self.eta_min) * _cosine(self.T_cur / self.T_i) for base in self.base_lrs]


class _Cycle(LRScheduler):
    """A schedule that is stepped after each batch, and may move the momentum against the rate."""

    _options = (*LRScheduler._options, "max_lr", "min_lr", "max_momentum", "base_momentum", "momentum", "betas")

    def _cycle_momentum(self, wanted: bool) -> None:
        if wanted and not self.optimizer.defaults.keys() & {"momentum", "betas"}:
            raise ValueError(f"{self._name}: {self.optimizer._name} has no momentum; pass cycle_momentum=False")
        self.cycle_momentum = wanted

    def _momenta(self) -> list[float]:
        raise NotImplementedError

    @replayed
    def step(self, epoch: float | None = None) -> None:
        super().step(epoch)
        if self.cycle_momentum:
            for group, momentum in zip(self.optimizer.param_groups, self._momenta(), strict=True):
                group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})


class CyclicLR(_Cycle):
    """Move the rate along a line from `base_lr` to `max_lr` and back, again and again. Step it after each batch.

    The height stays ("triangular"), halves each cycle ("triangular2"), shrinks by `gamma` each step ("exp_range"), or
    is `scale_fn` of the cycle or of the step, as `scale_mode` is "cycle" or "iterations".
    """

    _unsaved = ("optimizer", "_scale_fn_custom")

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        modes = ("triangular", "triangular2", "exp_range")
        down = step_size_up if step_size_down is None else step_size_down
        self._require(scale_fn is not None or mode in modes, "mode", f"one of {modes}", mode)
        self._require(scale_mode in ("cycle", "iterations"), "scale_mode", "'cycle' or 'iterations'", scale_mode)
        self._require(min(step_size_up, down) > 0, "each step size", "above 0", (step_size_up, down))
        self._cycle_momentum(cycle_momentum)
        self.total_size, self.step_ratio = step_size_up + down, step_size_up / (step_size_up + down)
        self.mode, self.gamma, self._scale_fn_custom, self.scale_mode = mode, gamma, scale_fn, scale_mode
        self.max_lrs = self._for_each_group("max_lr", max_lr)
        self.base_momentums = self._for_each_group("base_momentum", base_momentum)
        self.max_momentums = self._for_each_group("max_momentum", max_momentum)
        if last_epoch == -1:
            self._set_rates(self._for_each_group("base_lr", base_lr))
        super().__init__(optimizer, last_epoch)

    def __setstate__(self, state: dict[str, object]) -> None:
        # In a pickle of version 0.1, the user's function has the name of the method.
        vars(self).update({"_scale_fn_custom" if key == "scale_fn" else key: value for key, value in state.items()})

    def state_dict(self) -> dict[str, Any]:
        """The base class's, with the attributes of a `scale_fn` that is an object."""
        function = self._scale_fn_custom
        attributes = None if inspect.isroutine(function) else getattr(function, "__dict__", None)
        return super().state_dict() | {"_scale_fn_custom": copied(attributes)}

    def _load(self, state: dict[str, Any]) -> None:
        if attributes := state.pop("_scale_fn_custom", None):
            vars(self._scale_fn_custom).update(attributes)
        super()._load(state)

    def scale_fn(self, x: float) -> float:
        """The share of the full height that cycle or step `x` reaches."""
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        return self.gamma**x if self.mode == "exp_range" else 0.5 ** (x - 1) if self.mode == "triangular2" else 1.0

    def _between(self, starts: list[float], peaks: list[float]) -> list[float]:
        cycles, progress = divmod(self.last_epoch / self.total_size, 1)
        height = min(progress / self.step_ratio, (1 - progress) / (1 - self.step_ratio))
        by_cycle = self.mode != "exp_range" if self._scale_fn_custom is None else self.scale_mode == "cycle"
        height *= self.scale_fn(int(cycles) + 1 if by_cycle else self.last_epoch)
        return [start + (peak - start) * height for start, peak in zip(starts, peaks, strict=True)]

    def get_lr(self) -> list[float]:
        return self._between(self.base_lrs, self.max_lrs)

    def _momenta(self) -> list[float]:
        return self._between(self.max_momentums, self.base_momentums)


class OneCycleLR(_Cycle):
    """Raise the rate from max_lr / div_factor to `max_lr`, then lower it to its start over `final_div_factor`.

    Step it after each batch, `total_steps` or epochs · steps_per_epoch times. The rise takes the share `pct_start`;
    `three_phase` comes down to the start as fast, and only then to the end. Momentum moves against the rate.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        steps = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        self._require(steps > 0, "total_steps, or else epochs times steps_per_epoch,", "above 0", steps)
        self._require(0 <= pct_start <= 1, "pct_start", "from 0 to 1", pct_start)
        self._require(anneal_strategy in ("cos", "linear"), "anneal_strategy", "'cos' or 'linear'", anneal_strategy)
        self._cycle_momentum(cycle_momentum)
        self.total_steps, self._anneal_func_type = steps, anneal_strategy

        # The cycle passes through these points: a step, and the group options that hold its rate and its momentum.
        rise = pct_start * steps
        self._points = [(0.0, "initial_lr", "max_momentum"), (rise - 1, "max_lr", "base_momentum")]
        self._points += [(2 * rise - 2, "initial_lr", "max_momentum")] * three_phase
        self._points += [(steps - 1, "min_lr", "max_momentum")]

        momenta = {"base_momentum": base_momentum, "max_momentum": max_momentum} if cycle_momentum else {}
        options = {name: self._for_each_group(name, value) for name, value in {"max_lr": max_lr, **momenta}.items()}
        options["initial_lr"] = [peak / div_factor for peak in options["max_lr"]]
        options["min_lr"] = [start / final_div_factor for start in options["initial_lr"]]
        if last_epoch == -1:
            for i, group in enumerate(optimizer.param_groups):
                group.update({name: values[i] for name, values in options.items()})
        super().__init__(optimizer, last_epoch)

    def _annealed(self, column: int) -> list[float]:
        """Each group's rate (column 1) or momentum (column 2) at this step."""
        phase = next((i for i, point in enumerate(self._points) if i and self.last_epoch <= point[0]), -1)
        start: Any = self._points[phase - 1]
        end: Any = self._points[phase]
        progress = (self.last_epoch - start[0]) / (end[0] - start[0]) if end[0] != start[0] else 1
        groups = self.optimizer.param_groups
        return [self._anneal_func(group[start[column]], group[end[column]], progress) for group in groups]

    def _anneal_func(self, start: float, end: float, pct: float) -> float:
        return (self._annealing_cos if self._anneal_func_type == "cos" else self._annealing_linear)(start, end, pct)

    @staticmethod
    def _annealing_cos(start: float, end: float, pct: float) -> float:
        return end + (start - end) * _cosine(pct)

    @staticmethod
    def _annealing_linear(start: float, end: float, pct: float) -> float:
        return end + (start - end) * (1 - pct)

    def get_lr(self) -> list[float]:
        # A line runs on past the last step, where it must not turn the descent into a climb.
        return [max(rate, 0.0) for rate in self._annealed(1)]

    @replayed
    def step(self, epoch: float | None = None) -> None:
        if (self.last_epoch + 1 if epoch is None else epoch) > self.total_steps:
            raise ValueError(f"{self._name}: stepped more than total_steps={self.total_steps} times")
        super().step(epoch)

    def _momenta(self) -> list[float]:
        return self._annealed(2)

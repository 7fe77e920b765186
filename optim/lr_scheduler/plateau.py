"""A schedule that follows a metric."""

import math
from collections.abc import Sequence

from autodiff.conventions import pytorch
from autodiff.core import Tensor

from ..optimizer import Optimizer
from .base import LRScheduler


class ReduceLROnPlateau(LRScheduler):
    """Multiply the rate by `factor`, down to `min_lr`, once a metric has not improved for over `patience` epochs.

    To improve is to beat the best value by `threshold`: a share of it ("rel"), or an amount ("abs"). The `cooldown`
    epochs after a cut do not count, and a cut smaller than `eps` is left out.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        self._require(mode in ("min", "max"), "mode", "'min' or 'max'", mode)
        self._require(threshold_mode in ("rel", "abs"), "threshold_mode", "'rel' or 'abs'", threshold_mode)
        self._require(0 <= factor < 1, "factor", "from 0 to below 1", factor)
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.min_lrs = self._for_each_group("min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, list | tuple) else min_lr
        self.last_epoch = 0
        self._reset()

    @property
    def mode_worse(self) -> float:
        """The value that every metric beats."""
        return math.inf if self.mode == "min" else -math.inf

    @property
    def in_cooldown(self) -> bool:
        """Whether this epoch is one of those after a cut that do not count."""
        return self.cooldown_counter > 0

    def _reset(self) -> None:
        self.best, self.num_bad_epochs, self.cooldown_counter = self.mode_worse, 0, 0

    def _is_better(self, a: float, best: float) -> bool:
        size = best if pytorch.lenient_optimizers else abs(best)
        margin = self.threshold * (size if self.threshold_mode == "rel" and math.isfinite(best) else 1)
        return a < best - margin if self.mode == "min" else a > best + margin

    def _floors(self) -> list[float]:
        # `min_lrs` may have been changed by hand, and a group added since.
        fits = self.default_min_lr is None or len(self.min_lrs) == len(self.optimizer.param_groups)
        return self._for_each_group("min_lr", self.min_lrs if fits else self.default_min_lr)

    def _reduce_lr(self, epoch: int) -> None:
        rates = self._rates()
        cut = [max(rate * self.factor, floor) for rate, floor in zip(rates, self._floors(), strict=True)]
        self._set_rates([new if old - new > self.eps else old for old, new in zip(rates, cut, strict=True)])

    def step(self, metrics: float | Tensor, epoch: int | None = None) -> None:
        """End an epoch whose metric was `metrics`: a number, or a tensor of one."""
        value = float(metrics.item() if isinstance(metrics, Tensor) else metrics)
        self.min_lrs = self._floors()
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if self._is_better(value, self.best):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.in_cooldown:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self._reduce_lr(self.last_epoch)
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._last_lr = self._rates()

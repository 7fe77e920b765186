"""Averaging a model's weights over its training: equally (stochastic weight averaging), or with fading shares.

It loads on first access, and is the one part of `optim` that needs `nn`.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor, nn
from autodiff.devices import Device

from .lr_scheduler import LRScheduler
from .optimizer import Optimizer

__all__ = [
    "SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn",
    "update_bn",
]  # fmt: skip


def _equal_mean(mean: Tensor, latest: Tensor, count: Tensor | int) -> Tensor:
    return mean + (latest - mean) / (count + 1)


def _fading_mean(mean: Tensor, latest: Tensor, count: Tensor | int, decay: float) -> Tensor:
    return decay * mean + (1 - decay) * latest


@ad.no_grad()
def _update_each(average: Callable, means: list[Tensor], latest: list[Tensor], count: Tensor | int) -> None:
    for mean, value in zip(means, latest, strict=True):
        mean.copy_(average(mean, value, count))


def get_swa_avg_fn() -> Callable:
    """The `avg_fn` that gives every model the same share, as `AveragedModel` does by default."""
    return _equal_mean


def get_ema_avg_fn(decay: float = 0.999) -> Callable:
    """The `avg_fn` that gives the latest model a share 1 − decay."""
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must lie in [0, 1], got {decay}")
    return functools.partial(_fading_mean, decay=decay)


def get_swa_multi_avg_fn() -> Callable:
    """`get_swa_avg_fn`, as a `multi_avg_fn`."""
    return functools.partial(_update_each, _equal_mean)


def get_ema_multi_avg_fn(decay: float = 0.999) -> Callable:
    """`get_ema_avg_fn`, as a `multi_avg_fn`."""
    return functools.partial(_update_each, get_ema_avg_fn(decay))


class AveragedModel(nn.Module):
    """A copy of `model`, as `module`, whose parameters are the mean of those that `update_parameters` has seen.

    `avg_fn(mean, latest, count)` returns a new mean, and `multi_avg_fn` updates lists of them in place. Buffers are
    averaged too if `use_buffers`, and else copied from the latest model.
    """

    def __init__(
        self,
        model: nn.Module,
        device: Device = None,
        avg_fn: Callable | None = None,
        multi_avg_fn: Callable | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("AveragedModel takes avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", ad.tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @ad.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        """Take one more model into the mean."""
        parameters: list[tuple[Tensor, Tensor]] = [*zip(self.module.parameters(), model.parameters(), strict=True)]
        buffers = [*zip(self.module.buffers(), model.buffers(), strict=True)]
        averaged, copied = (parameters + buffers, []) if self.use_buffers else (parameters, buffers)
        if self.n_averaged == 0:
            averaged, copied = [], averaged + copied
        for own, latest in copied:
            own.copy_(latest)
        update = self.multi_avg_fn or functools.partial(_update_each, self.avg_fn or _equal_mean)
        # A `multi_avg_fn` may expect its lists to be of one dtype.
        for dtype, device in dict.fromkeys((own.dtype, own.device) for own, _ in averaged):
            pairs = [pair for pair in averaged if (pair[0].dtype, pair[0].device) == (dtype, device)]
            means, values = [own.detach() for own, _ in pairs], [latest.detach().to(device) for _, latest in pairs]
            update(means, values, self.n_averaged.to(device))
        self.n_averaged.add_(1)


@ad.no_grad()
def update_bn(loader: Iterable, model: nn.Module, device: Device = None) -> None:
    """Find the running statistics of every batch norm afresh, in one pass. A batch is an input, or starts with it."""
    norms = [module for module in model.modules() if isinstance(module, nn.layers.normalization._BatchNorm)]
    momenta, was_training = [norm.momentum for norm in norms], model.training
    try:
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None
        model.train()
        for batch in loader if norms else ():
            x = batch[0] if isinstance(batch, list | tuple) else batch
            model(x if device is None else x.to(device))
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Take each rate to `swa_lr` in `anneal_epochs` epochs, along a "cos" or "linear" curve, and keep it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self._require(anneal_strategy in ("cos", "linear"), "anneal_strategy", "'cos' or 'linear'", anneal_strategy)
        self._require(isinstance(anneal_epochs, int) and anneal_epochs >= 0, "anneal_epochs", "a count", anneal_epochs)
        for group, rate in zip(optimizer.param_groups, self._for_each_group("swa_lr", swa_lr), strict=True):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _distance_left(self, epoch: int) -> float:
        done = min(max(epoch / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return (1 + math.cos(math.pi * done)) / 2 if self._anneal_strategy == "cos" else 1 - done

    def get_lr(self) -> list[float]:
        before, now = self._distance_left(self._step_count - 2), self._distance_left(self._step_count - 1)
        shrink = now / before if before else 0
        return [group["swa_lr"] + (group["lr"] - group["swa_lr"]) * shrink for group in self.optimizer.param_groups]

"""Scaling the loss, so that small gradients do not vanish in float16."""

import operator
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from autodiff import devices, dtypes
from autodiff.amp.regions import type_of
from autodiff.core import Tensor, using, wrap
from autodiff.ops.effects import forbid_replay
from autodiff.ops.elementwise import elementwise

_LARGEST = float(np.finfo(np.float32).max)
_KEYS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


# Not a plain product, so that ranks can tell the scale from the factors that say what a loss is a mean of.
@elementwise(loss=lambda g, factor: g * factor)
def scale_loss(loss: Any, factor: Any) -> Any:
    return loss * factor


@dataclass
class _Round:
    """What has become of one optimizer's gradients since the last `update`. They are unscaled."""

    are_finite: bool
    has_stepped: bool = False


def _check(scale: float, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
    if not (0 <= scale <= _LARGEST and growth_factor > 1 > backoff_factor > 0 and operator.index(growth_interval) > 0):
        raise ValueError(
            "GradScaler: expected a finite scale, growth_factor > 1 > backoff_factor > 0 and growth_interval ≥ 1, "
            f"got {scale}, {growth_factor}, {backoff_factor} and {growth_interval}"
        )


class GradScaler:
    """Multiplies the loss by a large number, and divides the gradients by it before each step.

        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    A step whose gradients are not finite is skipped, and the scale is multiplied by `backoff_factor`. After
    `growth_interval` good steps in a row it is multiplied by `growth_factor`. bfloat16 needs no scaler. One that is
    not `enabled`, or whose `device` is missing, passes losses and steps through.
    """

    _enabled = False  # for pickles from before it scaled

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        kind = type_of(device, "GradScaler")
        self._enabled = bool(enabled) and (kind == "cpu" or (kind == "cuda" and devices.has_gpu()))
        if enabled and not self._enabled:
            warnings.warn(f"GradScaler is disabled: there is no {kind} device; pass 'cpu' to scale", stacklevel=2)
        if self._enabled:
            _check(init_scale, growth_factor, backoff_factor, growth_interval)
        # A tensor that is written in place, so that a compiled function which scales its loss follows it.
        self._scale = wrap(np.array(init_scale, np.float32))
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval, self._growth_tracker = growth_interval, 0
        self._has_scaled = False
        self._rounds: dict[int, _Round] = {}

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each in an iterable, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            self._has_scaled = True
            return scale_loss(outputs, self._scale.to(outputs.device))
        if not isinstance(outputs, Iterable) or isinstance(outputs, str | np.ndarray):
            raise TypeError(f"GradScaler.scale: expected tensors, got a {type(outputs).__name__}")
        scaled = map(self.scale, outputs)
        return [*scaled] if isinstance(outputs, list) else (*scaled,) if isinstance(outputs, tuple) else scaled

    def _begin(self, method: str) -> None:
        forbid_replay(f"GradScaler.{method} reads the gradients' values; compile only up to backward")
        if not self._has_scaled:
            raise RuntimeError(f"GradScaler.{method}: no loss is scaled yet; call scaler.scale(loss).backward() first")

    def unscale_(self, optimizer: Any) -> None:
        """Divide the optimizer's gradients by the scale, as for clipping them. `step` then does not do it again."""
        if not self._enabled:
            return
        self._begin("unscale_")
        if id(optimizer) in self._rounds:
            raise RuntimeError("GradScaler.unscale_: these gradients have been unscaled since the last update()")
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients = dict.fromkeys(x.grad for x in parameters if x.grad is not None)
        if any(gradient.dtype == dtypes.float16 for gradient in gradients):
            raise ValueError("GradScaler: float16 gradients would vanish when unscaled; keep the weights in float32")
        with using(grad=False):
            inverse = self._scale.reciprocal().item()
            for gradient in gradients:
                gradient.mul_(inverse)
            self._rounds[id(optimizer)] = _Round(all(gradient.isfinite().all() for gradient in gradients))

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step(...)` on the unscaled gradients; or None, and no step, if they are not all finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        self._begin("step")
        if kwargs.get("closure") is not None or any(map(callable, args)):
            raise RuntimeError("GradScaler.step: a closure would replace the gradients that were unscaled and checked")
        if id(optimizer) not in self._rounds:
            self.unscale_(optimizer)
        state = self._rounds[id(optimizer)]
        if state.has_stepped:
            raise RuntimeError("GradScaler.step: this optimizer has stepped since the last update()")
        result = optimizer.step(*args, **kwargs) if state.are_finite else None
        state.has_stepped = True
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Choose the next scale, or take `new_scale`. Call it once, after all the optimizers have stepped."""
        if not self._enabled:
            return
        self._begin("update")
        scale, tracker = self.get_scale(), self._growth_tracker
        if new_scale is not None:
            scale = float(new_scale)
        elif not self._rounds:
            raise RuntimeError("GradScaler.update: no gradients have been checked; call scaler.step(optimizer) first")
        elif not all(state.are_finite for state in self._rounds.values()):
            scale, tracker = scale * self._backoff_factor, 0
        elif (tracker := tracker + 1) >= self._growth_interval:
            scale, tracker = grown if (grown := scale * self._growth_factor) <= _LARGEST else scale, 0
        self._change(scale=scale, _growth_tracker=tracker)
        self._rounds = {}

    def _change(self, **changes: Any) -> None:
        if self._enabled:
            self.load_state_dict(self.state_dict() | changes)

    def is_enabled(self) -> bool:
        """Whether it scales."""
        return self._enabled

    def get_scale(self) -> float:
        """The number that losses are multiplied by."""
        return self._scale.item() if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        """What the scale is multiplied by after enough good steps."""
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        """Change `growth_factor`."""
        self._change(growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        """What the scale is multiplied by after a skipped step."""
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        """Change `backoff_factor`."""
        self._change(backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        """The number of good steps in a row after which the scale grows."""
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        """Change `growth_interval`."""
        self._change(growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """The scale and its schedule, under PyTorch's keys. It is empty for a scaler that is disabled."""
        if not self._enabled:
            return {}
        values = self._growth_factor, self._backoff_factor, self._growth_interval, self._growth_tracker
        return dict(zip(_KEYS, (self.get_scale(), *values), strict=True))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the scale and its schedule from a `state_dict`. A scaler that is disabled ignores it."""
        if not self._enabled:
            return
        if missing := [key for key in _KEYS if key not in state_dict]:
            raise RuntimeError(f"GradScaler: the state lacks {missing}; was it saved from a scaler that is disabled?")
        scale, growth, backoff, interval, tracker = (state_dict[key] for key in _KEYS)
        _check(scale, growth, backoff, interval)
        self._scale.fill_(scale)
        self._growth_factor, self._backoff_factor = growth, backoff
        self._growth_interval, self._growth_tracker = interval, tracker

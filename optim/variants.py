"""Less common optimizers whose update is one formula, as in `first_order.py`."""

import functools
from typing import Any

from autodiff import maximum, minimum, sqrt, where
from autodiff.core import Tensor

from .first_order import _WithBetas, options_of
from .fused import FusedOptimizer, Rule, rule, set_scalar
from .optimizer import Group, Params


@functools.cache
def _nadam(maximize: bool, decay: bool) -> Rule:
    def update(parameter: Any, gradient: Any, state: dict, *numbers: Any) -> Any:
        gradient_rate, mean_rate, shrink, share1, share2, unbias, eps = numbers
        mean = state["exp_avg"] = state["exp_avg"] + share1 * (gradient - state["exp_avg"])
        square = state["exp_avg_sq"] = state["exp_avg_sq"] + share2 * (gradient * gradient - state["exp_avg_sq"])
        return shrink * parameter - (gradient_rate * gradient + mean_rate * mean) / (sqrt(square) * unbias + eps)

    return rule(update, ["exp_avg", "exp_avg_sq"], 7, maximize, decay)


class NAdam(_WithBetas):
    """Adam with Nesterov's momentum (Dozat, 2016), which rises from half of betas[0] at a pace of `momentum_decay`."""

    _nonnegative, _scalars = ("momentum_decay",), ("step", "mu_product")

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _rule(self, group: Group) -> Rule:
        return _nadam(group["maximize"], bool(group["weight_decay"]) and not group["decoupled_weight_decay"])

    def _momentum(self, group: Group, count: float) -> float:
        return float(group["betas"][0]) * (1 - 0.5 * 0.96 ** (count * group["momentum_decay"]))

    def _count(self, state: dict, group: Group) -> tuple[float, float]:
        """The count, and the product of the momenta so far."""
        count = super()._count(state, group)
        product = (float(state["mu_product"]._array) if "mu_product" in state else 1) * self._momentum(group, count)
        set_scalar(state, "mu_product", product)
        return count, product

    def _numbers(self, group: Group, progress: tuple[float, float]) -> tuple[float, ...]:
        (count, product), lr, (beta1, beta2) = progress, float(group["lr"]), map(float, group["betas"])
        now, after = self._momentum(group, count), self._momentum(group, count + 1)
        rates = lr * (1 - now) / (1 - product), lr * after / (1 - product * after)
        shrink = 1 - lr * group["weight_decay"] if group["decoupled_weight_decay"] else 1
        return *rates, shrink, 1 - beta1, 1 - beta2, (1 - beta2**count) ** -0.5, group["eps"]


@functools.cache
def _asgd(maximize: bool, decay: bool) -> Rule:
    def update(parameter: Any, gradient: Any, state: dict, shrink: Any, rate: Any, kept: Any, share: Any) -> Any:
        parameter = shrink * parameter - rate * gradient
        state["ax"] = kept * state["ax"] + share * parameter
        return parameter

    return rule(update, ["ax"], 4, maximize, decay)


class ASGD(FusedOptimizer):
    """θ ← (1 − lambd·η)·θ − η·g, where η = lr / (1 + lambd·lr·t) ** alpha. state["ax"] averages θ from step `t0` on."""

    _scalars = "step", "eta", "mu"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _rule(self, group: Group) -> Rule:
        return _asgd(group["maximize"], bool(group["weight_decay"]))

    def _count(self, state: dict, group: Group) -> tuple[float, float]:
        """This step's rate and share of the average, which the step before has set."""
        count, lr = super()._count(state, group), float(group["lr"])
        present = (float(state["eta"]._array), float(state["mu"]._array)) if "eta" in state else (lr, 1.0)
        set_scalar(state, "eta", lr / (1 + group["lambd"] * lr * count) ** group["alpha"])
        set_scalar(state, "mu", 1 / max(1, count - group["t0"]))
        return present

    def _numbers(self, group: Group, progress: tuple[float, float]) -> tuple[float, ...]:
        rate, share = progress
        return 1 - group["lambd"] * rate, rate, 1 - share, share


@functools.cache
def _rprop(maximize: bool) -> Rule:
    def update(parameter: Any, gradient: Any, state: dict, down: Any, up: Any, least: Any, most: Any) -> Any:
        trend, size = gradient * state["prev"], state["step_size"]
        size = where(trend > 0, up * size, where(trend < 0, down * size, size))
        size = state["step_size"] = minimum(maximum(size, least), most)
        gradient = state["prev"] = where(trend < 0, 0, gradient)
        return where(gradient > 0, parameter - size, where(gradient < 0, parameter + size, parameter))

    return rule(update, ["prev", "step_size"], 4, maximize, False)


class Rprop(FusedOptimizer):
    """Each element moves against the sign of g, by a size of its own that starts at `lr` and stays in `step_sizes`.

    The size grows by etas[1] while the sign holds. When that flips, it shrinks by etas[0], and the element waits.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if not 0 < group["etas"][0] < 1 < group["etas"][1]:
            raise ValueError(f"{self._name}: etas must be a factor below 1 and one above 1, got {group['etas']!r}")

    def _new_moment(self, parameter: Tensor, name: str, group: Group) -> Tensor:
        return self._filled(parameter, float(group["lr"]) if name == "step_size" else 0)

    def _rule(self, group: Group) -> Rule:
        return _rprop(group["maximize"])

    def _numbers(self, group: Group, count: float) -> tuple[float, ...]:
        return *group["etas"], *group["step_sizes"]

"""Gradient descent and its adaptive kin. Each is a formula, and the numbers that it takes at each step.

All accept PyTorch's `foreach`, `fused` and `capturable`, which have no effect: every update is fused.
"""

import functools
import math
from typing import Any

from autodiff import maximum, sqrt
from autodiff.conventions import pytorch
from autodiff.core import Tensor

from .fused import FusedOptimizer, Rule, rule, scalar
from .optimizer import Group, Optimizer, Params


def options_of(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's options, from its `locals()`."""
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}


@functools.cache
def _sgd(with_momentum: bool, nesterov: bool, maximize: bool, decay: bool) -> Rule:
    def update(parameter: Any, gradient: Any, state: dict, lr: Any, momentum: Any, share: Any) -> Any:
        if not with_momentum:
            return parameter - lr * gradient
        velocity = state["momentum_buffer"] = momentum * state["momentum_buffer"] + share * gradient
        return parameter - lr * (gradient + momentum * velocity if nesterov else velocity)

    return rule(update, ["momentum_buffer"] * with_momentum, 3, maximize, decay)


class SGD(FusedOptimizer):
    """θ ← θ − lr·g. With momentum, v ← momentum·v + (1 − dampening)·g replaces g; `nesterov` takes g + momentum·v."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._check_range(group, "momentum", "dampening")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError(f"{self._name}: nesterov=True needs a momentum above 0 and no dampening")

    def _rule(self, group: Group) -> Rule:
        return _sgd(bool(group["momentum"]), group["nesterov"], group["maximize"], bool(group["weight_decay"]))

    def _count(self, state: dict, group: Group) -> float:
        # SGD keeps no count: only its first step differs, by not being dampened.
        return 1 if state.get("momentum_buffer") is None else 2

    def _numbers(self, group: Group, count: float) -> tuple[float, ...]:
        return float(group["lr"]), group["momentum"], 1 if count == 1 else 1 - group["dampening"]


@functools.cache
def _adagrad(maximize: bool, decay: bool) -> Rule:
    def update(parameter: Any, gradient: Any, state: dict, lr: Any, eps: Any) -> Any:
        state["sum"] = state["sum"] + gradient * gradient
        return parameter - lr * gradient / (sqrt(state["sum"]) + eps)

    return rule(update, ["sum"], 2, maximize, decay)


class Adagrad(FusedOptimizer):
    """G ← G + g², θ ← θ − lr·g / (√G + eps). At step t the rate is divided by 1 + (t − 1)·lr_decay."""

    _nonnegative = "lr_decay", "initial_accumulator_value", "eps"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, options_of(locals()))
        for group in self.param_groups if pytorch.lenient_optimizers else ():
            for parameter in group["params"]:
                self.state[parameter].update(step=scalar(0), sum=self._new_moment(parameter, "sum", group))

    def _new_moment(self, parameter: Tensor, name: str, group: Group) -> Tensor:
        return self._filled(parameter, group["initial_accumulator_value"])

    def _rule(self, group: Group) -> Rule:
        return _adagrad(group["maximize"], bool(group["weight_decay"]))

    def _numbers(self, group: Group, count: float) -> tuple[float, ...]:
        return float(group["lr"]) / (1 + (count - 1) * group["lr_decay"]), group["eps"]


@functools.cache
def _adadelta(maximize: bool, decay: bool) -> Rule:
    def update(parameter: Any, gradient: Any, state: dict, lr: Any, rho: Any, share: Any, eps: Any) -> Any:
        state["square_avg"] = rho * state["square_avg"] + share * gradient * gradient
        delta = sqrt((state["acc_delta"] + eps) / (state["square_avg"] + eps)) * gradient
        state["acc_delta"] = rho * state["acc_delta"] + share * delta * delta
        return parameter - lr * delta

    return rule(update, ["square_avg", "acc_delta"], 4, maximize, decay)


class Adadelta(FusedOptimizer):
    """Δ = g·√(E[Δ²] + eps) / √(E[g²] + eps), θ ← θ − lr·Δ, where both averages decay by `rho`."""

    _nonnegative, _shares = ("eps",), ("rho",)

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _rule(self, group: Group) -> Rule:
        return _adadelta(group["maximize"], bool(group["weight_decay"]))

    def _numbers(self, group: Group, count: float) -> tuple[float, ...]:
        return float(group["lr"]), group["rho"], 1 - group["rho"], group["eps"]


@functools.cache
def _rmsprop(with_momentum: bool, centered: bool, maximize: bool, decay: bool) -> Rule:
    def update(parameter: Any, gradient: Any, state: dict, *numbers: Any) -> Any:
        lr, alpha, share, eps, momentum = numbers
        variance = state["square_avg"] = alpha * state["square_avg"] + share * gradient * gradient
        if centered:
            mean = state["grad_avg"] = state["grad_avg"] + share * (gradient - state["grad_avg"])
            # Under a steady gradient, rounding can take the difference below 0.
            variance = maximum(variance - mean * mean, 0)
        delta = gradient / (sqrt(variance) + eps)
        if with_momentum:
            delta = state["momentum_buffer"] = momentum * state["momentum_buffer"] + delta
        return parameter - lr * delta

    moments = ["square_avg"] + ["momentum_buffer"] * with_momentum + ["grad_avg"] * centered
    return rule(update, moments, 5, maximize, decay)


class RMSprop(FusedOptimizer):
    """G ← alpha·G + (1 − alpha)·g², θ ← θ − lr·g / (√G + eps). `centered` takes the squared mean of g from G."""

    _nonnegative, _shares = ("eps", "momentum"), ("alpha",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _rule(self, group: Group) -> Rule:
        with_momentum, centered = bool(group["momentum"]), bool(group["centered"])
        return _rmsprop(with_momentum, centered, group["maximize"], bool(group["weight_decay"]))

    def _numbers(self, group: Group, count: float) -> tuple[float, ...]:
        return float(group["lr"]), group["alpha"], 1 - group["alpha"], group["eps"], group["momentum"]


def check_betas(optimizer: Optimizer, group: Group) -> None:
    """Raise unless a group has the `betas` and the `eps` of Adam or its kin."""
    optimizer._check_range(group, "eps")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"{optimizer._name}: betas must be two numbers from 0 to below 1, got {group['betas']!r}")


class _WithBetas(FusedOptimizer):
    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_betas(self, group)


@functools.cache
def _adam(amsgrad: bool, maximize: bool, decay: bool) -> Rule:
    def update(parameter: Any, gradient: Any, state: dict, *numbers: Any) -> Any:
        rate, shrink, share1, beta2, share2, unbias, eps = numbers
        mean = state["exp_avg"] = state["exp_avg"] + share1 * (gradient - state["exp_avg"])
        square = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + share2 * gradient * gradient
        if amsgrad:
            square = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
        return shrink * parameter - rate * mean / (sqrt(square) * unbias + eps)

    return rule(update, ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * amsgrad, 7, maximize, decay)


class Adam(_WithBetas):
    """θ ← θ − lr·m / (√v + eps), for averages m of g and v of g² that decay by `betas` and are corrected for bias.

    `amsgrad` takes the largest v so far.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _rule(self, group: Group) -> Rule:
        coupled = bool(group["weight_decay"]) and not group["decoupled_weight_decay"]
        return _adam(bool(group.get("amsgrad")), group["maximize"], coupled)

    def _numbers(self, group: Group, count: float) -> tuple[float, ...]:
        lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
        shrink = 1 - lr * group["weight_decay"] if group["decoupled_weight_decay"] else 1
        unbias = 1 / math.sqrt(1 - beta2**count)
        return lr / (1 - beta1**count), shrink, 1 - beta1, beta2, 1 - beta2, unbias, group["eps"]


class AdamW(Adam):
    """Adam whose weight decay multiplies θ by 1 − lr·weight_decay, and stays out of the averages."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **switches: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **switches)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True  # also after loading the state of an Adam


class RAdam(Adam):
    """Adam that needs no warm-up: it scales its steps by how reliable v is, and leaves v out of the first few."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        FusedOptimizer.__init__(self, params, options_of(locals()))

    def _numbers(self, group: Group, count: float) -> tuple[float, ...]:
        rate, shrink, share1, beta2, share2, unbias, eps = super()._numbers(group, count)
        # The length of the plain moving average that v resembles: in the end, and now.
        limit = 2 / share2 - 1
        length = limit - 2 * count * beta2**count * unbias**2
        if length <= 5:
            return rate, shrink, share1, beta2, share2, 0, 1
        trust = math.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
        return rate * trust / unbias, shrink, share1, beta2, share2, 1, eps


@functools.cache
def _adamax(maximize: bool, decay: bool) -> Rule:
    def update(parameter: Any, gradient: Any, state: dict, rate: Any, share: Any, beta2: Any, eps: Any) -> Any:
        state["exp_avg"] = state["exp_avg"] + share * (gradient - state["exp_avg"])
        state["exp_inf"] = maximum(beta2 * state["exp_inf"], abs(gradient) + eps)
        return parameter - rate * state["exp_avg"] / state["exp_inf"]

    return rule(update, ["exp_avg", "exp_inf"], 4, maximize, decay)


class Adamax(_WithBetas):
    """Adam that divides by a fading maximum of |g|, in place of √v."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _rule(self, group: Group) -> Rule:
        return _adamax(group["maximize"], bool(group["weight_decay"]))

    def _numbers(self, group: Group, count: float) -> tuple[float, ...]:
        beta1, beta2 = map(float, group["betas"])
        return float(group["lr"]) / (1 - beta1**count), 1 - beta1, beta2, group["eps"]

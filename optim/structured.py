"""Optimizers whose update of an element depends on its row, its column or its whole matrix."""

import math
from collections.abc import Callable
from typing import Any

import autodiff as ad
from autodiff import Tensor

from .first_order import check_betas, options_of
from .optimizer import Group, Optimizer, Params


class _OneByOne(Optimizer):
    """A subclass defines `_moments` and `_update`, in ops on tensors."""

    def _moments(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shape of each moment of a parameter of this shape."""
        raise NotImplementedError

    def _update(self, parameter: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        """Advance the state, and write the parameter."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure`, if given, runs first, and its result is returned."""
        loss = None if closure is None else ad.enable_grad()(closure)()
        with ad.no_grad(), ad.autocast("cpu", enabled=False):
            for group in self.param_groups:
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is None:
                        continue
                    if not (state := self.state[parameter]):
                        state |= {
                            name: parameter.new_zeros(shape) for name, shape in self._moments(parameter.shape).items()
                        }
                    self._update(parameter, -gradient if group.get("maximize") else gradient, state, group)
        return loss

    def _loaded_state(self, parameter: Tensor, saved: Any, position: int, group: Group) -> Any:
        for name, shape in self._moments(parameter.shape).items() if saved else ():
            if (found := getattr(saved.get(name), "shape", None)) != shape:
                raise ValueError(f"{self._name}: {name} of parameter {position} must have shape {shape}, got {found}")
        return super()._loaded_state(parameter, saved, position, group)

    def _check_group(self, group: Group) -> None:
        self._check_range(group, "lr", "weight_decay", "momentum")
        if any(parameter.is_complex() for parameter in group["params"]):
            raise ValueError(f"{self._name} takes no complex parameters")


class SparseAdam(_OneByOne):
    """Adam for embedding tables: a row whose gradient is all zeros keeps its values and its moments."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_betas(self, group)

    def _moments(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"exp_avg": shape, "exp_avg_sq": shape}

    def _update(self, parameter: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        count = state["step"] = state.get("step", 0) + 1
        rows = gradient.flatten(1).any(1) if gradient.ndim > 1 else gradient != 0
        gradient, (beta1, beta2) = gradient[rows], group["betas"]
        mean = state["exp_avg"][rows] = state["exp_avg"][rows].lerp(gradient, 1 - beta1)
        square = state["exp_avg_sq"][rows] = state["exp_avg_sq"][rows].lerp(gradient.square(), 1 - beta2)
        rate = float(group["lr"]) * math.sqrt(1 - beta2**count) / (1 - beta1**count)
        parameter[rows] -= rate * mean / (square.sqrt() + group["eps"])


def _root_mean_square(x: Tensor) -> float:
    return x.norm().item() / math.sqrt(max(x.numel(), 1))


class Adafactor(_OneByOne):
    """Scales g by the root of a mean of g² that a matrix keeps only by row and by column (Shazeer and Stern, 2018).

    The mean takes in a share t ** beta2_decay at step t. The step's root mean square is at most d·min(lr, 1/√t) times
    that of the parameter, which counts as at least eps[1]. eps[0] is a floor under the root.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["beta2_decay"] > 0 or group["d"] < 1 or any((eps or 0) < 0 for eps in group["eps"]):
            found = {key: group[key] for key in ("beta2_decay", "d", "eps")}
            raise ValueError(f"{self._name}: expected beta2_decay ≤ 0, d ≥ 1 and eps ≥ 0, got {found}")

    def _moments(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        if len(shape) < 2:
            return {"variance": shape}
        return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}

    def _update(self, parameter: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        squares, (floor, least_scale), lr = gradient.square(), group["eps"], float(group["lr"])
        floor = ad.finfo(parameter.dtype).eps if floor is None else floor
        count = state.setdefault("step", ad.zeros((), dtype=ad.float64)).add_(1).item()
        share = count ** group["beta2_decay"]
        if parameter.ndim < 2:
            variance = state["variance"].lerp_(squares, share)
        else:
            rows = state["row_var"].lerp_(squares.mean(-1, True), share)
            variance = (
                rows / rows.mean(-2, True).clamp(min=floor) * state["col_var"].lerp_(squares.mean(-2, True), share)
            )
        update = gradient * variance.clamp(min=floor**2).rsqrt()
        rate = max(least_scale, _root_mean_square(parameter)) * min(lr, count**-0.5)
        rate /= max(1.0, _root_mean_square(update) / group["d"])
        parameter.mul_(1 - lr * group["weight_decay"]).sub_(update, alpha=rate)


def _nearly_orthogonal(matrix: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float) -> Tensor:
    """Newton-Schulz iterations, in bfloat16, which take each singular value s to a·s + b·s³ + c·s⁵: towards 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _nearly_orthogonal(matrix.T, coefficients, steps, eps).T
    x, (a, b, c) = matrix.bfloat16(), coefficients
    x = x / x.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(_OneByOne):
    """Momentum for matrices, whose singular values are all made about 1 before each step (Jordan et al., 2024).

    The rate is scaled by √max(1, rows / columns) or, with adjust_lr_fn="match_rms_adamw", by 0.2·√max(rows, columns).
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if (choice := group["adjust_lr_fn"]) not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"{self._name}: adjust_lr_fn must be 'original' or 'match_rms_adamw', got {choice!r}")
        if shapes := [parameter.shape for parameter in group["params"] if parameter.ndim != 2]:
            raise ValueError(f"{self._name} takes matrices only, got shape {shapes[0]}: give the others to AdamW")

    def _moments(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"momentum_buffer": shape}

    def _update(self, parameter: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        velocity = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(velocity, group["momentum"]) if group["nesterov"] else velocity
        direction = _nearly_orthogonal(direction, group["ns_coefficients"], group["ns_steps"], group["eps"])
        lr, (rows, columns) = float(group["lr"]), parameter.shape
        like_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
        scale = 0.2 * math.sqrt(max(rows, columns)) if like_adamw else math.sqrt(max(1, rows / columns))
        parameter.mul_(1 - lr * group["weight_decay"]).sub_(direction.to(parameter.dtype), alpha=lr * scale)

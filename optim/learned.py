"""An optimizer that is itself learned: an LSTM turns each coordinate's gradients into its steps.

From "Learning to learn by gradient descent by gradient descent" (Andrychowicz et al., 2016).
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import autodiff as ad
from autodiff.core import Tensor, using
from autodiff.counts import require_counts
from autodiff.kernels import Formula

from .first_order import Adam
from .fused import Update
from .optimizer import Group, Optimizer, Params, copied

# Draws a problem: its parameters, and a function that computes its loss from their present values.
Task = Callable[[], tuple[Iterable[Tensor], Callable[[], Tensor]]]

_MOVE = Formula(lambda parameter, step, lr: (parameter + lr * step,), 3)


def log_and_sign(gradient: Tensor, p: float) -> Tensor:
    """Gradients (n,) of any size as inputs (n, 2) of moderate size: (ln|g| / p, sign g), or (−1, eᵖg) below e⁻ᵖ."""
    magnitude = gradient.abs().clamp(min=math.exp(-p))
    return ad.stack([magnitude.log() / p, gradient / magnitude], 1)


class LSTMRule:
    """The network behind `LSTMOptimizer`: a stack of LSTM cells, which all coordinates share. `meta_train` trains it.

    It reads `log_and_sign(gradient, preprocessing)`, or the gradient itself if `preprocessing` is None. Its output is
    multiplied by `output_scale`, and is 0 before training.
    """

    def __init__(
        self, hidden_size: int = 20, num_layers: int = 2, preprocessing: float | None = 10.0, output_scale: float = 0.1
    ) -> None:
        require_counts("LSTMRule", hidden_size=hidden_size, num_layers=num_layers)
        if not (preprocessing is None or 0 < preprocessing < math.inf) or not 0 < output_scale < math.inf:
            raise ValueError(
                f"LSTMRule: preprocessing and output_scale must be above 0, got {preprocessing} and {output_scale}"
            )
        self.hidden_size, self.num_layers = int(hidden_size), int(num_layers)
        self.preprocessing, self.output_scale = preprocessing, output_scale
        self.weights = {"output": ad.zeros(hidden_size, requires_grad=True)}
        inputs = 1 if preprocessing is None else 2
        for layer in range(num_layers):
            for name, shape in ("weight", (inputs + hidden_size, 4 * hidden_size)), ("bias", (4 * hidden_size,)):
                self.weights[f"{name}{layer}"] = ((2 * ad.rand(shape) - 1) * hidden_size**-0.5).requires_grad_()
            inputs = hidden_size

    def parameters(self) -> list[Tensor]:
        """The weights."""
        return list(self.weights.values())

    def initial_memory(self, count: int) -> list[Tensor]:
        """Each layer's output and then its cell, all zeros of (count, hidden_size)."""
        return [self.weights["output"].new_zeros(count, self.hidden_size) for _ in range(2 * self.num_layers)]

    def __call__(self, gradient: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The steps (n,) for the gradients (n,), and the new memory."""
        x = gradient[:, None] if self.preprocessing is None else log_and_sign(gradient, self.preprocessing)
        x = x.to(self.weights["output"].dtype)
        new_memory: list[Tensor] = []
        for layer, (output, cell) in enumerate(zip(memory[::2], memory[1::2], strict=True)):
            gates = ad.cat([x, output], 1) @ self.weights[f"weight{layer}"] + self.weights[f"bias{layer}"]
            admit, keep, candidate, emit = gates.chunk(4, 1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            x = emit.sigmoid() * cell.tanh()
            new_memory += x, cell
        return x @ self.weights["output"] * self.output_scale, new_memory

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and the weights, for `ad.save`."""
        return copied(vars(self))

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Any]) -> "LSTMRule":
        """The rule that a `state_dict` describes."""
        keys = {"hidden_size", "num_layers", "preprocessing", "output_scale", "weights"}
        if not isinstance(state_dict, Mapping) or state_dict.keys() != keys:
            raise ValueError(f"LSTMRule: a state_dict must be a dict of {sorted(keys)}")
        settings = copied(dict(state_dict))
        weights = settings.pop("weights")
        with using(generator=ad.Generator()):  # loading leaves the caller's random stream alone
            rule = cls(**settings)
        wanted, found = ({name: weight.shape for name, weight in each.items()} for each in (rule.weights, weights))
        if wanted != found:
            raise ValueError(f"LSTMRule: expected weights of shapes {wanted}, got {found}")
        rule.weights = {name: weights[name].requires_grad_() for name in wanted}
        return rule


class LSTMOptimizer(Optimizer):
    """θ ← θ + lr·rule(g), with a memory of 2·num_layers·hidden_size numbers for each coordinate.

    It keeps a copy of the trained `rule`, which its `state_dict` includes.
    """

    def __init__(self, params: Params, rule: LSTMRule, lr: float = 1.0, *, maximize: bool = False) -> None:
        if not isinstance(rule, LSTMRule):
            raise TypeError(f"LSTMOptimizer: rule must be an LSTMRule, got {type(rule).__name__}")
        if not rule.weights["output"].any():
            raise ValueError("LSTMOptimizer: the rule is untrained, and would take no steps; see optim.meta_train")
        self.rule = LSTMRule.from_state_dict(rule.state_dict())
        super().__init__(params, {"lr": lr, "maximize": maximize})

    def add_param_group(self, param_group: Group) -> None:
        """Add a dict of "params" and of the options that differ from the defaults."""
        super().add_param_group(param_group)
        # A step that finds its memory in place changes only tensors, so `ad.compile` can replay it.
        for parameter in param_group["params"]:
            if parameter.requires_grad:
                self._memory(parameter)

    def _memory(self, parameter: Tensor) -> list[Tensor]:
        if not self.state[parameter]:
            self.state[parameter]["memory"] = self.rule.initial_memory(parameter.numel())
        return self.state[parameter]["memory"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure`, if given, runs first, and its result is returned."""
        loss = None if closure is None else ad.enable_grad()(closure)()
        moving = [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        for parameter, _ in moving:
            self._check_memory(parameter, self.state.get(parameter))
        with ad.no_grad():
            for parameter, group in moving:
                gradient, memory = parameter.grad.flatten(), self._memory(parameter)
                step, new_memory = self.rule(-gradient if group["maximize"] else gradient, memory)
                step = step.reshape(parameter.shape).to(parameter.dtype)
                Update(_MOVE, [parameter], [step], (float(group["lr"]),), group, []).run()
                for old, new in zip(memory, new_memory, strict=True):
                    old.copy_(new)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A copy of "state" and "param_groups", as for any optimizer, and of the "rule"."""
        return super().state_dict() | {"rule": self.rule.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take options, memories and the rule from a `state_dict`. One that does not fit raises and changes nothing."""
        if not isinstance(state_dict, Mapping) or "rule" not in state_dict:
            raise ValueError(f'{self._name}: the state_dict lacks a "rule"; is it another optimizer\'s?')
        before, self.rule = self.rule, LSTMRule.from_state_dict(state_dict["rule"])
        try:
            super().load_state_dict(state_dict)
        except BaseException:
            self.rule = before
            raise

    def _loaded_state(self, parameter: Tensor, saved: Any, position: int, group: Group) -> Any:
        self._check_memory(parameter, saved)
        return copied(saved)  # the memory has the rule's precision, not the parameter's

    def _check_memory(self, parameter: Tensor, state: Any) -> None:
        wanted = [(parameter.numel(), self.rule.hidden_size)] * (2 * self.rule.num_layers)
        if state and (found := [part.shape for part in state.get("memory", ())]) != wanted:
            raise ValueError(
                f"{self._name}: a parameter of shape {parameter.shape} needs a memory of shapes {wanted}, got {found}"
            )

    def _check_group(self, group: Group) -> None:
        self._check_range(group, "lr")
        if any(parameter.is_complex() for parameter in group["params"]):
            raise TypeError(f"{self._name} takes real parameters only")


def _loss_and_gradient(loss: Callable[[], Tensor], parameters: list[Tensor]) -> tuple[float, Tensor]:
    value = loss()
    gradients = ad.autograd.grad(value, parameters, materialize_grads=True)
    return value.item(), ad.cat([gradient.flatten() for gradient in gradients])


def _episode(rule: LSTMRule, task: Task, steps: int, unroll: int, optimizer: Optimizer) -> float:
    """Optimize one problem, teaching the rule after each `unroll` steps. Returns the mean loss on the way."""
    given, loss = task()
    parameters = [parameter for parameter in dict.fromkeys(given) if parameter.requires_grad]
    if not parameters or any(not parameter.is_leaf or parameter.is_complex() for parameter in parameters):
        raise ValueError("meta_train: the task must give real leaf tensors, at least one of which requires a gradient")
    sizes = [parameter.numel() for parameter in parameters]
    memory, total = rule.initial_memory(sum(sizes)), 0.0
    _, gradient = _loss_and_gradient(loss, parameters)
    for start in range(0, steps, unroll):
        moved: Any = 0
        objective: Any = 0
        for number in range(start, min(start + unroll, steps)):
            step, memory = rule(gradient, memory)
            with ad.no_grad():
                for parameter, part in zip(parameters, step.split(sizes), strict=True):
                    parameter += part.reshape(parameter.shape)
            value, gradient = _loss_and_gradient(loss, parameters)
            if not math.isfinite(value) or not gradient.isfinite().all():
                raise FloatingPointError(
                    f"meta_train: the loss ({value}) or its gradient diverged at step {number + 1}"
                )
            # By the chain rule this term has the loss's gradient in the rule's weights. So the problem needs no
            # graph through its parameters, and may be any model.
            moved = moved + step
            objective, total = objective + (gradient * moved).sum(), total + value
        optimizer.zero_grad()
        objective.backward()
        optimizer.step()
        memory = [part.detach() for part in memory]
    return total / steps


def meta_train(
    rule: LSTMRule,
    task: Task,
    episodes: int,
    steps: int = 100,
    unroll: int = 20,
    optimizer: Optimizer | None = None,
) -> list[float]:
    """Train `rule` to minimise the sum of a problem's losses over `steps` steps. Returns each episode's mean loss.

    `task()` draws a new problem for each episode, as `(parameters, loss)`, where `loss()` computes the loss. The run is
    differentiated `unroll` steps at a time, taking the gradients that the rule reads as constants. `optimizer` updates
    `rule.parameters()`, and defaults to Adam with a rate of 0.01.
    """
    require_counts("meta_train", episodes=episodes, steps=steps, unroll=unroll)
    optimizer = optimizer or Adam(rule.parameters(), lr=0.01)
    if not set(rule.parameters()) & {parameter for group in optimizer.param_groups for parameter in group["params"]}:
        raise ValueError("meta_train: the optimizer must hold rule.parameters()")
    with ad.enable_grad():
        return [_episode(rule, task, steps, unroll, optimizer) for _ in range(episodes)]

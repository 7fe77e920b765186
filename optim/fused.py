"""Optimizers whose update is one elementwise formula, run in one pass over the parameters of a group.

A step has two halves. `advance` counts it and works out its numbers, in Python. `Update.run` applies the formula.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autodiff import kernels
from autodiff.core.modes import enable_grad
from autodiff.core.storage import writable
from autodiff.core.tensor import Tensor, wrap
from autodiff.kernels.buffers import physical_order
from autodiff.kernels.formula import Formula
from autodiff.ops.selection import where
from optim.optimizer import Group, Optimizer

# Half precision is left out: its subnormal numbers are large enough to matter.
_SMALLEST_NORMAL = {np.dtype(kind): float(np.finfo(kind).smallest_normal) for kind in "fdFD"}


class Rule(NamedTuple):
    """A formula of (parameter, *moments, gradient, *numbers), and the keys of its moments in `state`."""

    formula: Formula
    moments: tuple[str, ...]


def rule(function: Callable, moments: list[str], numbers: int, maximize: bool, decay: bool) -> Rule:
    """The rule for `function(parameter, gradient, state, *numbers)`, which updates `state` and gives the parameter.

    The formula takes two more numbers after those: the weight decay, and the size below which a moment becomes 0.
    """

    def formula(parameter: Any, *inputs: Any) -> tuple:
        state = dict(zip(moments, inputs, strict=False))
        gradient, *own, weight_decay, smallest = inputs[len(moments) :]
        gradient = -gradient if maximize else gradient
        gradient = gradient + weight_decay * parameter if decay else gradient
        parameter = function(parameter, gradient, state, *own)
        # Arithmetic on subnormal numbers is many times slower on most processors.
        return parameter, *[where(abs(moment) < smallest, 0, moment) for moment in state.values()]

    return Rule(Formula(formula, len(moments) + numbers + 4), tuple(moments))


class Update(NamedTuple):
    """One pass of a formula. `written` lists each parameter followed by its moments."""

    formula: Formula
    written: list[Tensor]
    gradients: list[Tensor]
    numbers: tuple[float, ...]

    def run(self) -> None:
        """Overwrite the parameters and their moments."""
        arrays = [writable(tensor, "an optimizer step") for tensor in self.written]
        width = len(arrays) // len(self.gradients)
        rows = [
            [*arrays[i * width : (i + 1) * width], np.asarray(gradient._values("an optimizer step"))]
            for i, gradient in enumerate(self.gradients)
        ]
        if arrays[0].dtype.kind == "c":
            rows = [[part(array) for array in row] for row in rows for part in (np.real, np.imag)]
        kernels.update(self.formula, rows, self.numbers)


class FusedOptimizer(Optimizer):
    """An optimizer that is given by `_rule` and `_numbers`."""

    def _rule(self, group: Group) -> Rule:
        """The rule for a group's present options."""
        raise NotImplementedError

    def _numbers(self, group: Group, count: float) -> tuple[float, ...]:
        """What the rule's function takes at step `count`, the first being 1."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure`, if given, runs first, and its result is returned."""
        loss = None if closure is None else enable_grad()(closure)()
        for update in self.advance():
            update.run()
        return loss

    def advance(self) -> list[Update]:
        """Count a step for each parameter that has a gradient, and return the updates that then complete it."""
        updates = []
        for group in self.param_groups:
            formula, moments = self._rule(group)
            batches: dict[tuple, Update] = {}
            for parameter in group["params"]:
                if parameter._grad is None:
                    continue
                state = self.state[parameter] if moments else {}
                key = count, dtype = self._count(state), parameter._data.dtype
                if key not in batches:
                    shared = float(group["weight_decay"]), _SMALLEST_NORMAL.get(dtype, 0.0)
                    batches[key] = Update(formula, [], [], self._numbers(group, count) + shared)
                _, written, gradients, _ = batches[key]
                written.append(parameter)
                gradients.append(parameter._grad)
                for name in moments:
                    if state.get(name) is None:
                        state[name] = self._new_moment(parameter, group)
                    written.append(state[name])
            updates += batches.values()
        return updates

    def _count(self, state: dict) -> float:
        """Add one to a parameter's count of steps, and return it."""
        if "step" not in state:
            state["step"] = wrap(np.float64(0))
        count = writable(state["step"], "an optimizer step")
        count += 1
        return float(count)

    def _new_moment(self, parameter: Tensor, group: Group) -> Tensor:
        array = parameter._data
        return wrap(kernels.zeros(array.shape, array.dtype, physical_order(array.shape, array.strides)))

    def _check_group(self, group: Group) -> None:
        self._check_range(group, "lr", "weight_decay")
        if group["differentiable"]:
            raise ValueError(f"{self._name}: differentiable=True is not supported; write the update with ad.grad")

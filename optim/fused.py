"""Optimizers whose update is one elementwise formula, run in one pass over the parameters of a group.

A step has two halves. `advance` counts it and works out its numbers, in Python. `Update.run` applies the formula.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autodiff import dtypes, kernels, marks
from autodiff.conventions import pytorch
from autodiff.core import Tensor, all_writable, array_op, mode, wrap, writable
from autodiff.extending import refuse_overrides
from autodiff.grad_mode import enable_grad
from autodiff.kernels import Formula, physical_order
from autodiff.ops import effects
from autodiff.ops.pointwise.conditional import where
from autodiff.trees import leaves

from .optimizer import Group, Optimizer

marks.library(__file__, trusted=True)

_ONE = np.float64(1)


@functools.cache
def _smallest_normal(dtype: np.dtype) -> float:
    """That of the moments of a parameter of this dtype."""
    return dtypes.float_info(dtypes.FALLBACK[dtype]).smallest_normal if dtype in dtypes.INEXACT else 0.0


def scalar(value: float) -> Tensor:
    """A number that an optimizer keeps in `state`, such as the count of steps."""
    return wrap(np.float64(value))


def set_scalar(state: dict, name: str, value: float) -> None:
    """Give such a number a new value. It stays the same tensor."""
    if (tensor := state.get(name)) is None:
        tensor = state[name] = scalar(0)
    if tensor._storage is None and mode.journal is None:
        tensor._array = _ONE * value
    else:
        writable(tensor, "an optimizer step")[()] = value


def _rounds(parameters: list[Tensor]) -> list[list[Tensor]]:
    """Under `import torch`, a parameter is stepped as often as it is listed. One pass may write it only once."""
    if not pytorch.lenient_optimizers or len(set(parameters)) == len(parameters):
        return [parameters]
    counts = collections.Counter(parameters)
    return [[parameter for parameter in counts if counts[parameter] > done] for done in range(max(counts.values()))]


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
    numbers: Any
    group: Group
    states: list[dict]

    def run(self) -> None:
        """Overwrite the parameters and their moments."""
        arrays = all_writable(self.written, "an optimizer step")
        gradients = [gradient._array for gradient in self.gradients]
        _update(self.numbers, *gradients, *arrays, formula=self.formula, count=len(gradients))


@array_op("optimizer step")
def _update(numbers: Any, *arrays: Any, formula: Formula, count: int) -> None:
    """Run a formula on `count` gradients, which their parameters and moments follow."""
    width = len(arrays) // count - 1
    rows: list = [*zip(*[arrays[count + i :: width] for i in range(width)], arrays[:count], strict=True)]
    if arrays[0].dtype in dtypes.COMPLEX:
        rows = [[part(array) for array in row] for row in rows for part in (np.real, np.imag)]
    kernels.update(formula, rows, numbers)


class FusedOptimizer(Optimizer):
    """An optimizer that is given by `_rule` and `_numbers`. It keeps float32 moments for 16-bit parameters."""

    # The options, besides `lr` and `weight_decay`, that may be any number from 0; and those from 0 to 1.
    _nonnegative: tuple[str, ...] = ()
    _shares: tuple[str, ...] = ()
    # The entries of a parameter's state that are single numbers.
    _scalars: tuple[str, ...] = ("step",)

    def _rule(self, group: Group) -> Rule:
        """The rule for a group's present options."""
        raise NotImplementedError

    def _numbers(self, group: Group, count: Any, /) -> tuple[float, ...]:
        """What the rule's function takes, given what `_count` has returned."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure`, if given, runs first, and its result is returned."""
        refuse_overrides(self, "step", "_init_group")
        loss = None if closure is None else enable_grad()(closure)()
        recording = effects.recorder()
        for update in self._recorded(recording) if recording else self.advance():
            update.run()
        return loss

    def _recorded(self, recorder: Any) -> list[Update]:
        """`advance` for `compile`, whose replays count their steps and read the options afresh."""
        for group in self.param_groups:
            recorder.on_options(group)
            for parameter in group["params"]:
                recorder.on_gradient(parameter, assigning=False)
        updates = recorder.unwatched(self.advance)
        # Guards keep these for as long as the recording lasts, so they hold no gradients.
        batches = [update._replace(gradients=[]) for update in updates]
        for tensor in (tensor for update in updates for tensor in update.written):
            recorder.adopt(tensor)
        for state in (state for update in updates for state in update.states):
            for name in state.keys() & self._scalars:
                recorder.adopt_count(state[name])
        recorder.unwatched(functools.partial(self._guard, recorder, batches))

        def numbers(batch: Update, first: list) -> np.ndarray:
            if first:
                return np.array(first.pop(), np.float64)
            for state in batch.states:
                count = self._count(state, batch.group)
            return np.array(self._all_numbers(batch.group, count, batch.written[0]._array.dtype), np.float64)

        def afresh(batch: Update) -> Any:
            # The function may have written an option that is a tensor.
            options = leaves([value for name, value in batch.group.items() if name != "params"])
            waits = any(isinstance(value, Tensor) for value in options)
            return recorder.effect("optimizer numbers", functools.partial(numbers, batch, [batch.numbers]), waits=waits)

        return [update._replace(numbers=afresh(batch)) for update, batch in zip(updates, batches, strict=True)]

    def _guard(self, recorder: Any, batches: list[Update]) -> None:
        """Require what must stay as it is for the same updates to serve again."""
        self._guard_parameters(recorder)
        state = self.state
        recorder.require_that("{0}.state is {1}", self, state)
        recorder.require_items(state)
        for batch in batches:
            recorder.require_that("{0}({1}) is {2}", self._rule, batch.group, self._rule(batch.group))
            for entries in filter(None, batch.states):
                recorder.require_items(entries)
            for name in self._scalars:
                counts = [entries[name] for entries in batch.states if name in entries]
                for count in counts[1:]:
                    recorder.require_that("{0}._array == {1}._array", count, counts[0])

    def _all_numbers(self, group: Group, count: Any, dtype: np.dtype) -> tuple[float, ...]:
        return *self._numbers(group, count), float(group.get("weight_decay", 0)), _smallest_normal(dtype)

    def advance(self) -> list[Update]:
        """Count a step for each parameter that has a gradient, and return the updates that then complete it."""
        updates: list[Update] = []
        rules = [self._checked_rule(group) for group in self.param_groups]
        passes = [
            (group, found, part)
            for group, found in zip(self.param_groups, rules, strict=True)
            for part in _rounds(group["params"])
        ]
        for group, (formula, moments), parameters in passes:
            batches: dict[tuple, Update] = {}
            latest = None
            for parameter in parameters:
                if parameter._grad is None:
                    continue
                state = self.state[parameter] if moments else {}
                key = count, dtype = self._count(state, group), parameter._array.dtype
                if key != latest:
                    if key not in batches:
                        batches[key] = Update(formula, [], [], self._all_numbers(group, count, dtype), group, [])
                    _, written, gradients, _, _, states = batches[latest := key]
                    wide = self._state_dtype(dtype)
                states.append(state)
                written.append(parameter)
                gradients.append(parameter._grad)
                for name in moments:
                    if (moment := state.get(name)) is None:
                        moment = state[name] = self._new_moment(parameter, name, group)
                    elif moment._array.dtype is not wide or type(moment._array) is not type(parameter._array):
                        moment = state[name] = moment.to(parameter.device, wide)  # the model may be cast or moved
                    written.append(moment)
            updates += batches.values()
        return updates

    def _checked_rule(self, group: Group) -> Rule:
        """A group's rule, once all that it will write is known to be writable and of the parameter's shape."""
        found, states = self._rule(group), self.state
        for parameter in group["params"]:
            if parameter._grad is None:
                continue
            array, state = parameter._array, states.get(parameter)
            if not array.flags.writeable:
                writable(parameter, "an optimizer step")  # raises, unless this is a NumPy scalar
            shape = array.shape
            if parameter._grad._array.shape != shape:
                raise self._misfit(parameter, "gradient", parameter._grad)
            for name in found.moments:
                if state and (moment := state.get(name)) is not None and moment._array.shape != shape:
                    raise self._misfit(parameter, name, moment)
        return found

    def _misfit(self, parameter: Tensor, name: str, other: Tensor) -> ValueError:
        return ValueError(
            f"{self._name}: a parameter has shape {parameter.shape}, but its {name} has shape {other.shape}; "
            "after resizing a parameter, delete optimizer.state[parameter]"
        )

    def _count(self, state: dict, group: Group) -> Any:
        """Add one to a parameter's count of steps, and return it. Parameters with equal results share a pass."""
        count = 1.0 if (step := state.get("step")) is None else float(step._array) + 1
        set_scalar(state, "step", count)
        return count

    def _state_dtype(self, dtype: np.dtype) -> np.dtype:
        return dtypes.FALLBACK[dtype]

    def _new_moment(self, parameter: Tensor, name: str, group: Group) -> Tensor:
        return self._filled(parameter, 0)

    def _filled(self, parameter: Tensor, value: float) -> Tensor:
        array, dtype = parameter._array, self._state_dtype(parameter.dtype)
        moment = kernels.zeros(array.shape, dtype, physical_order(array.shape, array.strides), like=array)
        if value:
            moment.fill(complex(value, value) if parameter.is_complex() else value)
        return wrap(moment)

    def _loaded_state(self, parameter: Tensor, saved: Any, position: int, group: Group) -> Any:
        state = super()._loaded_state(parameter, saved, position, group)
        if not state:
            return state
        if not isinstance(state, dict):
            raise ValueError(f"{self._name}: the state of parameter {position} must be a dict")
        for name in () if pytorch.lenient_optimizers else self._rule(group).moments:
            shape = getattr(state.get(name), "shape", None)
            if name not in state or (state[name] is not None and shape != parameter.shape):
                found = f"has shape {shape}" if name in state else "is missing"
                raise ValueError(f"{self._name}: {name} of parameter {position}, of shape {parameter.shape}, {found}")
        return state | {name: scalar(float(saved[name])) for name in state.keys() & self._scalars}

    def _check_group(self, group: Group) -> None:
        self._check_range(group, "lr", "weight_decay", *self._nonnegative)
        self._check_range(group, *self._shares, most=1)
        if group.get("differentiable"):
            raise ValueError(f"{self._name}: differentiable=True is not supported; write the update with ad.grad")

"""The base class of every optimizer: parameter groups, state, and saving both."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from autodiff import dtypes, kernels, marks
from autodiff.coercion import to_array
from autodiff.conventions import pytorch
from autodiff.core import Tensor, wrap
from autodiff.devices import Device
from autodiff.grad_mode import no_grad
from autodiff.ops import effects
from autodiff.trees import map_leaves

from .hooks import ClassName, Hooked

marks.library(__file__, trusted=True)

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]
ParamsT = Params


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


# The default of an option that every group must give.
required: Any = _Required()


def copied(tree: Any, dtype: np.dtype | None = None, device: Device = None) -> Any:
    """Nested containers with a fresh tensor for each tensor or array, cast to `dtype` if it is of that kind.

    The copies are on `device`, by default where their originals are.
    """

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            return leaf.item()
        if not isinstance(leaf, Tensor | np.ndarray):
            return leaf
        values = leaf._values("copying state") if isinstance(leaf, Tensor) else leaf
        wanted = dtype if dtype is not None and dtypes.CATEGORY.get(values.dtype) == dtypes.CATEGORY[dtype] else None
        if kernels.is_on_gpu(values):
            return wrap(kernels.copy(values, wanted)).to(device)
        return wrap(to_array(values, wanted)).to(device)

    return map_leaves(copy, tree)


def is_number(value: Any) -> bool:
    """Whether `value` is a real number, or a tensor that holds one."""
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float | np.number)


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """Drop each gradient, or fill it with zeros where it lies, so that a buffer of which it is a view follows it."""
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            with no_grad():
                parameter.grad.detach_().zero_()


def set_contents(table: dict, items: dict) -> None:
    """Make a dict hold exactly these items, for all who refer to it."""
    table.clear()
    table.update(items)


class Optimizer(Hooked):
    """Holds parameters in `param_groups`, each a dict of "params" and options, and a dict for each in `state`.

    A subclass passes its default options to `__init__` and defines `step`. `params` is an iterable of tensors, of
    (name, tensor) pairs, or of groups.
    """

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor | Mapping) or (isinstance(params, set) and not pytorch.lenient_optimizers):
            raise TypeError(f"{self._name}: params must be a list of tensors or of dicts, got {type(params).__name__}")
        self.defaults = defaults
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self.param_groups: list[Group] = []
        given: list = list(params)
        if not given:
            raise ValueError(f"{self._name} got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    _name = ClassName()

    def add_param_group(self, param_group: Group) -> None:
        """Add a dict of "params" and of the options that differ from the defaults. A repeated tensor counts once."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError(f'{self._name}: a parameter group must be a dict with the key "params"')
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError(f"{self._name}: params must keep their order from run to run, which a set does not")
        taken = {id(parameter) for group in self.param_groups for parameter in group["params"]}
        names: dict[Tensor, str | None] = {}
        listed = []
        for item in [given] if isinstance(given, Tensor) else given:
            name, parameter = item if isinstance(item, tuple) else (None, item)
            if not isinstance(parameter, Tensor):
                raise TypeError(f"{self._name} can only optimize tensors, got {type(parameter).__name__}")
            if not parameter.is_leaf and not (pytorch.lenient_optimizers and parameter.retains_grad):
                raise ValueError(f"{self._name} can only optimize leaves, got the result of {parameter.grad_fn}")
            if id(parameter) in taken:
                raise ValueError(f"{self._name}: a parameter of shape {parameter.shape} is in more than one group")
            if parameter not in names or pytorch.lenient_optimizers:
                listed.append(parameter)
            names.setdefault(parameter, name)
        group = self.defaults | param_group | {"params": listed}
        if any(name is not None for name in names.values()):
            group["param_names"] = [names[parameter] for parameter in listed]
        if lacking := [key for key, value in group.items() if value is required]:
            raise ValueError(f"{self._name}: a parameter group must give the options {lacking}")
        self._check_group(group)
        # The caller's own dict becomes the group, so that later changes to it take effect.
        param_group.update(group)
        self.param_groups.append(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters once. `closure` computes the loss and its gradients; its result is returned."""
        raise NotImplementedError(f"{self._name} must define step()")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        if recording := effects.recorder():
            self._guard_parameters(recording)
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    def _guard_parameters(self, recorder: Any) -> None:
        """Let `compile` replay only while the groups hold the parameters that they hold now."""
        recorder.require_that("{0}.param_groups is {1}", self, self.param_groups)
        recorder.require_items(self.param_groups)
        for group in self.param_groups:
            recorder.require_that("{0}['params'] is {1}", group, group["params"])
            recorder.require_items(group["params"])

    def state_dict(self) -> dict[str, Any]:
        """A copy of "state" and "param_groups", in which each parameter is replaced by its position."""
        for hook in self._hooks_for("before_save"):
            hook(self)
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        positions = {parameter: position for position, parameter in reversed([*enumerate(parameters)])}
        groups = [group | {"params": [positions[p] for p in group["params"]]} for group in self.param_groups]
        state: dict = {positions[p]: self.state[p] for p in parameters if self.state.get(p)}
        # A subclass may keep state of its own under a name.
        state |= {key: value for key, value in self.state.items() if not isinstance(key, Tensor)}
        saved = {"state": state, "param_groups": groups}
        return self._through_hooks("after_save", saved if pytorch.live_state_dict else copied(saved))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take options and state from a `state_dict`. One that does not fit raises, and nothing changes.

        State goes to the parameter at the same position or, if both sides have names, to the one of the same name.
        """
        if isinstance(state_dict, Mapping) and self._hooks_for("before_load"):
            state_dict = self._through_hooks("before_load", map_leaves(lambda leaf: leaf, dict(state_dict)))
        groups, state = self._read(state_dict)
        attributes, before = dict(vars(self)), [(group, dict(group)) for group in self.param_groups]
        try:
            # The groups stay the same dicts. An override of __setstate__ may fill in what an older state lacks.
            for group, saved in zip(self.param_groups, groups, strict=True):
                set_contents(group, saved)
            self.__setstate__({"state": defaultdict(dict, state), "param_groups": self.param_groups})
            for group, (_, old) in zip(self.param_groups, before, strict=True):
                self._check_options(group)
                set_contents(group, old | group)
            for hook in self._hooks_for("after_load"):
                hook(self)
        except BaseException:
            for table, old in [(vars(self), attributes), *before]:
                set_contents(table, old)
            raise

    def _read(self, state_dict: Mapping[str, Any]) -> tuple[list[Group], dict]:
        """Copies of the saved groups and of the saved state, with this optimizer's parameters in them."""
        if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get("state"), Mapping):
            raise ValueError(f'{self._name}: a state_dict must be a dict of "state" and "param_groups"')
        saved_groups, unclaimed = state_dict.get("param_groups", ()), dict(state_dict["state"])
        sizes = [[len(group.get("params", ())) for group in groups] for groups in (self.param_groups, saved_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"{self._name} has groups of {sizes[0]} parameters, but the state_dict has {sizes[1]}")
        groups: list[Group] = []
        state: dict = {}
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            groups.append(copied(saved) | {key: group[key] for key in ("params", "param_names") if key in group})
            self._check_group(options := group | groups[-1])
            for parameter, position in zip(group["params"], self._positions(group, saved), strict=True):
                if position in unclaimed:
                    state[parameter] = self._loaded_state(parameter, unclaimed.pop(position), position, options)
        if (strays := [key for key in unclaimed if isinstance(key, int)]) and not pytorch.lenient_optimizers:
            raise ValueError(f"{self._name}: the state_dict has state for parameters {strays}, which are in no group")
        return groups, state | copied(unclaimed)

    def _positions(self, group: Group, saved: Group) -> list[int]:
        """Where each of a group's parameters is in a saved state. Renamed ones, as by a wrapper, keep their order."""
        names, saved_names = group.get("param_names", []), saved.get("param_names", [])
        known = {name for other in self.param_groups for name in other.get("param_names", ())}
        if pytorch.lenient_optimizers or not any(
            old != new and old in known for old, new in zip(saved_names, names, strict=False)
        ):
            return saved["params"]
        by_name = dict(zip(saved_names, saved["params"], strict=True))
        if len(by_name) < len(names) or by_name.keys() != set(names):
            name = next(old for old, new in zip(saved_names, names, strict=True) if old != new and old in known)
            raise ValueError(
                f"{self._name}: {name!r} has another place in the state_dict, and its group does not hold the same "
                "names, each once; make the groups as they were when it was saved"
            )
        return [by_name[name] for name in names]

    def _check_options(self, loaded: Group) -> None:
        # Switches may be absent, as they are from the files of older versions of PyTorch.
        needed = [key for key, default in self.defaults.items() if not isinstance(default, bool | None)]
        if (missing := [key for key in needed if key not in loaded]) and not pytorch.lenient_optimizers:
            raise ValueError(f"{self._name}: the state_dict lacks the options {missing}; is it another optimizer's?")

    def _state_dtype(self, dtype: np.dtype) -> np.dtype:
        """The dtype of the state of a parameter of this one."""
        return dtype

    def _loaded_state(self, parameter: Tensor, saved: Any, position: int, group: Group) -> Any:
        """A copy of one parameter's saved state, in its precision. A subclass raises here if that does not fit."""
        dtype = self._state_dtype(parameter.dtype) if parameter.dtype in dtypes.INEXACT else None
        if not isinstance(saved, Mapping):
            return copied(saved, dtype, parameter.device)
        return {
            key: copied(value, None, "cpu") if key == "step" else copied(value, dtype, parameter.device)
            for key, value in saved.items()
        }

    def _check_group(self, group: Group) -> None:
        """Raise if a group's options are invalid."""

    def _check_range(self, group: Mapping[str, Any], *keys: str, most: float = np.inf) -> None:
        for key in filter(group.__contains__, keys):
            if not is_number(group[key]) or not 0 <= group[key] <= most:
                raise ValueError(f"{self._name}: {key} must be a number from 0 to {most}, got {group[key]!r}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        lines = [f"{self._name} ("]
        for number, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {number}")
            lines += [f"    {key}: {group[key]}" for key in sorted(group) if key != "params"]
        return "\n".join([*lines, ")"])

"""The base class of every scheduler."""

from collections.abc import Mapping, Sequence
from typing import Any

from autodiff.conventions import pytorch
from autodiff.ops.effects import replayed

from ..hooks import ClassName
from ..optimizer import Optimizer, copied, is_number


class LRScheduler:
    """Sets the rate of each of an optimizer's groups. A subclass defines `get_lr`, from `last_epoch` and `base_lrs`.

    `last_epoch` other than -1 continues after that epoch, with an optimizer whose state has been loaded.
    """

    # The group options that the schedule writes, and the attributes that are no part of a state_dict.
    _options: tuple[str, ...] = ("lr", "initial_lr")
    _unsaved: tuple[str, ...] = ("optimizer",)
    # Whether the step under way is the one that the constructor takes.
    _is_initial = False
    # A whole number, unless `step` has been given a fraction.
    last_epoch: Any
    # Subclasses written for PyTorch warn from `get_lr` unless this is true.
    _get_lr_called_within_step = True
    _name = ClassName()

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        if last_epoch != -1 and not all("initial_lr" in group for group in optimizer.param_groups):
            raise KeyError(
                f"{self._name}: last_epoch={last_epoch} needs 'initial_lr' in each group: load the optimizer"
            )
        self.base_lrs: list[Any] = [
            group.setdefault("initial_lr", rate)
            for group, rate in zip(optimizer.param_groups, self._rates(), strict=True)
        ]
        self._start(last_epoch)

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{self._name} needs an Optimizer, got {type(optimizer).__name__}")
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def _start(self, last_epoch: int = -1) -> None:
        """Set the rates of the epoch after `last_epoch`."""
        self.last_epoch = last_epoch
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        try:
            self.step()
        finally:
            del self._is_initial

    def _rates(self) -> list[Any]:
        # An optimizer that chooses its own rate may have None.
        return [group["lr"] if group["lr"] is None else float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        # A group that was added after the schedule began may have no rate here, and then keeps its own.
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        self._last_lr = self._rates()

    def _for_each_group(self, name: str, value: Any) -> list:
        """An argument that is given once, or for each group."""
        groups = len(self.optimizer.param_groups)
        if isinstance(value, list | tuple) and len(value) != groups:
            raise ValueError(f"{self._name}: {name} has {len(value)} values for {groups} parameter groups")
        return list(value) if isinstance(value, list | tuple) else [value] * groups

    def _require(self, holds: bool, name: str, wanted: str, value: Any) -> None:
        if not holds:
            raise ValueError(f"{self._name}: {name} must be {wanted}, got {value!r}")

    def get_lr(self) -> list[float]:
        """Each group's rate at `last_epoch`, which has just advanced. For the rates in use, call `get_last_lr`."""
        raise NotImplementedError(f"{self._name} must define get_lr()")

    def _get_closed_form_lr(self) -> list[float]:
        """The rates at `last_epoch`, whatever epoch came before."""
        return self.get_lr()

    def get_last_lr(self) -> list[float]:
        """The rate that this scheduler last gave each group."""
        return list(self._last_lr)

    @replayed
    def step(self, epoch: float | None = None) -> None:
        """Go to the next epoch, or to the given one, and set the rates."""
        self._step_count += 1
        self._update_lr(epoch)

    def _update_lr(self, epoch: float | None = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def state_dict(self) -> dict[str, Any]:
        """A copy of the attributes, and of the optimizer's rates, so that the two can be loaded in either order."""
        state = {key: value for key, value in vars(self).items() if key not in self._unsaved and not callable(value)}
        options = [{key: group[key] for key in self._options if key in group} for group in self.optimizer.param_groups]
        return copied(state if pytorch.lenient_optimizers else state | {"_group_options": options})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. One that does not fit raises before anything changes."""
        if not pytorch.lenient_optimizers:
            self._check_state(state_dict)
        self._load(copied(dict(state_dict)))

    def _check_state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"{self._name}: a state_dict must be a dict, got {type(state).__name__}")
        for key, own in self.state_dict().items():
            if key not in state and not key.startswith("_"):
                raise ValueError(f"{self._name}: the state_dict lacks {key!r}; is it another scheduler's?")
            saved = state.get(key, own)
            self._require(is_number(saved) or not is_number(own), f"the saved {key}", "a number", saved)
        groups = len(self.optimizer.param_groups)
        saved_groups = state.get("_group_options", state.get("_last_lr", self._last_lr))
        if len(saved_groups) != groups:
            raise ValueError(f"{self._name}: the state_dict has {len(saved_groups)} parameter groups, not {groups}")
        for group, options in zip(self.optimizer.param_groups, state.get("_group_options", ()), strict=False):
            self.optimizer._check_group(group | options)

    def _load(self, state: dict[str, Any]) -> None:
        for group, options in zip(self.optimizer.param_groups, state.pop("_group_options", ()), strict=False):
            group.update(options)
        vars(self).update({key: value for key, value in state.items() if key not in self._unsaved})

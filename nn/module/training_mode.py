"""Putting a model in training or evaluation mode for the length of a block."""

import contextlib
from collections.abc import Iterator

from .base import Module

Modes = list[tuple[Module, bool]]


def modes_of(model: Module) -> Modes:
    return [(module, module.training) for module in model.modules()]


def set_modes(modes: Modes) -> None:
    """Parents come first. `train` is called because an override may do more than set the flag, as LoRA's does."""
    for module, training in modes:
        if module.training != training:
            module.train(training)
    for module, training in modes:
        module.training = training


def _is_frozen(module: Module) -> bool:
    return not module.training and {parameter.requires_grad for parameter in module.parameters()} == {False}


def frozen_modes(model: Module) -> Modes:
    """The modes in and under each module that is in evaluation mode and has parameters, of which none requires grad."""
    return [pair for module in filter(_is_frozen, model.modules()) for pair in modes_of(module)]


@contextlib.contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    """Training or evaluation mode, and afterwards each module's own again. What the user froze is left as it is."""
    before, frozen = modes_of(model), frozen_modes(model) if training else []
    try:
        model.train(training)
        set_modes(frozen)
        yield
    finally:
        set_modes(before)

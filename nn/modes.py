"""Putting a model in training or evaluation mode for the length of a block."""

import contextlib
from collections.abc import Iterator

from .blocks.branches import DenseLayer
from .blocks.residual import StochasticDepth
from .layers.activation import RReLU
from .layers.attention import MultiheadAttention
from .layers.convolution import _ConvNd
from .layers.dropouts import _Dropout
from .layers.linear import Bilinear, Embedding, Linear
from .layers.pooling_variants import _StochasticPool
from .layers.recurrent import _Recurrent
from .module import Module
from .utils.parametrizations import _SpectralNorm

# Layers that draw noise or update state in training mode. Those with weights do so under `spectral_norm`.
_MODE_DEPENDENT_LAYERS = (
    *(_Dropout, RReLU, _StochasticPool, StochasticDepth, DenseLayer, MultiheadAttention, _Recurrent),
    *(_SpectralNorm, Linear, Bilinear, Embedding, _ConvNd),
)


Modes = list[tuple[Module, bool]]


def _modes(model: Module) -> Modes:
    return [(module, module.training) for module in model.modules()]


def _set_modes(modes: Modes) -> None:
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
    return [pair for module in filter(_is_frozen, model.modules()) for pair in _modes(module)]


@contextlib.contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    """Training or evaluation mode, and afterwards each module's own again. What the user froze is left as it is."""
    before, frozen = _modes(model), frozen_modes(model) if training else []
    try:
        model.train(training)
        _set_modes(frozen)
        yield
    finally:
        _set_modes(before)


@contextlib.contextmanager
def giving_losses(model: Module, frozen: Modes) -> Iterator[None]:
    """Training mode, in which a detector returns losses, but not for `frozen`, nor for layers such as batch norm."""
    before = _modes(model)
    try:
        model.train()
        if all(module is not model for module, _ in frozen):  # a model that is frozen whole has to give them too
            _set_modes(frozen)
        for module, _ in before:
            if isinstance(module, _MODE_DEPENDENT_LAYERS) or hasattr(module, "running_mean"):
                module.training = False
        yield
    finally:
        _set_modes(before)

"""`ad.checkpoint`, where PyTorch keeps it, and its form for a sequence of layers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from autodiff.core import Tensor
from autodiff.transforms.checkpoint import checkpoint
from autodiff.transforms.checkpoint import checkpoint as _checkpoint

__all__ = ["checkpoint", "checkpoint_sequential", "detach_variable", "get_device_states", "set_device_states"]


def with_all_options(
    function: Callable,
    *args: Any,
    context_fn: None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """`ad.checkpoint`, with PyTorch's further options, which change no result."""
    if context_fn is not None:
        raise NotImplementedError("checkpoint: context_fn is not supported: enter those contexts inside the function")
    return _checkpoint(function, *args, **kwargs)


def detach_variable(inputs: tuple) -> tuple:
    """The inputs, with each tensor as a new leaf that requires grad if it did."""
    return tuple(x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in inputs)


def checkpoint_sequential(
    functions: Iterable[Callable], segments: int, input: Any, use_reentrant: bool | None = None, **options: Any
) -> Any:
    """Apply `functions` in turn, in `segments` runs of which all but the last are checkpointed."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(f"checkpoint_sequential: expected from 1 to {len(layers)} segments, got {segments}")
    size = len(layers) // segments
    for start in range(0, (last := size * (segments - 1)), size):
        input = checkpoint(functools.partial(_in_turn, layers[start : start + size]), input)
    return _in_turn(layers[last:], input)


def get_device_states(*args: Any) -> tuple[list, list]:
    """No devices and no random states: the GPU draws from the CPU's generator, which `get_rng_state` saves."""
    return [], []


def set_device_states(devices: list, states: list, *, device_type: str | None = None) -> None:
    """Restore what `get_device_states` gave, which is nothing."""


def _in_turn(layers: list[Callable], x: Any) -> Any:
    return functools.reduce(lambda value, layer: layer(value), layers, x)

"""`ad.checkpoint`, where PyTorch keeps it, and its form for a sequence of layers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from autodiff.transforms.checkpoint import checkpoint

__all__ = ["checkpoint", "checkpoint_sequential"]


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


def _in_turn(layers: list[Callable], x: Any) -> Any:
    return functools.reduce(lambda value, layer: layer(value), layers, x)

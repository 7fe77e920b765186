"""What the ops on (N, C, *spatial) tensors share."""

from collections.abc import Callable, Sequence
from typing import Any

from autodiff.core import Tensor
from autodiff.ops.shape.view_primitives import batch_all
from autodiff.trees import map_leaves


def along_channels(values: Tensor, x: Tensor) -> Tensor:
    """(C,) or (N, C) values, shaped to broadcast with (N, C, *spatial)."""
    return values.reshape(values.shape + (1,) * (x.ndim - 2))


def batch_as_samples(op: Callable, batched: Sequence[bool], inputs: Sequence[Any], **params: Any) -> Any:
    """The batching rule of an op that treats each sample along its inputs' first axis alone."""
    inputs = batch_all(batched, inputs)
    leading = inputs[0].shape[:2]
    return map_leaves(lambda y: y.unflatten(0, leading), op(*(x.flatten(0, 1) for x in inputs), **params))

"""Branches and loops as functions. They are Python's own, but under `vmap` each sample may go its own way."""

from collections.abc import Callable, Sequence
from typing import Any

from autodiff.core import Tensor
from autodiff.ops.pointwise.conditional import where
from autodiff.transforms.batching import Batch
from autodiff.trees.parameters import leaves, refill

__all__ = ["cond", "while_loop"]


def _varies_by_sample(flag: Any) -> bool:
    trace = flag._trace if isinstance(flag, Tensor) else None
    return trace is not None and (isinstance(trace.level, Batch) or _varies_by_sample(trace.value))


def _chosen(flag: Tensor, first: Any, second: Any) -> Any:
    flag = flag.reshape(()).bool()
    return refill(first, [where(flag, *pair) for pair in zip(leaves(first), leaves(second), strict=True)])


def cond(pred: Any, true_fn: Callable, false_fn: Callable, operands: Sequence[Any] = ()) -> Any:
    """`true_fn(*operands)` if `pred` holds, else `false_fn(*operands)`. Where `pred` varies under `vmap`, both run."""
    if _varies_by_sample(pred):
        return _chosen(pred, true_fn(*operands), false_fn(*operands))
    return (true_fn if pred else false_fn)(*operands)


def while_loop(cond_fn: Callable, body_fn: Callable, carried_inputs: Sequence[Any]) -> tuple:
    """Replace the values by `body_fn(*values)` while `cond_fn(*values)` holds, and return the last ones."""
    values = tuple(carried_inputs)
    while True:
        flag = cond_fn(*values)
        varies = _varies_by_sample(flag)
        if not (flag._innermost().any() if varies else flag):
            return values
        following = body_fn(*values)
        following = (following,) if isinstance(following, Tensor) else tuple(following)
        values = _chosen(flag, following, values) if varies else following

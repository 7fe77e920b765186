"""The dispatcher: the one route of an op through the handlers.

An op on plain tensors skips it while no handler intercepts, since it would only end in `op.apply`.
"""

from collections.abc import Sequence
from typing import Any

from autodiff.core.handlers import through_handlers
from autodiff.core.modes import mode
from autodiff.core.storage import link, refresh
from autodiff.core.tape import Op
from autodiff.core.tensor import Tensor


def dispatch(op: Any, inputs: Sequence[Any], params: dict) -> Any:
    """Run an op: handlers convert its inputs, and then it goes to the highest level among them, or else is applied."""
    handlers = mode.intercepting
    if handlers and not (op.view or op.writes):
        for handler in reversed(handlers):
            inputs = handler.convert(op, inputs)
    level = None
    for x in inputs:
        if isinstance(x, Tensor) and (storage := x._storage) is not None:
            if storage.deferred and (result := storage.extend(x, op, inputs, params)) is not None:  # type: ignore[attr-defined]
                return result
            refresh(x)
            if x._trace is not None and (level is None or x._trace.level.rank > level.rank):
                level = x._trace.level
    if level is None:
        return through_handlers("apply", _apply, op, inputs, params) if handlers else op.apply(inputs, params)
    if op.writes:  # levels know only ops that change nothing
        return op.composite(*inputs, **params)
    result = level.process(op, inputs, params)
    if op.view:
        link(result, inputs[0], op, params)
    return result


def _apply(op: Op, inputs: Sequence[Any], params: dict) -> Any:
    return op.apply(inputs, params)

"""PyTorch's assertions, which libraries call so that its tracers see them. Here they simply check."""

from collections.abc import Callable
from functools import partial
from typing import Any

from autodiff.core import Tensor, refresh
from autodiff.core.handlers import array_op
from autodiff.ops.effects import is_recording

__all__ = [
    "_assert", "_assert_async", "_assert_scalar", "_check", "_check_index", "_check_is_size", "_check_not_implemented",
    "_check_tensor_all", "_check_tensor_all_with", "_check_type", "_check_value", "_check_with",
]  # fmt: skip
Message = str | Callable[[], Any] | None


@array_op("an assertion")
def _check_array(cond: Any, *, error_type: type[Exception], message: Message) -> tuple:
    _check_with(error_type, cond, message)
    return ()


def _check_with(error_type: type[Exception], cond: Any, message: Message = None) -> None:
    """Raise `error_type` unless `cond` holds. A `message` that is a function is called only then."""
    if isinstance(cond, Tensor) and cond._trace is None and not callable(message) and is_recording():
        refresh(cond)
        _check_array(cond._array, error_type=error_type, message=message)  # which a replay makes too
    elif not cond:
        raise error_type(str(message() if callable(message) else message or "a check has failed"))


def _check_tensor_all_with(error_type: type[Exception], cond: Tensor, message: Message = None) -> None:
    """Raise `error_type` unless every element of `cond` is true."""
    _check_with(error_type, cond.all(), message)


def _assert(condition: Any, message: str) -> None:
    """`assert`, which `python -O` does not remove."""
    _check_with(AssertionError, condition, message)


def _assert_async(input: Any, assert_msg: str | None = None) -> None:
    """Raise RuntimeError unless a number, or a tensor's one element, is true."""
    _check_with(RuntimeError, input, assert_msg)


def _check_is_size(i: int, message: Message = None, *, max: int | None = None) -> None:
    """Raise RuntimeError unless 0 ≤ i ≤ max."""
    _check_with(RuntimeError, i >= 0 and (max is None or i <= max), message)


_assert_scalar = _assert_async
_check, _check_tensor_all = partial(_check_with, RuntimeError), partial(_check_tensor_all_with, RuntimeError)
_check_index, _check_value = partial(_check_with, IndexError), partial(_check_with, ValueError)
_check_type, _check_not_implemented = partial(_check_with, TypeError), partial(_check_with, NotImplementedError)

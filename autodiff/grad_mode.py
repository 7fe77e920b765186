"""Switching the tape off and on for a block, a function or a generator."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast, overload

from autodiff.blocks import Block, is_opening_block
from autodiff.core import mode

_Function = TypeVar("_Function", bound=Callable)


class _GradMode(Block):
    """A context manager, and a decorator of functions and generators with or without parentheses."""

    state = mode

    @overload
    def __new__(cls, function: Callable, /) -> Any: ...
    @overload
    def __new__(cls, mode: bool = ...) -> Self: ...
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls()(args[0]) if args and callable(args[0]) else super().__new__(cls)

    def _run(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        before, mode.grad = mode.grad, self.values["grad"]
        try:
            return function(*args, **kwargs)
        finally:
            mode.grad = before

    def __call__(self, function: _Function) -> _Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._run(function, *args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            # The mode holds while the generator runs, and not while its consumer does.
            generator, sent = function(*args, **kwargs), None
            try:
                while True:
                    sent = yield self._run(generator.send, sent)
            except StopIteration as stop:
                return stop.value
            finally:
                self._run(generator.close)

        return cast(_Function, functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call))


class no_grad(_GradMode):
    """Record nothing on this thread: `with no_grad():`, or `@no_grad()` on a function."""

    values = {"grad": False}  # noqa: RUF012 (never changed)


class enable_grad(_GradMode):
    """Record again inside `no_grad`."""

    values = {"grad": True}  # noqa: RUF012 (never changed)


class inference_mode(_GradMode):
    """The same as `no_grad`; its results are ordinary tensors."""

    def __init__(self, mode: bool = True) -> None:
        self.values = {"grad": not mode, "inference": bool(mode)}

    def _run(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)


class set_grad_enabled(_GradMode):
    """Switch recording on or off: from now on as a call, or for a block or a function."""

    def __init__(self, mode: bool) -> None:
        self.values = {"grad": bool(mode)}
        self._has_entered_on: int | None = None
        # A block does not start early, since Ctrl-C just before `__enter__` would leave the mode changed.
        if not is_opening_block(sys._getframe(1)):
            self._has_entered_on = threading.get_ident()
            super().__enter__()

    def __enter__(self) -> Self:
        if self._has_entered_on != threading.get_ident():
            return super().__enter__()
        self._has_entered_on = None
        return self

    def __call__(self, function: _Function) -> _Function:
        with self:  # takes back what the constructor set
            return super().__call__(function)


def is_grad_enabled() -> bool:
    """Whether ops on this thread are recorded."""
    return mode.grad


def is_inference_mode_enabled() -> bool:
    """Whether this thread is inside `inference_mode`."""
    return mode.inference

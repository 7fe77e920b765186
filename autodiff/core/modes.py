"""What the current thread's ops do besides computing: recording, and the modes that transforms switch on."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, Self

from autodiff.core.blocks import Block, is_opening_block


class _Mode(threading.local):
    grad = True
    # Whether every op widens float32 to float64, as inside gradcheck.
    double = False
    # Whether the default dtype is float64, as inside a NumPy function.
    numpy = False
    # The jvp, vmap and nested grad calls under way, outermost first.
    levels: tuple = ()
    # The nodes of the arguments that transforms on the ordinary tape are to differentiate for, perhaps more than once.
    differentiating: tuple = ()
    # The tensors whose memory no write may change: the tracked inputs, while a `Function` runs its `forward`.
    read_only: tuple = ()
    # While a list, each write first appends what undoes it.
    journal: list | None = None
    # What stands in for the default random generator, as while a data loader makes an item.
    generator: Any = None
    # What notes every computation, while `compile` records a function.
    recorder: Any = None
    # What looks on as ops and backward passes run, such as a profiler; innermost last. See `inspection.observer`.
    observers: tuple = ()


mode = _Mode()
# Not empty while any thread needs ops to leave their fast path. Cheaper to test than `mode`.
intercepted: list[None] = []


class using(Block):
    """Set fields of `mode` for the length of a block."""

    state = mode

    def __init__(self, **values: Any) -> None:
        self.values = values


class intercepting(using):
    """`using`, for fields that ops heed only off their fast path."""

    def __enter__(self) -> Self:
        self._begin(self.values, intercepted.pop)
        intercepted[:0] = [None]  # not a call, after which Python would look for Ctrl-C
        return self


def double_precision() -> Block:
    """Run every op in float64 or complex128, whatever its inputs are."""
    return intercepting(double=True)


def computed(name: str, function: Callable, *arrays: Any) -> Any:
    """`function(*arrays)`, for work on tensors' arrays that is no op. A recorder must see all of that too."""
    if intercepted and mode.observers:
        return mode.observers[-1].run(name, function, arrays)
    return mode.recorder.run(name, function, arrays) if intercepted and mode.recorder else function(*arrays)


class _GradMode(Block):
    """A context manager, and a decorator of functions and generators with or without parentheses."""

    state = mode

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls()(args[0]) if args and callable(args[0]) else super().__new__(cls)

    def _run(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        before, mode.grad = mode.grad, self.values["grad"]
        try:
            return function(*args, **kwargs)
        finally:
            mode.grad = before

    def __call__(self, function: Callable) -> Callable:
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

        return functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call)


class no_grad(_GradMode):
    """Record nothing on this thread: `with no_grad():`, or `@no_grad()` on a function."""

    values = {"grad": False}  # noqa: RUF012 (never changed)


class enable_grad(_GradMode):
    """Record again inside `no_grad`."""

    values = {"grad": True}  # noqa: RUF012 (never changed)


class inference_mode(_GradMode):
    """The same as `no_grad`; its results are ordinary tensors."""

    def __init__(self, mode: bool = True) -> None:
        self.values = {"grad": not mode}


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

    def __call__(self, function: Callable) -> Callable:
        with self:  # takes back what the constructor set
            return super().__call__(function)


def is_grad_enabled() -> bool:
    """Whether ops on this thread are recorded."""
    return mode.grad


def replayed(action: Callable[..., None]) -> Callable[..., None]:
    """Mark a function that changes plain Python state and takes no tensors: a compiled function calls it again."""

    @functools.wraps(action)
    def act(*args: Any, **kwargs: Any) -> None:
        if mode.recorder:
            bound = functools.partial(action, *args, **kwargs)
            mode.recorder.effect(action.__qualname__, bound, (args, kwargs), waits=True)
        else:
            action(*args, **kwargs)

    return act

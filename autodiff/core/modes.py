"""What the current thread's ops do besides computing: recording, and the modes that transforms switch on."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Self

from autodiff import dtypes
from autodiff.blocks import Block


class _Mode(threading.local):
    grad = True
    # Whether every op widens float32 to float64, as inside gradcheck.
    double = False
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


class double_precision(Block):
    """Run every op in float64 or complex128, whatever its inputs are."""

    state = mode

    def __enter__(self) -> Self:
        precision = vars(dtypes.precision)
        self._begin({"double": True}, intercepted.pop, functools.partial(precision.update, double=mode.double))
        intercepted[:0], precision["double"] = [None], True  # not calls, after which Python would look for Ctrl-C
        return self


def computed(name: str, function: Callable, *arrays: Any) -> Any:
    """`function(*arrays)`, for work on tensors' arrays that is no op. A recorder must see all of that too."""
    if intercepted and mode.observers:
        return mode.observers[-1].run(name, function, arrays)
    return mode.recorder.run(name, function, arrays) if intercepted and mode.recorder else function(*arrays)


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

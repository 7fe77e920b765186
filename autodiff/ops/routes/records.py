"""Call records: a hot call is checked once for each set of layouts and options, and then replayed natively.

A public op spends most of its time on questions whose answers follow from its arguments' shapes, dtypes and options.
So it first offers its call to `replay`, which makes a key of those (`lookup.py`). Once a key has come up often, the
call runs under a handler that hears which primitives it comes to (`listening.py`), and writes a script of what their
short routes do. The script gives the same bits, the same nodes and the same views, and Python takes any other case.
"""

import functools
import importlib
import itertools
from collections.abc import Callable
from types import EllipsisType
from typing import Any, TypeVar

from autodiff.core import anywhere, backward
from autodiff.kernels import cores, tuning
from autodiff.ops.overriding import has_missed_override

F = TypeVar("F", bound=Callable)
# `replay(function, args, kwargs)` gives the call's result, which may be None, or `...` if it has not made the call.
# It is itself None until a kernel has loaded LLVM.
replay: Any = None
_calls = itertools.count(1)


def remembered(function: F) -> F:
    """Keep records of a function's calls. It must keep to the rules for code that `compile` trusts."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if replay and (result := replay(function, args, kwargs)) is not ...:
            return result
        try:
            return function(*args, **kwargs)
        except Exception:
            if not has_missed_override(call, args, kwargs):
                raise
        return call(*args, **kwargs)

    return call  # type: ignore[return-value]


def start() -> None:
    """Load the native lookup, and the native loop of the backward pass."""
    global replay
    with cores.undisturbed():
        replay = importlib.import_module(f"{__package__}.lookup").native_replay()
        backward.native_visit = importlib.import_module(f"{__package__}.visiting").native_visit()


def _count(function: Callable, args: tuple, kwargs: dict | None) -> EllipsisType:
    """Stands in for `replay` until a program has shown that it makes many calls."""
    if not anywhere and next(_calls) % tuning.CALLS_BEFORE_RECORDS == 0:
        start()
    return ...


def _begin_counting() -> None:
    global replay
    replay = replay or _count


cores.on_first_kernel.append(_begin_counting)

"""What code tells a recording when it does more than run ops. Outside a recording, none of this changes anything."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from autodiff import trees
from autodiff.core import Handler, Node, Op, anywhere, mode
from autodiff.core.handlers import without


class Replaying(Handler):
    """A handler that records a function to replay it, and so must hear of what is no op. `compile` has one."""

    def asked(self) -> Any:
        """What `recorder` gives to code that is about to do more than run ops."""
        return self


class Timer(Handler):
    """The one kind of handler under which ops are still deferred, since it is to see what runs without it."""

    def on_deferred(self, op: Op, node: Node | None) -> Callable[[list, Callable[[], Any]], Any] | None:
        """An op is deferred, and has recorded `node`. Gives what is to call the work that begins with it, on arrays."""
        raise NotImplementedError


class Inlining(Handler):
    """A handler that wants no gradients, and sees the ops in the `forward` of a `Function` as it sees any others."""


def recorder() -> Any:
    """The `Replaying` handler on this thread's stack, or None."""
    for handler in anywhere and mode.intercepting:
        if isinstance(handler, Replaying):
            return handler.asked()
    return None


def is_recording() -> bool:
    """Whether the running function is being recorded. Libraries then keep to code that reads no tensor's values."""
    return any(isinstance(handler, Replaying) for handler in anywhere and mode.intercepting)


def assumed(read: Callable[[], Any]) -> Any:
    """`read()`, for outside state. A recording is replayed only while that stays equal."""
    value = read()
    if recording := recorder():
        recording.require_that("{0}() == {1}", read, value)
    return value


def _guard_attributes(holder: Any, names: Sequence[str]) -> None:
    if recording := recorder():
        recording.on_fields(holder, names)


trees.ON_ATTRIBUTES.append(_guard_attributes)


def as_constants(asker: str, *tensors: Any) -> contextlib.AbstractContextManager:
    """A block of ops on these tensors alone, whose results a recording takes as constants, as it would NumPy's."""
    if not (anywhere and recorder()):
        return contextlib.nullcontext()
    for tensor in tensors:
        if tensor is not None:
            tensor._values(asker)
    return without([handler for handler in mode.handlers if isinstance(handler, Replaying)], journal=None)


def forbid_replay(reason: str) -> None:
    """Make a function that is being recorded run uncompiled. `reason` goes on from "cannot be replayed:"."""
    if recording := recorder():
        recording.refuse(reason)


def effect(name: str, action: Callable[[], Any]) -> Any:
    """`action()`, now and in every replay. It gives an array of a fixed shape."""
    return recording.effect(name, action) if (recording := recorder()) else action()


def exchange(name: str, action: Callable[..., tuple], *arrays: Any) -> tuple:
    """`action(*arrays)`, exactly once for each call or replay, as when other processes wait for it."""
    return recording.exchange(name, action, arrays) if (recording := recorder()) else action(*arrays)


def replayed(action: Callable[..., None]) -> Callable[..., None]:
    """Mark a function that changes plain Python state and takes no tensors: a compiled function calls it again."""

    @functools.wraps(action)
    def act(*args: Any, **kwargs: Any) -> None:
        if recording := recorder():
            bound = functools.partial(action, *args, **kwargs)
            recording.effect(action.__qualname__, bound, (args, kwargs), waits=True)
        else:
            action(*args, **kwargs)

    return act

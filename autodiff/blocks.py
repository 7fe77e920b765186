"""`with` blocks that restore a thread's settings however they end.

Python looks for Ctrl-C as each function starts, so an `__exit__` written in Python can be stopped before its first
line. The exit here is made of native calls alone.
"""

import dis
import io
import threading
from collections.abc import Callable
from functools import partial
from operator import call
from types import FrameType
from typing import Any, Self

# The instructions with which a `with` statement takes its object: before Python 3.14, and since.
_OPENING = ("BEFORE_WITH",) if "BEFORE_WITH" in dis.opmap else ("COPY", "LOAD_SPECIAL")
_OPENING_CODES = bytes(dis.opmap[name] for name in _OPENING)


def is_opening_block(frame: FrameType) -> bool:
    """Whether a `with` statement is known to take the result of the call that `frame` is making."""
    following = frame.f_code.co_code[frame.f_lasti + 2 : frame.f_lasti + 18 : 2]
    return following.lstrip(b"\0").startswith(_OPENING_CODES)  # zeros are inline caches


class _Exits(io.RawIOBase):
    """What ends each open use of a block in one thread. It is a file for the native `__exit__`, which calls `close`."""

    closed = True  # so that dropping it calls nothing

    def __init__(self) -> None:
        self.pending: list[Callable] = []
        self.close = partial(next, map(call, iter(self.pending.pop, None)))  # type: ignore[method-assign]


class _NativeExit:
    def __get__(self, block: Any, owner: type) -> Any:
        # ExitStack looks the method up on the class.
        return (lambda block, *error: block.__exit__(*error)) if block is None else block._exits().__exit__


class Block:
    """Gives fields of the thread-local `state` other `values` for the length of a block. Threads may share one."""

    state: threading.local
    values: dict[str, Any]

    def _exits(self) -> _Exits:
        known, thread = vars(self).setdefault("_exits_by_thread", {}), threading.get_ident()
        return known.get(thread) or known.setdefault(thread, _Exits())

    def _begin(self, values: dict[str, Any], *also_at_exit: Callable[[], None]) -> Self:
        """Set `values` until the exit. What else is to run then must be native."""
        settings = vars(self.state)
        restore = partial(settings.update, {name: getattr(self.state, name) for name in values})
        actions: list[Any] = [restore, *also_at_exit]
        self._exits().pending.append(partial(any, map(call, actions)) if also_at_exit else restore)
        settings |= values  # not a call, after which Python would look for Ctrl-C
        return self

    def __enter__(self) -> Self:
        return self._begin(self.values)

    __exit__ = _NativeExit()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_exits_by_thread"}

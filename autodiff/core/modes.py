"""What the current thread's ops do besides computing."""

import threading
from typing import Any

from autodiff.blocks import Block


class _Mode(threading.local):
    grad, inference = True, False
    autocast: Any = None  # the dtype that it lowers products to, while it is on
    # The nodes of the arguments that transforms on the ordinary tape are to differentiate for, perhaps more than once.
    differentiating: tuple = ()
    # The tensors whose memory no write may change: the tracked inputs, while a `Function` runs its `forward`.
    read_only: tuple = ()
    # While a list, each write first appends what undoes it.
    journal: list | None = None
    # What stands in for the default random generator, as while a data loader makes an item.
    generator: Any = None

    def __init__(self) -> None:
        # The stack of `Handler`s, innermost last.
        self.handlers: list = []
        # Those of them that see every op. While there are none, ops on plain tensors skip the dispatcher.
        self.intercepting: list = []


mode = _Mode()
# The intercepting handlers of all threads. Hot paths ask this first, since it is faster to read than a thread-local.
anywhere: list = []


class using(Block):
    """Set fields of `mode` for the length of a block."""

    state = mode

    def __init__(self, **values: Any) -> None:
        self.values = values

"""Undoing writes, from the old values that each one leaves in `mode.journal`."""

import contextlib
from collections.abc import Iterator

import numpy as np

from autodiff.core.modes import using
from autodiff.core.tensor import Tensor
from autodiff.ops.effects import forbid_replay


@contextlib.contextmanager
def undoing_writes() -> Iterator[None]:
    """On leaving, restore every value written in place inside, running statistics and random state included."""
    journal: list[tuple[Tensor, np.ndarray]] = []
    forbid_replay("it undoes writes, as checkpoint and gradcheck do")
    try:
        with using(journal=journal):
            yield
    finally:
        undo(journal)


def undo(journal: list[tuple[Tensor, np.ndarray]]) -> None:
    """Put back the values that a journal holds."""
    for tensor, values in reversed(journal):
        if tensor._trace is None:
            tensor._array[...] = values

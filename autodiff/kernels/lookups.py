"""How an index along one axis is used, and its checks. Ops and every back end share this."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autodiff.dtypes import int64
from autodiff.kernels.arrays import DeviceArray
from autodiff.kernels.planned import in_python

_UNSIGNED = np.dtype(np.uint64)


class Lookup(NamedTuple):
    """How op `name` uses an int64 index along axis `dim`, which counts from the start.

    With `slices`, each entry names a whole slice, and the index's axes take the place of `dim`. Otherwise each entry
    names one element, and the index has the array's shape, except along `dim`.
    """

    name: str
    dim: int
    slices: bool = True
    negative: bool = False

    def picked_shape(self, shape: tuple[int, ...], index_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of what an index names in an array of `shape`."""
        return (*shape[: self.dim], *index_shape, *shape[self.dim + 1 :]) if self.slices else index_shape


def is_within(index: np.ndarray, length: int) -> bool:
    """Whether an index that is not empty is int64 and lies in [0, length)."""
    # Seen as unsigned, negative numbers are huge. On a few numbers, `argmax` takes a third of the time of `max`.
    return index.dtype is int64 and (unsigned := np.asarray(index).view(_UNSIGNED)).item(unsigned.argmax()) < length


def check_indices(
    indices: Sequence[np.ndarray], lengths: Sequence[int], name: str = "index", negative: bool = True
) -> None:
    """Raise unless each array of indices lies in [-length, length), or in [0, length) if none may be `negative`."""
    for index, length in zip(indices, lengths, strict=False):
        if isinstance(index, DeviceArray):
            if not index.lies_within(-length * negative, length):
                check_indices([index.to_host()], [length], name, negative)
        elif not index.size or is_within(index, length):
            continue
        elif not -length * negative <= index.min() <= index.max() < length:
            bad = index.max() if index.max() >= length else index.min()
            raise IndexError(f"{name}: {bad} is out of range for an axis of length {length}")


def check_lookup(index: np.ndarray, length: int, how: Lookup) -> None:
    """`check_indices`, which in a draft becomes a call of its own, so that the lookup can still be planned."""

    def check(index: np.ndarray) -> tuple:
        check_indices([index], [length], how.name, how.negative)
        return ()

    in_python("checking indices", check, index)

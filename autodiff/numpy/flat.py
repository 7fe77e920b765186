"""`x.flat` for a NumpyTensor."""

from typing import Any

import numpy as np

from autodiff.ops.tensors.numpy_tensor import overwritable


class Flat:
    """A tensor's elements in C order, to iterate over, read or write by one index."""

    def __init__(self, base: Any) -> None:
        self.base, self.index = base, 0

    def __len__(self) -> int:
        return self.base.numel()

    def __iter__(self) -> "Flat":
        return self

    def __next__(self) -> Any:
        if self.index == len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    def _positions(self, key: Any) -> Any:
        return range(len(self))[key] if type(key) is int else np.arange(len(self))[key]

    def __getitem__(self, key: Any) -> Any:
        return np.take(self.base, self._positions(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        positions, target = self._positions(key), np.atleast_1d(overwritable(self.base))
        # Too few values are repeated, and too many cut short.
        values = np.resize(np.asarray(value, like=self.base), np.shape(positions))
        target[np.unravel_index(positions, target.shape)] = values

    def copy(self) -> Any:
        """The elements as a vector."""
        return self[:]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.copy(), dtype)

    def __eq__(self, other: object) -> Any:
        return self.copy() == other

    def __ne__(self, other: object) -> Any:
        return self.copy() != other

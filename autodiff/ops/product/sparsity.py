"""Where the entries of a sparse tensor lie. A pattern never changes, so what is derived from it is kept."""

import math
import sys
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autodiff import kernels
from autodiff.errors import InputError
from autodiff.ops.effects import forbid_replay


class Rows(NamedTuple):
    """A matrix's entries in compressed rows, as `kernels.sparse_product` takes them."""

    starts: np.ndarray
    columns: np.ndarray
    order: np.ndarray | None


class Pattern:
    """The `indices`, of shape (axes, entries), of the entries in a tensor of `shape`. An index may occur twice.

    Kernels trust the indices, so the pattern owns them, and those from outside come through `checked`.
    """

    def __init__(self, indices: np.ndarray, shape: tuple[int, ...], is_coalesced: bool = False) -> None:
        self.indices = np.ascontiguousarray(indices, np.int64)
        self.indices.flags.writeable = False
        self.shape, self.size = shape, indices.shape[1]
        # Whether the indices are known to rise strictly, in the order of a dense tensor's elements.
        self.is_coalesced = is_coalesced or self.size < 2

    @classmethod
    def checked(cls, indices: Any, shape: tuple[int, ...], caller: str) -> "Pattern":
        """The pattern for a copy of a user's indices, each of which must lie within its axis."""
        indices = np.array(indices, np.int64, order="C")
        if math.prod(shape) >= 2**59 or min(shape, default=0) < 0:
            raise InputError(f"{caller}: there can be no tensor of shape {shape}")
        for dim, (line, length) in enumerate(zip(indices, shape, strict=True)):
            # As unsigned numbers, negative indices are too large.
            if line.size and line.view(np.uint64).max() >= length:
                bad = line[(line < 0) | (line >= length)][0]
                raise InputError(f"{caller}: index {bad} is out of range for dim {dim}, of size {length}")
        return cls(indices, shape)

    def positions(self) -> np.ndarray:
        """Each entry's position in the flattened dense tensor."""
        positions = np.zeros(self.size, np.int64)
        for line, length in zip(self.indices, self.shape, strict=True):
            positions *= length
            positions += line
        return positions

    def is_rising(self) -> bool:
        """Whether the indices are in fact coalesced."""
        return bool((np.diff(self.positions()) > 0).all())

    @cached_property
    def merged(self) -> tuple["Pattern", np.ndarray]:
        """The coalesced pattern, and the entry of it on which each of these falls."""
        if self.is_rising():
            return Pattern(self.indices, self.shape, True), np.arange(self.size)
        distinct, slots = np.unique(self.positions(), return_inverse=True)
        indices = np.array(np.unravel_index(distinct, self.shape)) if self.shape else self.indices[:, :1]
        return Pattern(indices, self.shape, True), slots

    def find(self, other: "Pattern") -> tuple[np.ndarray, np.ndarray]:
        """The entries of `other` that this coalesced pattern has too, and which entries of this one they are."""
        own, wanted = self.positions(), other.positions()
        places = np.searchsorted(own, wanted)
        found = np.flatnonzero(np.append(own, -1)[places] == wanted)
        return found, places[found]

    @cached_property
    def compact(self) -> np.ndarray:
        """The indices in 32 bits if they fit, which halves what a product reads of them."""
        return self.indices.astype(np.int32) if max(self.size, *self.shape) < 2**31 - 1 else self.indices

    @cached_property
    def swapped(self) -> "Pattern":
        """That of the transposed matrix, with the entries in the same order."""
        return Pattern(self.indices[::-1], self.shape[::-1])

    def _grouped(self, dim: int) -> Rows:
        keys, others = self.compact[dim], self.compact[1 - dim]
        starts, order, columns = kernels.group_by(keys, others, count=self.shape[dim])
        return Rows(starts, others, None) if (keys[1:] >= keys[:-1]).all() else Rows(starts, columns, order)

    @cached_property
    def by_rows(self) -> Rows:
        """A matrix's entries, row by row."""
        return self._grouped(0)

    @cached_property
    def by_columns(self) -> Rows:
        """`by_rows` of the transposed matrix."""
        return self._grouped(1)


def is_scipy_sparse(value: Any) -> bool:
    """Whether `value` is one of SciPy's sparse matrices or arrays. It does not import SciPy."""
    return (module := sys.modules.get("scipy.sparse")) is not None and module.issparse(value)


def scipy_entries(matrix: Any, caller: str) -> tuple[Pattern, np.ndarray]:
    """The pattern of one of SciPy's sparse matrices, and a copy of its values."""
    forbid_replay("it reads a SciPy matrix; convert that outside the function, with ad.sparse.from_scipy")
    entries = matrix.tocoo()
    return Pattern.checked(entries.coords, entries.shape, caller), np.array(entries.data)

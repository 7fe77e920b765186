"""Sparse linear maps along one axis, for `kernels.resample`, and the permutations of `kernels.shuffle`.

A stencil is hashable. It turns `size` sources into `length` targets, and `taps()` gives the sources that each target
reads, with their weights, as two (length, taps) arrays. A tap of weight 0 is not read.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from autodiff.kernels.arrays import Array

Taps = tuple[Array, Array]


def cubic_near(distance: Any, a: float = -0.75) -> Any:
    """Keys' cubic convolution kernel, at distances from 0 to 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Any, a: float = -0.75) -> Any:
    """The same at distances from 1 to 2."""
    return a * (((distance - 5) * distance + 8) * distance - 4)


def tap_weights(fraction: Any, cubic: bool) -> dict[int, Any]:
    """For a point `fraction` of the way from one pixel to the next: the weights, by offset from the first."""
    if not cubic:
        return {0: 1 - fraction, 1: fraction}
    weights = cubic_far(1 + fraction), cubic_near(fraction), cubic_near(1 - fraction), cubic_far(2 - fraction)
    return dict(enumerate(weights, -1))


class Stretch(NamedTuple):
    """Interpolation, with targets `step` sources apart. `mode` is "nearest", "nearest-exact", "linear" or "cubic"."""

    size: int
    length: int
    step: float
    mode: str
    align_corners: bool = False
    antialias: bool = False
    # Whether the weights are rounded to 15 bits, as PyTorch rounds them for uint8 images.
    fixed_point: bool = False

    def taps(self) -> Taps:
        if self.fixed_point:
            return _in_fixed_point(*self._replace(fixed_point=False).taps())
        targets = np.arange(self.length)[:, None]
        if self.antialias:
            return self._widened((targets + 0.5) * self.step)
        if self.mode.startswith("nearest"):
            # PyTorch rounds to float32 at these points, which decides the pixel where a target lies on an edge.
            half, step = 0.5 if self.mode == "nearest-exact" else 0, float(np.float32(self.step))
            places = ((targets + half) * step - half).astype(np.float32) + half
            return np.minimum(places.astype(np.int64), self.size - 1), np.ones(places.shape)
        places = targets * self.step if self.align_corners else (targets + 0.5) * self.step - 0.5
        if self.mode == "linear":
            places = targets.astype(float) if self.length == self.size else places.clip(0, self.size - 1)
        below = np.floor(places).astype(np.int64)
        weights = tap_weights(places - below, self.mode == "cubic")
        return (below + list(weights)).clip(0, self.size - 1), np.hstack(list(weights.values()))

    def _widened(self, centres: Array) -> Taps:
        """A filter as wide as the step, so that every source counts when the axis shrinks."""
        width = max(self.step, 1)
        radius = width * (2 if self.mode == "cubic" else 1)
        sources = np.floor(centres - radius + 0.5).astype(np.int64) + np.arange(math.ceil(2 * radius) + 1)
        distance = np.abs(sources + 0.5 - centres) / width
        if self.mode == "cubic":
            weights = np.where(distance < 1, cubic_near(distance, -0.5), cubic_far(distance.clip(max=2), -0.5))
        else:
            weights = (1 - distance).clip(0)
        weights *= (sources >= 0) & (sources < self.size)
        return sources, weights / weights.sum(1, keepdims=True)


def _in_fixed_point(sources: Array, weights: Array) -> Taps:
    for tap in range(1, sources.shape[1]):  # at the border, several taps read one source
        repeats = sources[:, tap] == sources[:, tap - 1]
        weights[repeats, tap] += weights[repeats, tap - 1]
        weights[repeats, tap - 1] = 0
    unit = 2.0 ** next((bits for bits in range(22) if weights.max() * 2 ** (bits + 1) + 0.5 >= 2**15), 22)
    return sources, np.trunc(weights * unit + np.copysign(0.5, weights)) / unit


class Patches(NamedTuple):
    """The contents of sliding windows, one window after another, with zeros for the padding."""

    size: int
    kernel: int
    dilation: int
    padding: int
    stride: int

    @property
    def windows(self) -> int:
        return (self.size + 2 * self.padding - self.dilation * (self.kernel - 1) - 1) // self.stride + 1

    @property
    def length(self) -> int:
        return self.windows * self.kernel

    def places(self) -> Array:
        """The (windows, kernel) positions that are read, which may be outside the axis."""
        return np.arange(self.windows)[:, None] * self.stride + np.arange(self.kernel) * self.dilation - self.padding

    def taps(self) -> Taps:
        sources = self.places().reshape(-1, 1)
        return sources, ((sources >= 0) & (sources < self.size)).astype(float)


Stencil = Stretch | Patches


def sparse_rows(stencils: tuple[Stencil, ...], transposed: bool) -> tuple[tuple[int, int], Array, Array, Array]:
    """The map of up to two axes, flattened, as a matrix in compressed sparse rows, one for each target.

    Returns its shape, where the taps of each target start, and each tap's source and weight.
    """
    outer, inner = (Stretch(1, 1, 1, "nearest"), Stretch(1, 1, 1, "nearest"), *stencils)[-2:]
    (outer_places, outer_weights), (inner_places, inner_weights) = outer.taps(), inner.taps()
    weights = outer_weights[:, None, :, None] * inner_weights[:, None]
    i, j, outer_tap, inner_tap = used = np.nonzero(weights)
    targets = i * inner.length + j
    sources = outer_places[i, outer_tap] * inner.size + inner_places[j, inner_tap]
    counts = outer.length * inner.length, outer.size * inner.size
    if transposed:
        targets, sources, counts = sources, targets, counts[::-1]
    order = np.argsort(targets, kind="stable")
    starts = np.searchsorted(targets[order], np.arange(counts[0] + 1))
    return counts, starts, sources[order], weights[used][order]


class Shuffle(NamedTuple):
    """Turns a (C, *size) sample of shape `before` into one of shape `after`.

    Both lie channels-last. Each run of prod(block) elements is read as an array of shape `block`, and its axes are
    permuted by `order`.
    """

    before: tuple[int, ...]
    after: tuple[int, ...]
    block: tuple[int, ...]
    order: tuple[int, ...]

    def places(self) -> Array:
        """Where in its run each element comes from."""
        return np.arange(math.prod(self.block)).reshape(self.block).transpose(self.order).ravel()

    def inverse(self) -> "Shuffle":
        undo = tuple(map(self.order.index, range(len(self.order))))
        return Shuffle(self.after, self.before, tuple(self.block[axis] for axis in self.order), undo)

"""Where the windows of a convolution or a pooling lie, and what an average divides by."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autodiff.errors import InputError


class Convolution(NamedTuple):
    """Each tuple has one item per spatial axis; those of `padding` are (before, after) pairs, not negative.

    `winograd` allows Winograd's method, by which an input changes the last bits of outputs whose windows lack it.
    `of_gradient` says that the source is a gradient, in which neighbours often differ by many orders of magnitude.
    """

    input_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int
    winograd: bool
    of_gradient: bool = False

    @property
    def output_size(self) -> tuple[int, ...]:
        """How many windows fit along each axis."""
        axes = zip(self.input_size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((size + sum(pads) - (taps - 1) * gap - 1) // step + 1 for size, taps, step, pads, gap in axes)


class Axis(NamedTuple):
    """A pooling's windows along an axis of `size`. Without a kernel they are adaptive: they share the axis evenly."""

    size: int
    windows: int
    kernel: int | None = None
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each window starts and stops, which may be outside the axis."""
        index = np.arange(self.windows)
        if self.kernel is None:
            return index * self.size // max(self.windows, 1), -(-(index + 1) * self.size // max(self.windows, 1))
        start = index * self.stride - self.padding
        return start, start + (self.kernel - 1) * self.dilation + 1

    def taps(self) -> tuple[np.ndarray, np.ndarray]:
        """Each window's first position inside the axis, and how many it has there, `dilation` apart."""
        start, stop = self.bounds()
        first = np.where(start < 0, start % self.dilation, start)
        return first, -((first - np.minimum(stop, self.size)) // self.dilation)

    def is_tiled(self) -> bool:
        """Whether each position lies in exactly one window."""
        first, count = self.taps()
        return self.dilation == 1 and [*first.tolist(), self.size] == [0, *(first + count).tolist()]

    def padded_taps(self) -> np.ndarray:
        """How many positions each window has inside the padded axis."""
        start, stop = self.bounds()
        return -((start - np.minimum(stop, self.size + self.padding)) // self.dilation)


class Windows(NamedTuple):
    """The windows over the 1 to 3 spatial axes of (N, C, *input_shape), giving (N, C, *output_shape)."""

    axes: tuple[Axis, ...]
    count_include_pad: bool = True
    divisor_override: int | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(axis.windows for axis in self.axes)

    def divisors(self) -> np.ndarray:
        """What the sum of each window is divided by, in `output_shape`."""
        if self.divisor_override is not None:
            return np.full(self.output_shape, self.divisor_override)
        counts = [axis.padded_taps() if self.count_include_pad else axis.taps()[1] for axis in self.axes]
        return functools.reduce(np.multiply.outer, counts)


@functools.lru_cache(maxsize=1024)
def _sliding_axis(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Axis:
    given = f"size {size}, kernel_size {kernel}, stride {stride}, padding {padding} and dilation {dilation}"
    if min(size, kernel, stride, dilation) < 1 or not 0 <= padding <= kernel // 2:
        raise InputError(f"pooling needs positive sizes, and padding from 0 to half the kernel; got {given}")
    room = size + 2 * padding - (kernel - 1) * dilation - 1
    windows = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
    # Rounding up adds no window that would start past the input.
    if ceil_mode and (windows - 1) * stride >= size + padding:
        windows -= 1
    axis = Axis(size, windows, kernel, stride, padding, dilation)
    if windows < 1:
        raise InputError(f"the pooling window is larger than the padded input, with {given}")
    if axis.taps()[1].min() < 1:
        raise InputError(f"a pooling window holds nothing but padding, with {given}")
    return axis


def sliding_windows(
    shape: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] | None = None,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Windows:
    """Windows of one size over the spatial `shape`; each sequence has an int per axis. Raises ValueError if unfit."""
    if divisor_override == 0:
        raise InputError("pooling cannot divide by a divisor_override of 0")
    settings = zip(shape, kernel, stride, padding, dilation or [1] * len(shape), strict=True)
    return Windows(tuple([_sliding_axis(*row, ceil_mode) for row in settings]), count_include_pad, divisor_override)


def adaptive_windows(shape: Sequence[int], output_shape: Sequence[int]) -> Windows:
    """Windows that turn the spatial `shape` into `output_shape`. Raises ValueError if there are none."""
    if len(shape) != len(output_shape) or min(shape) < 1 or min(output_shape) < 0:
        raise InputError(f"adaptive pooling cannot turn the sizes {tuple(shape)} into {tuple(output_shape)}")
    return Windows(tuple(map(Axis, shape, output_shape)))

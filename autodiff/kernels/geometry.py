"""Where the windows of a convolution lie. Ops and every back end share this."""

from typing import NamedTuple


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

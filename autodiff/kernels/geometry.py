"""Where the windows of a convolution lie. Ops and every back end share this."""

from typing import NamedTuple


class Convolution(NamedTuple):
    """Each tuple has one item per spatial axis; those of `padding` are (before, after) pairs, not negative.

    `winograd` allows the faster methods that carry NaN to neighbouring outputs: Winograd's, which in float32 also
    spreads rounding errors over a tile, and the joining of positions in layers with few channels.
    """

    input_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int
    winograd: bool

    @property
    def output_size(self) -> tuple[int, ...]:
        """How many windows fit along each axis."""
        axes = zip(self.input_size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((size + sum(pads) - (taps - 1) * gap - 1) // step + 1 for size, taps, step, pads, gap in axes)

"""The bins of regions: which pixels each reads along an axis, as (K, bins, taps), and with what weights."""

from typing import NamedTuple

import autodiff as ad
from autodiff import Tensor


class Taps(NamedTuple):
    """One axis of the bins. `places` count pixels along that axis, and mean something only where `inside`."""

    places: Tensor
    weights: Tensor
    inside: Tensor

    def in_table(self, origins: Tensor | int, step: Tensor | int) -> Tensor:
        """The places in a table where the axis begins at `origins`, and moves on by `step`."""
        return ad.where(self.inside, self.places, 0).long().mul(step).add(origins).masked_fill(~self.inside, -1)


def _counting(count: int, like: Tensor) -> Tensor:
    return ad.arange(count, dtype=like.dtype, device=like.device)


def _most(counts: Tensor, limit: int) -> int:
    """The largest of some counts, which may be NaN or huge, brought within [1, limit]."""
    return int(counts.nan_to_num(1).max().clamp(1, limit)) if counts.numel() else 1


def sampled_taps(start: Tensor, length: Tensor, bins: int, size: Tensor | int, samples: int) -> Taps:
    """Bilinear reads at `samples` even steps in each bin, or if that is not positive, at steps of at most a pixel.

    `start`, `length` and the map's `size` are (K, 1, 1). Reads more than a pixel outside the map count as zeros.
    """
    width = length / bins
    starts = start + _counting(bins, start)[:, None] * width
    count: Tensor | int
    wanted: Tensor | bool
    if samples > 0:
        count, numbers, wanted = samples, _counting(samples, start), True
    else:
        # Steps exceed half a pixel, so however huge a box is, only so many of its samples meet the map.
        count = width.detach().ceil()
        most = _most(count, 2 * (size if isinstance(size, int) else _most(size, 2**31)) + 4)
        skipped = ((-1 - starts) * count / width - 0.5).detach().floor().fmax(0)
        numbers = skipped + _counting(most, start)
        count, wanted = count.clamp(min=1), numbers < count
    points = starts + (numbers + 0.5) * (width / count)
    inside = (points >= -1) & (points <= size) & wanted
    points = ad.where(inside, points, 0).clamp(min=0).clamp(max=size - 1)
    below = points.detach().floor()
    beyond = (points - below) / count
    places = ad.cat([below, (below + 1).clamp(max=size - 1)], -1)
    return Taps(places, ad.cat([1 / count - beyond, beyond], -1), ad.cat([inside, inside], -1))


def whole_taps(start: Tensor, length: Tensor, bins: int, size: int) -> Taps:
    """The mean of the whole pixels, of the first `size`, that each bin touches. `start` and `length` are (K, 1, 1)."""
    edges = _counting(bins + 1, start)[:, None] * (length / bins)
    first, stop = ((start + edge).clamp(0, size) for edge in (edges[:, :-1].floor(), edges[:, 1:].ceil()))
    places = first + _counting(_most(stop - first, max(size, 1)), start)
    inside = places < stop
    return Taps(places, ad.where(inside, 1 / (stop - first), 0), inside)

"""RegNet's design space (Radosavovic et al., 2020): sample many networks of one cost, and compare their errors."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.counts import require_count, require_counts

from ..models.classification.regnet import RegNet, stage_layout
from .trials import random_stream

# Sampling gives up after this many draws in a row that add no design.
_MOST_MISSES = 50_000


class RegNetDesign(NamedTuple):
    """The numbers that make a `nn.models.RegNet`."""

    depth: int
    w_0: int
    w_a: float
    w_m: float
    group_width: int
    se_ratio: float = 0.0
    stem_width: int = 32
    in_channels: int = 3
    num_classes: int = 1000

    @property
    def stages(self) -> tuple[tuple[int, int, int], ...]:
        """Each stage's width, its number of blocks, and the channels in one of its groups."""
        return stage_layout(self.depth, self.w_0, self.w_a, self.w_m, self.group_width)

    def multiply_adds(self, image_size: int = 224) -> int:
        """For one image, without building the network. The paper calls them flops; `nn.summary` counts each twice."""
        side, channels = -(-image_size // 2), self.stem_width
        total = side**2 * 9 * self.in_channels * channels
        for width, blocks, group in self.stages:
            # The first block's first convolution comes before the stride, and its shortcut after.
            before, side = side, -(-side // 2)
            total += (before**2 + side**2) * channels * width
            total += side**2 * width * (blocks * 9 * group + (2 * blocks - 1) * width)
            total += 2 * width * (round(self.se_ratio * channels) + (blocks - 1) * round(self.se_ratio * width))
            channels = width
        return total + channels * self.num_classes

    def build(self) -> RegNet:
        """A new network."""
        return RegNet(**self._asdict())


def sample_regnets(
    count: int,
    multiply_adds: tuple[float, float],
    *,
    image_size: int = 224,
    stages: int | None = 4,
    depth: tuple[int, int] = (12, 28),
    w_0: tuple[int, int] = (8, 256),
    w_a: tuple[float, float] = (8, 256),
    w_m: tuple[float, float] = (1.5, 3),
    group_width: Sequence[int] = (8, 16, 24, 32, 48, 64),
    seed: int | None = None,
    **fixed: Any,
) -> list[RegNetDesign]:
    """`count` different networks whose cost lies in the range `multiply_adds`, with `stages` stages or any number.

    Each range is (least, most). The depth is uniform, the `w` are log-uniform with `w_0` rounded to 8s, and the group
    width is one of those listed. `fixed` gives the other fields of `RegNetDesign`.
    """
    require_counts("sample_regnets", count=count, image_size=image_size)
    for size in group_width or [0]:
        require_count("sample_regnets", "each group_width", size)
    ranges = {"multiply_adds": multiply_adds, "depth": depth, "w_0": w_0, "w_a": w_a, "w_m": w_m}
    for name, bounds in ranges.items():
        if np.shape(bounds) != (2,) or not 0 <= bounds[0] <= bounds[1] or not (bounds[0] or name == "multiply_adds"):
            raise ValueError(f"sample_regnets: {name} must be a range (least, most) of positive numbers, got {bounds}")
    rng, misses = random_stream(seed), 0
    found: dict[tuple, RegNetDesign] = {}
    while len(found) < count:
        start, slope, factor = (math.exp(rng.uniform(math.log(low), math.log(high))) for low, high in (w_0, w_a, w_m))
        blocks, group = int(rng.integers(*depth, endpoint=True)), int(rng.choice(group_width))
        design = RegNetDesign(blocks, max(round(start / 8), 1) * 8, round(slope, 2), round(factor, 2), group, **fixed)
        layout = design.stages
        is_new = layout not in found and stages in (None, len(layout))
        if is_new and multiply_adds[0] <= design.multiply_adds(image_size) <= multiply_adds[1]:
            found[layout], misses = design, 0
        elif (misses := misses + 1) == _MOST_MISSES:
            raise ValueError(
                f"sample_regnets: found only {len(found)} of {count} networks with stages={stages} and a cost in "
                f"{multiply_adds}; widen the ranges"
            )
    return list(found.values())


def error_edf(errors: Iterable[float | None]) -> tuple[np.ndarray, np.ndarray]:
    """The empirical distribution function: the distinct errors in rising order, and the share of models at or below.

    A model that failed (None or NaN) is below no error, so that the shares then end short of 1.
    """
    values = np.array(list(errors), float)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"error_edf: expected one error for each model, got shape {values.shape}")
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    return levels, counts.cumsum() / len(values)

"""Compound scaling (Tan and Le, 2019): grow depth, width and resolution together, as αᵠ, βᵠ and γᵠ."""

import itertools
import math
from typing import Any, NamedTuple

from ..models.classification.mobile.efficientnet import EfficientNet
from .space import Choice


class Scaling(NamedTuple):
    """Factors for a network's depth, its width and the side of its images. The defaults are the paper's α, β and γ."""

    depth: float = 1.2
    width: float = 1.1
    resolution: float = 1.15

    @property
    def cost(self) -> float:
        """α·β²·γ², by which the FLOPs of a convolutional network grow."""
        return self.depth * self.width**2 * self.resolution**2

    def at(self, phi: float) -> "Scaling":
        """Each factor to the power `phi`."""
        if not math.isfinite(phi) or not all(0 < factor < math.inf for factor in self):
            raise ValueError(f"Scaling: needs factors above 0 and a finite phi, got {tuple(self)} and {phi}")
        return Scaling(*(factor**phi for factor in self))


def scaling_grid(step: float = 0.05, cost: float = 2.0, tolerance: float = 0.1) -> Choice:
    """The space of each `Scaling` with factors 1, 1 + step, ... whose cost is within `tolerance` of `cost`."""
    if not (0 < step < math.inf and 1 <= cost < math.inf and 0 <= tolerance < math.inf):
        raise ValueError(f"scaling_grid: needs step > 0, cost ≥ 1 and tolerance ≥ 0, got {step}, {cost}, {tolerance}")

    def up_to(most: float) -> list[float]:
        return [round(1 + step * count, 10) for count in range(math.floor((most - 1) / step + 1e-9) + 1)]

    sides = up_to(math.sqrt(cost + tolerance))
    grid = itertools.starmap(Scaling, itertools.product(up_to(cost + tolerance), sides, sides))
    found = [scaling for scaling in grid if abs(scaling.cost - cost) <= tolerance + 1e-9]
    if not found:
        raise ValueError(f"scaling_grid: no factors in steps of {step} cost {cost} ± {tolerance}")
    return Choice(found)


_PAPERS = Scaling()


def scaled_efficientnet(
    phi: float, scaling: Scaling = _PAPERS, image_size: int = 224, **options: Any
) -> tuple[EfficientNet, int]:
    """`EfficientNet(**options)`, which is B0 by default, grown by `scaling.at(phi)`; and the side of its images."""
    factors = Scaling(*scaling).at(phi)
    model = EfficientNet(width_mult=factors.width, depth_mult=factors.depth, **options)
    return model, max(round(image_size * factors.resolution), 1)

"""What several families of classifiers are built with."""

import autodiff as ad
from autodiff import Tensor

from ...layers import Sequential


class Residual(Sequential):
    """Adds its input to what its layers make of it."""

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def round_channels(width: float, multiple: int = 8) -> int:
    """The nearest multiple, or the next one if the nearest loses more than a tenth."""
    nearest = max(int(width / multiple + 0.5), 1) * multiple
    return nearest + multiple if nearest < 0.9 * width else nearest


def random_patches(maps: Tensor, size: int, count: int) -> Tensor:
    """(count, C, size, size), each cut from a random place of a random one of `maps` (N, C, H, W)."""
    samples, _, height, width = maps.shape
    if samples == 0 or min(height, width) < size:
        raise ValueError(f"cannot cut {size}x{size} patches from maps of shape {maps.shape}; use more or larger images")
    sample, top, left = (ad.randint(n, (count, 1, 1)) for n in (samples, height - size + 1, width - size + 1))
    offsets = ad.arange(size)
    return maps.movedim(1, -1)[sample, top + offsets[:, None], left + offsets].movedim(-1, 1)

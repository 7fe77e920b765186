"""Patches of feature maps, from which the networks without gradients take their filters."""

import autodiff as ad
from autodiff import Tensor


def random_patches(maps: Tensor, size: int, count: int) -> Tensor:
    """(count, C, size, size), each cut from a random place of a random one of `maps` (N, C, H, W)."""
    samples, _, height, width = maps.shape
    if samples == 0 or min(height, width) < size:
        raise ValueError(f"cannot cut {size}x{size} patches from maps of shape {maps.shape}; use more or larger images")
    sample, top, left = (ad.randint(n, (count, 1, 1)) for n in (samples, height - size + 1, width - size + 1))
    offsets = ad.arange(size)
    return maps.movedim(1, -1)[sample, top + offsets[:, None], left + offsets].movedim(-1, 1)

"""DropBlock (Ghiasi et al., 2018): dropout of whole squares or cubes, since neighbours in a map say much the same."""

import math

import autodiff as ad
from autodiff import Tensor

from .. import functional as F
from ..functional.dropouts import check_probability
from ..layers.base import FunctionLayer

__all__ = ["DropBlock2d", "DropBlock3d", "drop_block2d", "drop_block3d"]


def _dropped(x: Tensor, rank: int, p: float, block_size: int, inplace: bool, eps: float, training: bool) -> Tensor:
    name = f"drop_block{rank}d"
    check_probability(p, name)
    if x.ndim != rank + 2:
        raise ValueError(f"{name}: expected (N, C) and {rank} spatial axes, got shape {x.shape}")
    if not training or not p:
        return x
    side = min(block_size, *x.shape[2:])
    if side % 2 == 0:
        raise ValueError(f"{name}: the side of a block must be odd, got {side} for shape {x.shape}")
    # Blocks lie wholly inside the map. If none overlapped, they would cover a share p of it.
    centres = [length - side + 1 for length in x.shape[2:]]
    rate = p * math.prod(x.shape[2:]) / (side**rank * math.prod(centres))
    seeds = (ad.rand(*x.shape[:2], *centres, device=x.device) < rate).float()
    kept = 1 - (F.max_pool2d if rank == 2 else F.max_pool3d)(F.pad(seeds, [side - 1] * (2 * rank)), side, 1)
    factors = (kept * (kept.numel() / (eps + kept.sum()))).to(x.dtype)
    return x.mul_(factors) if inplace else x * factors


def drop_block2d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6, training: bool = True
) -> Tensor:
    """Zero random squares that cover about a share `p` of (N, C, H, W), and scale the rest up to keep the mean."""
    return _dropped(input, 2, p, block_size, inplace, eps, training)


def drop_block3d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6, training: bool = True
) -> Tensor:
    """`drop_block2d` for cubes in (N, C, D, H, W)."""
    return _dropped(input, 3, p, block_size, inplace, eps, training)


class DropBlock2d(FunctionLayer, function=drop_block2d):
    """`drop_block2d` in training."""

    def __init__(self, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6) -> None:
        super().__init__()
        self.p, self.block_size, self.inplace, self.eps = p, block_size, inplace, eps

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.p, self.block_size, self.inplace, self.eps, self.training)


class DropBlock3d(DropBlock2d, function=drop_block3d):
    """`drop_block3d` in training."""

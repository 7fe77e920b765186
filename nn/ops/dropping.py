"""Dropping whole blocks of a map (Ghiasi et al., 2018), and whole branches of a network."""

import math

import autodiff as ad
from autodiff import Tensor

from .. import functional as F
from ..blocks import StochasticDepth
from ..functional.dropouts import check_probability
from ..module import Module

__all__ = ["DropBlock2d", "DropBlock3d", "Permute", "drop_block2d", "drop_block3d", "stochastic_depth"]


def _drop_block(rank: int, x: Tensor, p: float, block_size: int, inplace: bool, eps: float, training: bool) -> Tensor:
    check_probability(p, "drop_block")
    if x.ndim != rank + 2 or block_size < 1 or not (side := min(block_size, *x.shape[2:])) % 2:
        raise ValueError(f"drop_block: expected {rank + 2} axes and an odd block, got {x.shape} and {block_size}")
    if not training or not p:
        return x
    centres = [size - side + 1 for size in x.shape[2:]]
    chance = p * math.prod(x.shape[2:]) / (side**rank * math.prod(centres))
    seeds = (ad.rand(*x.shape[:2], *centres, device=x.device) < chance).to(x.dtype)
    kept = 1 - (F.max_pool2d, F.max_pool3d)[rank - 2](F.pad(seeds, [side - 1] * 2 * rank), side, 1)
    scale = kept * (kept.numel() / (eps + kept.sum(dtype=ad.float32)))
    return x.mul_(scale) if inplace else x * scale


def drop_block2d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6, training: bool = True
) -> Tensor:
    """Zero random squares of (N, C, H, W), about a share `p` in all, and scale up the rest."""
    return _drop_block(2, input, p, block_size, inplace, eps, training)


def drop_block3d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6, training: bool = True
) -> Tensor:
    """`drop_block2d` for cubes of (N, C, D, H, W)."""
    return _drop_block(3, input, p, block_size, inplace, eps, training)


def stochastic_depth(input: Tensor, p: float, mode: str, training: bool = True) -> Tensor:
    """See `StochasticDepth`."""
    return StochasticDepth(p, mode).train(training)(input)


class DropBlock2d(Module):
    """`drop_block2d` in training."""

    _rank = 2

    def __init__(self, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6) -> None:
        self.p, self.block_size, self.inplace, self.eps = p, block_size, inplace, eps

    def forward(self, input: Tensor) -> Tensor:
        return _drop_block(self._rank, input, self.p, self.block_size, self.inplace, self.eps, self.training)


class DropBlock3d(DropBlock2d):
    """`drop_block3d` in training."""

    _rank = 3


class Permute(Module):
    """A view with the axes in the order `dims`."""

    def __init__(self, dims: list[int]) -> None:
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dims)

"""Batch normalisation by the moments of all the ranks' items."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, dtypes, marks
from autodiff.core.modes import computed, mode
from autodiff.core.tape import Node
from autodiff.core.tensor import wrap
from autodiff.ops.neural.normalization import fixed_norm

from .. import ranks
from ..functional.normalization import _check_channels, _fused, _operands
from .collectives import exchanged

marks.library(__file__, trusted=True)


class _SumOverRanks:
    """The op of `summed`. Every rank uses the sum, so its gradient is a sum over the ranks as well."""

    name = "a sum over ranks"
    saves = elementwise = consumes = carries_mask = False

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        return [summed(g, node.params) if on_tensors else summed(wrap(g), node.params)._array]


def summed(x: Tensor, doing: str) -> Tensor:
    """The sum of each rank's `x`, with a gradient."""
    if x._trace is not None:
        raise RuntimeError(f"ranks cannot be {doing} inside a transform: call eval(), or use GroupNorm for batch norm")
    (total,) = exchanged(_SumOverRanks.name, lambda part: (ranks.world().sum(doing, part),), x._array)
    tracked = mode.grad and x.requires_grad
    return wrap(total, Node(_SumOverRanks(), (x._node,), (), doing, x.shape, x.dtype) if tracked else None)


def _check_count(count: np.ndarray) -> tuple:
    if count < 2:
        raise ValueError(
            f"SyncBatchNorm: training needs more than one value per channel, and all ranks together have {count:.0f}; "
            "if this is a short last batch, pass drop_last=True to the DataLoader"
        )
    return ()


def _moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and the biased variance (C,) of each channel over all ranks, in float64, and the count of values."""
    world, stand_in = ranks.world(), ranks.training.step.stand_in
    if mode.recorder:
        mode.recorder.require(lambda: ranks.training.step.stand_in == stand_in)
    axes, count = (0, *range(2, x.ndim)), x.numel() // x.shape[1]
    x = x.to(dtypes.FALLBACK[x.dtype])
    # An empty part gives zeros that are still in the graph, since its rank must join the backward pass too.
    variance, mean = ad.var_mean(x, axes, correction=0) if count else (x.sum(axes),) * 2
    own = ad.stack([ad.full_like(mean, 0 if stand_in else count, dtype=ad.float64), mean.double(), variance.double()])
    # Each rank fills one row. Pooling the rows loses none of the digits that summed squares would.
    rows = ad.stack([own if rank == world.rank else ad.zeros_like(own) for rank in range(world.size)])
    rows = summed(rows, "in a SyncBatchNorm")
    counts, means, variances = rows[:, 0].detach(), rows[:, 1], rows[:, 2]
    total = counts[:, 0].sum()
    computed("the check of the count", _check_count, total._array)
    pooled = (counts * means).sum(0) / total
    return pooled, (counts * (variances + (means - pooled).square())).sum(0) / total, total


def sync_batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """`batch_norm` in training, of (N, C, *), where the other ranks hold the rest of the batch."""
    x, weight, bias = _operands("SyncBatchNorm", input, weight, bias, eps)
    _check_channels("SyncBatchNorm", x, weight, bias, running_mean, running_var)
    mean, variance, count = _moments(x)
    if running_mean is not None:
        with ad.no_grad():
            for running, moment in (running_mean, mean), (running_var, variance * count / (count - 1)):
                running.copy_(running * (1 - momentum) + moment * momentum)
    return _fused(fixed_norm, x, weight, bias, mean.to(x.dtype), variance.to(x.dtype), None, eps=eps, activation=None)

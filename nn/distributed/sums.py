"""Sums and moments over the items of all ranks, with their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor
from autodiff.core import Node, Op, array_op, mode, wrap
from autodiff.kernels import is_on_gpu, no_gpu_form
from autodiff.ops.declare import in_fallback
from autodiff.ops.effects import assumed, exchange

from . import ranks


def exchanged(name: str, action: Callable[..., tuple], *arrays: Any) -> tuple:
    """`action(*arrays)`, which talks to the other ranks, also in each replay of a compiled function."""
    if any(map(is_on_gpu, arrays)):
        raise no_gpu_form("an exchange between ranks")
    return exchange(name, action, *arrays)


class _SumOverRanks(Op):
    """The op of `summed`. Every rank uses the sum, so its gradient is a sum over the ranks as well."""

    name = "a sum over ranks"

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        return [summed(g, *node.params) if on_tensors else summed(wrap(g), *node.params)._array]


def summed(x: Tensor, doing: str, among: Any) -> Tensor:
    """The sum of each rank's `x`, with a gradient. `among` is the ranks' `Communicator`."""
    if x._trace is not None:
        raise RuntimeError(f"ranks cannot be {doing} inside a transform: call eval(), or use GroupNorm for batch norm")
    (total,) = exchanged(_SumOverRanks.name, lambda part: (among.sum(doing, part),), x._array)
    tracked = mode.grad and x.requires_grad
    return wrap(total, Node(_SumOverRanks(), (x._node,), (), (doing, among), x.shape, x.dtype) if tracked else None)


def over_whole_batch(sums: Tensor) -> Tensor:
    """The sums over the whole batch, with their gradient, from those over this rank's part. All ranks must call it."""
    is_whole, stand_in = assumed(lambda: (ranks.training.step.items is None, ranks.training.step.stand_in))
    if is_whole or not (ranks.training.references or ranks.training.is_supervised):
        return sums
    return summed(in_fallback(sums) * (not stand_in), "adding up a loss", ranks.world()).to(sums.dtype)


@array_op("the check of the count")
def _check_count(count: np.ndarray) -> tuple:
    if count < 2:
        raise ValueError(
            f"SyncBatchNorm: training needs more than one value per channel, and all ranks together have {count:.0f}; "
            "if this is a short last batch, pass drop_last=True to the DataLoader"
        )
    return ()


def moments(x: Tensor, among: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and the biased variance (C,) of each channel `among` ranks, in float64, and the count of values."""
    stand_in = assumed(lambda: ranks.training.step.stand_in)
    axes, count = (0, *range(2, x.ndim)), x.numel() // x.shape[1]
    x = in_fallback(x)
    # An empty part gives zeros that are still in the graph, since its rank must join the backward pass too.
    variance, mean = ad.var_mean(x, axes, correction=0) if count else (x.sum(axes),) * 2
    own = ad.stack([ad.full_like(mean, 0 if stand_in else count, dtype=ad.float64), mean.double(), variance.double()])
    # Each rank fills one row. Pooling the rows loses none of the digits that summed squares would.
    rows = ad.stack([own if rank == among.rank else ad.zeros_like(own) for rank in range(among.size)])
    rows = summed(rows, "in a SyncBatchNorm", among)
    counts, means, variances = rows[:, 0].detach(), rows[:, 1], rows[:, 2]
    total = counts[:, 0].sum()
    _check_count(total._array)
    pooled = (counts * means).sum(0) / total
    return pooled, (counts * (variances + (means - pooled).square())).sum(0) / total, total

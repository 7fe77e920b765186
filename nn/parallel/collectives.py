"""What a training script needs to know of the other ranks, or to tell them. Alone, a process is rank 0 of 1."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, dtypes, marks
from autodiff.core import Operand, as_operand, wrap
from autodiff.ops.effects import forbid_replay, replayed

from ..distributed import ranks
from ..distributed.sums import exchanged
from .weighing import own_share, whole_batch_value

marks.library(__file__, trusted=True)

__all__ = ["average", "barrier", "broadcast", "gather", "get_rank", "get_world_size", "total", "weigh"]


def get_rank() -> int:
    """This process's number, from 0."""
    return world.rank if (world := ranks.world()) else 0


def get_world_size() -> int:
    """The number of processes."""
    return world.size if (world := ranks.world()) else 1


def _world() -> Any:
    if ranks.world():
        forbid_replay("it exchanges Python values with other ranks; do that outside")
    return ranks.world()


def barrier() -> None:
    """Wait until every rank has come here."""
    if world := _world():
        world.rendezvous("at a barrier")


def _packed(value: Any) -> bytes:
    ad.serialization.save_safetensors(value, file := io.BytesIO())
    return file.getvalue()


def gather(value: Any) -> list:
    """Each rank's `value`, on every rank. It may be anything that `ad.save` takes."""
    if not (world := _world()):
        return [value]
    return [ad.load(io.BytesIO(content)) for content in world.gather("gathering values", _packed(value))]


def broadcast(value: Any) -> Any:
    """The `value` of rank 0, on every rank. It may be anything that `ad.save` takes."""
    if not (world := _world()):
        return value
    content = world.broadcast("broadcasting a value", b"" if world.rank else _packed(value))
    return ad.load(io.BytesIO(content)) if world.rank else value


def _sum(value: Operand, weight: Callable[[], float] | None, doing: str) -> Tensor:
    tensor = as_operand(np.asarray(value) if isinstance(value, float) else value).detach()
    if tensor._trace is not None:
        raise RuntimeError(f"{doing} is not possible inside a transform")
    tensor = tensor if tensor.dtype in dtypes.INEXACT else tensor.double() if weight else tensor.long()
    if not (world := ranks.world()):
        return tensor.clone()

    def add(values: Any) -> tuple:
        wide = np.asarray(values, np.promote_types(dtypes.FALLBACK[values.dtype], np.int64))
        if weight:
            wide = wide * weight() if weight() else np.zeros_like(wide)  # a mean of no items is NaN
        result = world.sum(doing, wide)
        if result.size == 1:
            ranks.training.totals.append(abs(result.item()) * (world.size if weight else 1))
        return (result.astype(values.dtype),)

    return wrap(exchanged(doing, add, tensor._array)[0])


def total(value: Operand) -> Tensor:
    """The sum over the ranks of a number or a tensor of any shape, without a gradient."""
    return _sum(value, None, "adding up tensors")


def average(value: Operand) -> Tensor:
    """The mean over the whole batch, given that over this rank's part of it. It has no gradient.

    Given a loss that is not detached, it gives the whole batch's loss, be that a sum or a mean over other things.
    """
    tensor = as_operand(np.asarray(value) if isinstance(value, float) else value)
    is_loss = tensor.ndim == 0 and tensor.dtype in dtypes.FLOATING and tensor._trace is None and not tensor.is_cuda
    if is_loss and ranks.world():
        return whole_batch_value("averaging tensors", tensor)
    return _sum(value, own_share, "averaging tensors")


@replayed
def _note_weight(weight: float | str) -> None:
    ranks.training.step.weight = weight


def weigh(count: float | Tensor | str) -> None:
    """Make this rank count by `count` in the averages of this batch, such as by the tokens that its loss is a mean of.

    A DataLoader has done that with the number of items, which still holds if all counts are 0. For a loss that is a
    sum, `weigh("sum")` makes the averages sums too. The library's losses need neither; given one, the whole loss counts
    by it in place of their own denominators.
    """
    step = ranks.training.step
    if isinstance(count, str) and count == "sum":
        if _world():
            step.share = float(not step.stand_in)
        _note_weight(count)
        return
    if not 0 <= (count := float(count)) < math.inf:
        raise ValueError(f"weigh: the count must be a finite number of at least 0, got {count}")
    if world := _world():
        count = 0.0 if step.stand_in else count
        everyone = float(world.sum("weighing their batches", np.float64(count)))
        step.share = count / everyone if everyone else step.share
    _note_weight(count)

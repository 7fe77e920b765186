"""Telling the backward pass what this rank's part of a batch counts for, and refusing loops that would mislead it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...distributed import ranks
from ..collate import default_collate
from ..sharding import Shard, emptied


class _Issued(NamedTuple):
    step: ranks.Step
    # How many backward passes there had been.
    passes: int
    # The length of the batch if it gives the ranks unequal weights, and else 0.
    uneven: int


# The latest one of any loader.
_latest = _Issued(ranks.Step(), -1, 0)


def _check_same_weights(uneven: int, other: int) -> None:
    if uneven != other:
        raise RuntimeError(
            "DataLoader: this loop fetches a batch before it has used the one before, which would be given the "
            "wrong weight on each rank; use each batch first, or pass drop_last=True and a batch_size that divides by "
            "the number of ranks; if the loop only skips batches, pass shard=True"
        )


def with_weights(parts: Iterable[tuple], shard: Shard, loader: Any) -> Iterator:
    """This rank's part of each batch, given with its `Step`, which tells the backward pass what the part counts for.

    Only the latest step is known there. So unless `loader.shard` vouches for it, a loop is checked for using each part.
    """
    global _latest
    training, first, is_checked = ranks.training, ranks.training.passes, loader.shard is None
    own, runs_ahead = None, False
    for number, (part, step, _) in enumerate(parts):
        uneven = step.items if step.items % shard.size else 0
        if own and is_checked:
            if number == 1:  # `fit` and `evaluate` clear the step of a batch that they have used
                runs_ahead = training.step is own.step if training.is_supervised else training.passes == first
            is_zipped = _latest is not own and _latest.step is training.step and _latest.passes == training.passes
            if (runs_ahead or is_zipped) and (training.passes > first or training.is_supervised):
                _check_same_weights(uneven, _latest.uneven)
        training.step, step.is_sampled = step, loader._part is not None
        own = _latest = _Issued(step, training.passes, uneven)
        # Not every model takes an empty batch, so `fit` and `evaluate` keep the stand-in, and ignore its results.
        is_emptied = step.stand_in and loader.collate_fn is default_collate and not training.is_supervised
        yield emptied(part) if is_emptied else part
    training.step = ranks.Step()
    if own is None or not is_checked:
        return
    if training.passes > first or training.is_supervised:
        _check_same_weights(own.uneven if runs_ahead else 0, 0)
    elif loader._part is None:
        raise RuntimeError(
            "DataLoader: this loop got only this rank's part of each batch, yet called no backward; for whole "
            "batches put no_grad around the loop or pass shard=False, and for parts pass shard=True"
        )

"""Connectionist temporal classification: the loss for sequences whose alignment is unknown."""

import math
from collections.abc import Sequence

import autodiff as ad
from autodiff import Tensor, where
from autodiff.conventions import pytorch
from autodiff.errors import InputError
from autodiff.ops.casting import listed
from autodiff.ops.declare import accumulating, require
from autodiff.ops.neural.alignment import alignment_loss
from autodiff.ops.neural.losses import checked_labels

from .reduction import reduced

__all__ = ["ctc_loss"]

Lengths = Tensor | Sequence[int]


def _lengths(given: Lengths, name: str, count: int, most: int) -> Tensor:
    lengths = checked_labels(ad.as_tensor(given).reshape(-1), count=most + 1, name=f"ctc_loss, {name}")
    if len(lengths) != count:
        raise InputError(f"ctc_loss: {len(lengths)} {name} for {count} sequences")
    return lengths


def _padded_targets(targets: Tensor, lengths: Tensor, blank: int, classes: int) -> Tensor:
    """Labels (N, longest), with the blank after the end of each."""
    used = ad.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
    if targets.shape[:-1] != (len(lengths),) and targets.shape != (int(lengths.sum()),):
        raise InputError(f"ctc_loss: targets of shape {targets.shape} do not fit the lengths {lengths.tolist()}")
    labels = targets if targets.ndim == 1 else targets[:, : used.shape[1]][used]
    labels = checked_labels(labels, count=classes, name="ctc_loss")
    require(labels != blank, labels, "ctc_loss: a target cannot hold the blank")
    return labels.new_full(used.shape, blank).masked_scatter(used, labels)


@listed
@accumulating
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """-log of the chance of all paths through `log_probs` (T, N, C) or (T, C) that spell the target.

    `targets` are padded (N, S), or laid end to end. "mean" first divides each loss by its target's length.
    """
    if log_probs.ndim == 2:
        lengths = input_lengths, target_lengths
        return ctc_loss(log_probs[:, None], targets.reshape(1, -1), *lengths, blank, reduction, zero_infinity).sum()
    if log_probs.ndim != 3 or not 0 <= blank < log_probs.shape[2]:
        raise InputError(f"ctc_loss: expected (T, N, C) and a blank below C, got {log_probs.shape} and {blank}")
    steps, count, classes = log_probs.shape
    durations = _lengths(input_lengths, "input lengths", count, steps).to(log_probs.device)
    sizes = _lengths(target_lengths, "target lengths", count, targets.shape[-1]).to(log_probs.device)
    labels = _padded_targets(targets.to(log_probs.device), sizes, blank, classes)

    # The states are the labels, with a blank around each. A path stays, moves on, or skips a blank between two labels
    # that differ.
    states = labels.new_full((count, 2 * labels.shape[1] + 1), blank)
    states[:, 1::2] = labels
    emitted = log_probs.gather(2, states.expand(steps, -1, -1))
    (losses,) = alignment_loss(emitted, states != states.roll(2, 1), durations, 2 * sizes)
    if pytorch.ctc_after_softmax and log_probs.requires_grad:
        # This adds nothing to the loss, and exp(log_probs) to its gradient, which `log_softmax` takes out again.
        mass = where(ad.arange(steps, device=durations.device)[:, None] < durations, log_probs.exp().sum(2), 0).sum(0)
        losses = losses + where(mass.isfinite(), mass - mass.detach(), 0)
    losses = where(losses == math.inf, 0, losses) if zero_infinity else losses
    return reduced("ctc_loss", losses / sizes.clamp(min=1) if reduction == "mean" else losses, reduction)

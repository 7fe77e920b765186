"""What each term of this rank's loss counts for, in the gradient and in the value of the whole batch's loss."""

import json
from collections.abc import Sequence

import numpy as np

import autodiff as ad
from autodiff.core import OPS, Node, Tensor, wrap

from ..distributed import ranks
from ..objective.terms import Term, find_terms, terms_of, with_numbers
from ..objective.whole_batch import Part, weights_of_terms, whole_loss


def own_share() -> float:
    """This rank's weight in the mean over the present batch."""
    share = ranks.training.step.share
    return 1 / ranks.launched() if share is None else share


def _parts(doing: str, terms: list[Term], value: float = 0.0) -> list[Part]:
    """Each rank's part of the batch."""
    step = ranks.training.step
    items = None if step.items is None else step.own_items
    own = Part(own_share(), items, terms if step.weight is None else [], value)
    parts = [Part(*json.loads(content)) for content in ranks.world().gather(doing, json.dumps(own).encode())]
    return [part._replace(terms=[Term(*term) for term in part.terms]) for part in parts]


def _loss_scale(roots: Sequence[Node]) -> Tensor | float:
    """What a `GradScaler` has multiplied the loss by."""
    is_scaled = all(root.op is OPS["scale_loss"] and root.saved for root in roots)
    return wrap(roots[0].saved[1]) if roots and is_scaled else 1.0


def corrections(roots: Sequence[Node], seeds: Sequence[Tensor], syncs: bool) -> tuple[list[Node], list[Tensor]]:
    """More roots and seeds for a backward pass that counts by this rank's share. They give each term its own weight.

    The ranks meet here and not in the losses, so a loss that only some of them compute, as for a log, harms nothing.
    """
    if ranks.training.step.weight is not None:
        return [], []
    world, terms = ranks.world(), find_terms(roots, seeds, create_graph=True)

    def excesses(terms: list[Term], loss_scale: float) -> tuple:
        terms = [term._replace(scale=term.scale / (loss_scale or 1)) for term in terms]
        parts = _parts("averaging gradients" if syncs else "weighing losses under no_sync", terms)
        return tuple(np.array((x - parts[world.rank].share) * world.size) for x in weights_of_terms(parts, world.rank))

    weights = with_numbers("weighing losses", excesses, terms, _loss_scale(roots))
    with ad.enable_grad():  # a scale may be learned, and then needs the correction too
        pairs = [(x.scale * x.value, wrap(w)) for x, w in zip(terms, weights, strict=True) if x.reduction != "own"]
    return [term._node for term, _ in pairs], [weight.to(term.dtype) for term, weight in pairs]


def whole_batch_value(doing: str, value: Tensor) -> Tensor:
    """The whole batch's loss, or other mean, given this rank's."""

    def pool(terms: list[Term], own: float) -> tuple:
        rest, means = whole_loss(_parts(doing, terms, own))
        result = rest + sum(mean for mean, _ in means.values())
        ranks.training.totals.append(abs(result) * ranks.world().size)
        return (np.array(result, dtype),)

    dtype = value.dtype
    return wrap(with_numbers(doing, pool, terms_of(value), value)[0])

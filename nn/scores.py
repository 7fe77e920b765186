"""Means of the loss and the metrics over batches, which depend on neither the batch size nor the number of ranks."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

import autodiff as ad
from nn import ranks
from nn.functional.terms import Heard, Term, listening
from nn.labels import IGNORED, label_maps
from nn.metrics.base import as_array
from nn.team import Team
from nn.whole_batch import WHOLE, Part, whole_loss


def _hits(output: Any, y: Any, ignored: Collection[int]) -> tuple[int, int]:
    """How many labels (N, ...) have the highest of the scores (N, C, ...), and how many labels count."""
    output, y = output["out"] if isinstance(output, Mapping) else output, label_maps(y)
    if isinstance(output, list):
        raise ValueError('accuracy: needs one tensor of scores; for images of several sizes, use "pixel_accuracy"')
    if output.ndim < 2 or output.shape[1] < 2 or output.shape[:1] + output.shape[2:] != y.shape:
        raise ValueError(f"accuracy: needs scores (N, C, ...) and labels (N, ...), got {output.shape} and {y.shape}")
    found, labels = as_array(output.argmax(1)) if output.is_cuda else output.numpy().argmax(1), as_array(y)
    # A loss that accepts a negative label, or a 255 that is no class, has ignored it in a way of its own.
    counted = labels >= 0
    for label in ignored if output.shape[1] > IGNORED else (*ignored, IGNORED):
        counted &= labels != label
    return int(np.count_nonzero(counted & (found == labels))), int(np.count_nonzero(counted))


def accuracy(output: Any, y: Any, ignored: Collection[int] = ()) -> float:
    """The share of labels (N, ...) that have the highest of the scores (N, C, ...); NaN if no label counts.

    Labels that are `ignored` or negative count for nothing, nor does 255 unless it is a class.
    """
    hits, count = _hits(output, y, ignored)
    return hits / count if count else math.nan


def _joined(first: list[float], second: list[float]) -> list[float]:
    """Two of `Means.terms` as one. A mean of nothing may be NaN, and counts only if both are such."""
    count = first[1] + second[1]
    mean = sum(mean * own for mean, own, _ in (first, second) if own) / count if count else first[0]
    return [mean, count, first[2] + second[2]]


@dataclasses.dataclass
class Means:
    """Running means. A batch counts by its items, and those terms of a score that are means by their denominators."""

    # Of each score, less its terms.
    sums: dict[str, float]
    items: float = 0
    batches: int = 0
    # For each score and each of its terms: the term's mean, its denominator, and the items of the batches that had it.
    terms: dict[str, dict[str, list[float]]] = dataclasses.field(default_factory=dict)

    def include(self, other: "Means") -> None:
        """Add further batches."""
        self.items += other.items
        self.batches += other.batches
        for name, total in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + total
        for name, terms in other.terms.items():
            own = self.terms.setdefault(name, {})
            for key, term in terms.items():
                own[key] = _joined(own[key], term) if key in own else term

    def score(self, name: str) -> float:
        """One of the means; NaN if there was no item."""
        terms = sum(mean * items for mean, _, items in self.terms.get(name, {}).values())
        return (self.sums[name] + terms) / self.items if self.items else math.nan

    def result(self) -> dict[str, float]:
        if not self.items:
            raise ValueError("the loader gave no batches: it is empty, or an iterator that is used up")
        return {name: self.score(name) for name in self.sums}


def no_means(metrics: Iterable[str]) -> Means:
    return Means(dict.fromkeys(["loss", *metrics], 0.0))


def _without_graph(value: float, computed: list[Term]) -> list[Term]:
    """The terms of a score that cannot be followed back, as far as the losses that were computed for it show them."""
    if computed and computed[-1].value == value:
        return [computed[-1]._replace(name=WHOLE)]
    if computed and all((term.reduction, term.count) == ("mean", computed[0].count) for term in computed):
        return [computed[0]._replace(name=WHOLE, value=value)]
    return []


def _losses(heard: Heard) -> dict[str, tuple[float, list[Term]]]:
    """The value and the terms of each loss. What `weigh` was given replaces the terms."""
    values = {name: value for name, (value, _) in heard.losses.items()}
    if (weight := ranks.training.step.weight) is not None:
        reduction, count = ("sum", 1) if weight == "sum" else ("mean", weight)
        return {name: (value, [Term(WHOLE, reduction, 1, count, value)]) for name, value in values.items()}
    if any(terms for _, terms in heard.losses.values()):
        return heard.losses
    return {name: (value, _without_graph(value, heard.computed)) for name, value in values.items()}


def _metric(metric: Callable, output: Any, y: Any, ignored: Collection[int]) -> tuple[float, list[Term]]:
    if metric is accuracy:
        hits, count = _hits(output, y, ignored)
        value = hits / count if count else math.nan
        return value, [Term(WHOLE, "mean", 1, count, value)]
    with listening() as heard, ad.no_grad():
        value = float(metric(output, y))
    return value, _without_graph(value, heard.computed)


def batch_means(team: Team, heard: Heard, items: int, output: Any, y: Any, metrics: dict[str, Callable]) -> Means:
    """The scores of a batch of which each member has `items`, and has computed its losses while `heard` listened."""
    if ranks.training.step.stand_in:
        items, own = 0, {}
    else:
        own = _losses(heard) | {name: _metric(x, output, y, heard.ignored_labels) for name, x in metrics.items()}
    members = team.gather((items, own))
    means = no_means(metrics)
    means.items, means.batches = sum(items for items, _ in members), 1
    for name in dict.fromkeys(name for _, scores in members for name in scores) if means.items else ():
        found = [(items, *scores.get(name, (0.0, ()))) for items, scores in members]
        parts = [Part(n / means.items, n, [Term(*term) for term in terms], value) for n, value, terms in found]
        rest, terms = whole_loss(parts)
        means.sums[name] = rest * means.items
        means.terms[name] = {str(key): [*term, means.items] for key, term in terms.items()}
    return means

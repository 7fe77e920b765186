"""Means of the loss and the metrics over batches, which depend on neither the batch size nor the number of ranks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import autodiff as ad

from ..data.labels import IGNORED, label_maps
from ..distributed import ranks
from ..metrics.base import as_array
from ..objective.terms import LossLog, Term
from ..objective.whole_batch import WHOLE, Part, whole_loss
from .strategy import Strategy

# A checkpoint's keys are strings.
_as_text = functools.cache(str)


def _hits(output: Any, y: Any, ignored: Collection[int]) -> tuple[int, int]:
    """How many labels (N, ...) have the highest of the scores (N, C, ...), and how many labels count."""
    output, y = output["out"] if isinstance(output, Mapping) else output, label_maps(y)
    if isinstance(output, list):
        raise ValueError('accuracy: needs one tensor of scores; for images of several sizes, use "pixel_accuracy"')
    shape = output.shape
    if len(shape) < 2 or shape[1] < 2 or shape[:1] + shape[2:] != y.shape:
        raise ValueError(f"accuracy: needs scores (N, C, ...) and labels (N, ...), got {shape} and {y.shape}")
    found, labels = as_array(output.argmax(1)) if output.is_cuda else output.numpy().argmax(1), as_array(y)
    # A loss that accepts a negative label, or a 255 that is no class, has ignored it in a way of its own.
    counted = labels >= 0
    for label in ignored if shape[1] > IGNORED else (*ignored, IGNORED):
        if label >= 0:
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
    (one, ones, items), (other, others, more_items) = first, second
    total = (one * ones if ones else 0.0) + (other * others if others else 0.0)
    return [total / (ones + others) if ones + others else one, ones + others, items + more_items]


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

    def add(self, name: str, parts: Sequence[Part]) -> None:
        """Give a score to the means of one batch, from that of each of its parts."""
        rest, terms = whole_loss(parts)
        self.sums[name], self.terms[name] = rest * self.items, {}
        for key, (mean, count) in terms.items():
            self.terms[name][_as_text(key)] = [mean, count, self.items]

    def score(self, name: str) -> float:
        """One of the means; NaN if there was no item."""
        total = self.sums[name]
        for mean, _, items in self.terms.get(name, {}).values():
            total += mean * items
        return total / self.items if self.items else math.nan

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


def _losses(log: LossLog) -> dict[str, tuple[float, list[Term]]]:
    """The value and the terms of each loss. What `weigh` was given replaces the terms."""
    if (weight := ranks.training.step.weight) is not None:
        reduction, count = ("sum", 1) if weight == "sum" else ("mean", weight)
        return {name: (value, [Term(WHOLE, reduction, 1, count, value)]) for name, (value, _) in log.losses.items()}
    if log.losses["loss"][1]:
        return log.losses
    return {name: (x, terms or _without_graph(x, log.computed)) for name, (x, terms) in log.losses.items()}


def _metric(metric: Callable, output: Any, y: Any, ignored: Collection[int]) -> tuple[float, list[Term]]:
    if metric is accuracy:
        hits, count = _hits(output, y, ignored)
        value = hits / count if count else math.nan
        return value, [Term(WHOLE, "mean", 1, count, value)]
    with LossLog() as log, ad.no_grad():
        value = float(metric(output, y))
    return value, _without_graph(value, log.computed)


def batch_means(
    strategy: Strategy, log: LossLog, items: int, output: Any, y: Any, metrics: dict[str, Callable]
) -> Means:
    """The scores of a batch of which each rank has `items`, and has computed its losses while `log` was open."""
    own: dict[str, tuple[float, list[Term]]] = {}
    if ranks.training.step.stand_in:
        items = 0
    else:
        own |= _losses(log)
        for name, metric in metrics.items():
            own[name] = _metric(metric, output, y, log.ignored_labels)
    if items and not strategy.divides:  # a small model's step would feel the rest
        means = Means({}, items, batches=1)
        for name, (value, terms) in own.items():
            means.add(name, [Part(1.0, items, terms, value)])
        return means
    members = strategy.gather((items, own))
    means = no_means(metrics)
    means.items, means.batches = sum(items for items, _ in members), 1
    for name in dict.fromkeys(name for _, scores in members for name in scores) if means.items else ():
        found = [(n, *scores.get(name, (0.0, ()))) for n, scores in members]
        means.add(name, [Part(n / means.items, n, [*map(Term._make, terms)], value) for n, value, terms in found])
    return means

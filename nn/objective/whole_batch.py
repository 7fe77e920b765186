"""The loss of a whole batch, from the losses of its parts and their terms. All is on plain numbers.

A part's loss counts by its share of the items, except for its terms (see `terms.py`): a mean counts by its
denominator, and a sum in full. Every rank runs this on the same parts, so all reach one result, or all raise.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .divisors import WEIGH, Divisor, have_one_scale, is_loop_over_items, kind_of_divisor
from .terms import Term

# The name of a term that stands for a whole loss or metric, whose graph is not followed.
WHOLE = "the whole loss"
# A term's name and reduction, and how many like it come before it in the loss.
Key = tuple[str, str, int]


class Part(NamedTuple):
    """One rank's part of a batch."""

    share: float
    # None where no loader has divided the batch.
    items: int | None
    terms: Sequence[Term]
    value: float = 0.0


class _Column(NamedTuple):
    """One term of the whole batch's loss."""

    key: Key
    # By the number of each part that has the term: its position there, and its weight.
    weights: dict[int, tuple[int, float]]
    # What the term is a mean over, if that is known.
    denominator: float | None


def _aligned(parts: Sequence[Part]) -> Iterator[tuple[Key, dict[int, int]]]:
    """The key of each term that does not count by items, and its position in each part that has it."""
    positions: dict[tuple[str, str], dict[int, list[int]]] = collections.defaultdict(dict)
    counted = [number for number, part in enumerate(parts) if part.share]
    for number in counted:
        for position, term in enumerate(parts[number].terms):
            positions[term.name, term.reduction].setdefault(number, []).append(position)
    for (name, reduction), places in positions.items():
        alike = [[parts[number].terms[position] for position in own] for number, own in places.items()]
        if reduction == "own" or (name == WHOLE and len(places) < len(counted)):
            continue
        if is_loop_over_items(alike, [parts[number].items for number in places]):
            continue
        fewest, most = min(map(len, alike)), max(map(len, alike))
        if fewest < most and (reduction == "mean" or any(term.divisors for terms in alike for term in terms)):
            raise RuntimeError(
                f"the loss holds {fewest} {name} terms on one rank and {most} on another, so they cannot be paired; "
                f"compute the same losses on every rank, or {WEIGH}"
            )
        for index in range(most):
            yield (name, reduction, index), {number: own[index] for number, own in places.items() if index < len(own)}


def _normalised(sizes: dict[int, float]) -> dict[int, float]:
    total = sum(sizes.values())
    return {number: size / total for number, size in sizes.items()} if total else {}


def _check_own_sums(term: Term, part: Part) -> None:
    """Refuse a hand-written sum over items beside a summed loss, as the first would be averaged over the ranks."""
    for own in part.terms:
        if own.reduction == "own" and own.length == (part.items or term.length) and {*own.divisors} <= {*term.divisors}:
            raise RuntimeError(
                f"the loss adds a summed {term.name} to a hand-written sum, which may or may not be over the items "
                f"of the batch; {WEIGH}"
            )


def _weights_of_sum(key: Key, terms: dict[int, Term], parts: Sequence[Part]) -> dict[int, float]:
    """1 for each part, unless the user has made a mean of the sum by dividing it by a count."""
    scaled = {number: term for number, term in terms.items() if 0 < abs(term.scale) < math.inf}
    form = tuple((term.name, term.reduction, len(term.divisors)) for term in parts[min(terms)].terms)
    kind = kind_of_divisor((key, form), [*scaled.values()], [parts[number].items for number in scaled])
    if kind is Divisor.MEAN_COUNT:
        return dict.fromkeys(scaled, 1 / len(parts))
    if kind is not Divisor.CONSTANT:
        # A part with nothing to count may have divided by 1 in place of 0.
        empty = {n for n, x in scaled.items() if not x.count and 1 in x.divisors and kind is not Divisor.ITEMS}
        return _normalised({number: 1 / abs(scaled[number].scale) for number in sorted(scaled.keys() - empty)})
    for number, term in terms.items() if len(scaled) > 1 else ():
        _check_own_sums(term, parts[number])
    return {number: float(math.isfinite(term.scale)) for number, term in terms.items()}


def _columns(parts: Sequence[Part]) -> Iterator[_Column]:
    for key, positions in _aligned(parts):
        terms = {number: parts[number].terms[position] for number, position in positions.items()}
        counts = {number: term.count for number, term in terms.items()}
        if key[1] == "sum":
            weights = _weights_of_sum(key, terms, parts)
            is_mean = all(not {x.count, max(x.count, 1)}.isdisjoint(x.divisors) for x in terms.values())
        else:
            # A factor that differs among the ranks makes it something else than their mean.
            is_mean = have_one_scale([term for term in terms.values() if term.count])
            weights = _normalised(counts) if is_mean else {}
        weights = weights or {number: parts[number].share for number in terms}
        placed = {number: (position, weights.get(number, 0.0)) for number, position in positions.items()}
        yield _Column(key, placed, sum(counts.values()) if is_mean else None)


def weights_of_terms(parts: Sequence[Part], number: int) -> list[float]:
    """The weight of each term of one part."""
    weights = [parts[number].share] * len(parts[number].terms)
    for column in _columns(parts):
        if number in column.weights:
            position, weight = column.weights[number]
            weights[position] = weight
    return weights


def whole_loss(parts: Sequence[Part]) -> tuple[float, dict[Key, tuple[float, float]]]:
    """The whole batch's loss in pieces: all but its means over a known count, and the value and count of each such."""
    if len(parts) == 1 and len(parts[0].terms) == 1:
        (term,) = parts[0].terms
        if term.reduction == "mean" and term.value == parts[0].value and term.scale == 1:  # the usual case, quickly
            return 0.0, {(term.name, "mean", 0): (term.value, term.count)}
    rests, total, means = [part.value for part in parts], 0.0, {}
    for column in _columns(parts):
        value = 0.0
        for number, (position, weight) in column.weights.items():
            term = parts[number].terms[position]
            own = term.scale * term.value
            value += weight * own if weight else 0.0
            # A mean of nothing is NaN, and hides the rest of its part's loss.
            rests[number] = 0.0 if math.isnan(own) and not term.count else rests[number] - own
        if column.denominator is None:
            total += value
        else:
            means[column.key] = value, column.denominator
    return total + sum(part.share * rest for part, rest in zip(parts, rests, strict=True) if part.share), means

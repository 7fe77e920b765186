"""What the user has meant by dividing a loss by a number.

`total / 16` is a sum of the ranks' sums if 16 is a constant, and their mean if it is `len(y)`. The tape holds only the
number, so this compares it among the ranks and with earlier batches, and raises where that cannot decide.
"""

import enum
import functools
import math
from collections.abc import Iterable, Sequence

from ..distributed import ranks
from .terms import Term

WEIGH = (
    'say what the whole loss counts for before backward: nn.parallel.weigh("sum") for a sum, or '
    "nn.parallel.weigh(count) for a mean over `count` things of this rank"
)


class Divisor(enum.Enum):
    CONSTANT = "the same on all ranks, and unrelated to their lengths"
    ITEMS = "the length of each rank's part"
    SUMMANDS = "the number of labels or elements that each rank has summed"
    OTHER_COUNT = "some other number that differs among the ranks"
    MEAN_COUNT = "the mean of the ranks' counts, by which a loop for PyTorch allows for the averaging"


_is_close = functools.partial(math.isclose, rel_tol=1e-6)


def have_one_scale(terms: Sequence[Term]) -> bool:
    return all(_is_close(term.scale, terms[0].scale) for term in terms)


def _undecided(term: Term, divisor: float) -> RuntimeError:
    return RuntimeError(
        f"a {term.name} is divided by {divisor:g} on every rank, which may be a constant or may follow from the length "
        f"of each rank's part; {WEIGH}"
    )


def is_loop_over_items(alike: Sequence[Sequence[Term]], items: Sequence[int | None]) -> bool:
    """Whether each part's terms of one kind are losses of single items, of which the user has taken the mean."""
    first, memory = alike[0][0], ranks.training.divisors
    if not first.divisors:
        return False
    key, pairs = ("loop", first.name, first.reduction, len(first.divisors)), list(zip(alike, items, strict=True))
    fits = all(n and not len(terms) % n and all(n in term.divisors for term in terms) for terms, n in pairs)
    if fits and set(items) == {1}:
        # A sum over its one item is the same either way.
        is_alike = first.reduction == "sum" or len({(terms[0].count, terms[0].scale) for terms in alike}) == 1
        if key not in memory and not is_alike:
            raise _undecided(first, 1)
        return memory.get(key, False)
    is_loop = fits and not all(term.length == n for terms, n in pairs for term in terms)
    if len(alike) > 1:  # what one rank learns alone would set it apart from the others
        memory[key] = is_loop
    return is_loop


def _is_over_mean_count(term: Term) -> bool:
    """Whether a sum is divided by `total(count) / size`, or by `total(count)` and multiplied by the number of ranks."""
    size = ranks.launched()
    for total in ranks.training.totals if term.divisors or term.scale != 1 else ():
        others = math.prod(x for x in term.divisors if not _is_close(x, total))
        if any(_is_close(x * size, total) for x in term.divisors) or _is_close(abs(term.scale) * others * total, size):
            return True
    return False


def _fitting_count(terms: Sequence[Term], lengths: Sequence[int], earlier: Divisor | None) -> Divisor | None:
    """The kind of count, if any, that is among the divisors of every part."""

    def fits(counts: Iterable[float]) -> bool:
        return all(count in term.divisors for term, count in zip(terms, counts, strict=True))

    kinds = [Divisor.ITEMS] if fits(lengths) else []
    if fits(term.length for term in terms) or fits(max(term.count, 1) for term in terms):
        kinds.append(Divisor.SUMMANDS)
    return earlier if earlier in kinds else next(iter(kinds), None)


def _inferred(terms: Sequence[Term], items: Sequence[int | None], earlier: Divisor | None, same: bool) -> Divisor:
    """What this batch shows. `same` is whether the divisors are those of the batch that showed `earlier`."""
    first, lengths = terms[0], [n or max(term.length, 1) for term, n in zip(terms, items, strict=True)]
    is_inverse = all(_is_close(term.scale * n, 1) for term, n in zip(terms, lengths, strict=True))
    count = _fitting_count(terms, lengths, earlier)
    if not have_one_scale(terms):
        return count or (Divisor.ITEMS if is_inverse else Divisor.OTHER_COUNT)
    has_own_size = items[0] is None or ranks.training.step.is_sampled
    # All have divided by the same number. What it was before stands, unless this batch speaks against that.
    if (
        earlier is Divisor.OTHER_COUNT
        or (earlier is Divisor.CONSTANT and (same or any(x in ranks.training.totals for x in first.divisors)))
        or (earlier is Divisor.MEAN_COUNT and _is_over_mean_count(first))
        # A rank that has a batch size of its own goes on dividing by it in a short batch.
        or (earlier is Divisor.ITEMS and (is_inverse or (same and has_own_size)))
    ):
        return earlier
    if count:
        return count
    if earlier is not Divisor.CONSTANT and not same and _is_over_mean_count(first):
        return Divisor.MEAN_COUNT
    # Without a loader, the input may be the items flattened with their tokens or pixels.
    is_related = any(x % lengths[0] == 0 or (items[0] is None and lengths[0] % x == 0) for x in first.divisors)
    if len(set(lengths)) == 1 and (is_related or (is_inverse and lengths[0] > 1)):
        raise _undecided(first, 1 / first.scale)
    return Divisor.CONSTANT


def kind_of_divisor(key: tuple, terms: Sequence[Term], items: Sequence[int | None]) -> Divisor:
    """What a summed loss is divided by, given its term and the number of items in each part. `key` names the term."""
    earlier, before = ranks.training.divisors.get(key, (None, None))
    if len(terms) < 2:  # nothing to compare, and a part that is alone counts in full, unless it allows for the others
        return earlier if earlier is Divisor.MEAN_COUNT else Divisor.CONSTANT
    divisors = list(terms[0].divisors)
    kind = _inferred(terms, items, earlier, same=divisors == before)
    was_no_constant = earlier is Divisor.CONSTANT and kind is Divisor.OTHER_COUNT
    was_count = earlier is Divisor.MEAN_COUNT or (earlier is not Divisor.CONSTANT and divisors and divisors == before)
    if was_no_constant or (was_count and kind is Divisor.CONSTANT):
        raise RuntimeError(
            f"a summed {terms[0].name} is divided by what seems a count of each rank's own in one batch and a constant "
            f"in another, so earlier steps may have been weighed wrongly; {WEIGH}"
        )
    ranks.training.divisors[key] = kind, divisors
    return kind

"""What the user has meant by dividing a loss by a number.

`total / 16` is a sum of the ranks' sums if 16 is a constant, and their mean if it is `len(y)`. The tape holds only the
number, so this compares it among the ranks and with earlier batches, and raises where that cannot decide.
"""

import enum
import math
from collections.abc import Sequence

from nn import ranks
from nn.functional.terms import Term

WEIGH = (
    'say what the whole loss counts for before backward: nn.parallel.weigh("sum") for a sum, or '
    "nn.parallel.weigh(count) for a mean over `count` things of this rank"
)


class Divisor(enum.Enum):
    CONSTANT = "the same on all ranks, and unrelated to their lengths"
    ITEMS = "the length of each rank's part"
    SUMMANDS = "the number of labels or elements that each rank has summed"
    OTHER_COUNT = "some other number that differs among the ranks"


def have_one_scale(terms: Sequence[Term]) -> bool:
    return all(math.isclose(term.scale, terms[0].scale, rel_tol=1e-6) for term in terms)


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
        if key not in memory and len({(terms[0].count, terms[0].scale) for terms in alike}) > 1:
            raise _undecided(first, 1)
        return memory.get(key, False)
    is_loop = fits and not all(term.length == n for terms, n in pairs for term in terms)
    if len(alike) > 1:  # what one rank learns alone would set it apart from the others
        memory[key] = is_loop
    return is_loop


def _inferred(terms: Sequence[Term], items: Sequence[int | None], earlier: Divisor | None, same: bool) -> Divisor:
    """What this batch shows. `same` is whether the divisors are those of the batch that showed `earlier`."""
    lengths = [n or max(term.length, 1) for term, n in zip(terms, items, strict=True)]
    pairs = list(zip(terms, lengths, strict=True))
    is_inverse = all(math.isclose(term.scale * n, 1, rel_tol=1e-6) for term, n in pairs)
    fitting = {
        Divisor.ITEMS: all(n in term.divisors for term, n in pairs),
        Divisor.SUMMANDS: all(not {term.length, max(term.count, 1)}.isdisjoint(term.divisors) for term in terms),
    }
    kinds = [kind for kind in fitting if fitting[kind]]
    best = earlier if earlier in kinds else next(iter(kinds), None)
    if not have_one_scale(terms):
        return best or (Divisor.ITEMS if is_inverse else Divisor.OTHER_COUNT)
    if earlier is Divisor.OTHER_COUNT or (earlier is Divisor.CONSTANT and same):
        return earlier
    if best and (best is earlier or max(lengths) > 1):
        return best
    if is_inverse and earlier is Divisor.ITEMS:
        return earlier
    # Without a loader, the input may be the items flattened with their tokens or pixels.
    is_related = any(x % lengths[0] == 0 or (items[0] is None and lengths[0] % x == 0) for x in terms[0].divisors)
    if len(set(lengths)) == 1 and (is_related or (is_inverse and lengths[0] > 1)):
        raise _undecided(terms[0], 1 / terms[0].scale)
    return Divisor.CONSTANT


def kind_of_divisor(key: tuple, terms: Sequence[Term], items: Sequence[int | None]) -> Divisor:
    """What a summed loss is divided by, given its term and the number of items in each part. `key` names the term."""
    (earlier, before), divisors = ranks.training.divisors.get(key, (None, None)), list(terms[0].divisors)
    kind = _inferred(terms, items, earlier, same=divisors == before)
    was_no_constant = earlier is Divisor.CONSTANT and kind is Divisor.OTHER_COUNT
    was_no_count = earlier is not Divisor.CONSTANT and kind is Divisor.CONSTANT and divisors and divisors == before
    if was_no_constant or was_no_count:
        raise RuntimeError(
            f"a summed {terms[0].name} is divided by what seems a count of each rank's own in one batch and a constant "
            f"in another, so earlier steps may have been weighed wrongly; {WEIGH}"
        )
    ranks.training.divisors[key] = kind, divisors
    return kind

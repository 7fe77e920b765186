"""Search by trying everything, at random, and by evolution.

Each takes a `Space` or its template, and a function `evaluate(candidate)` that returns a score, which `mode` says to
take to its "max" or its "min". No candidate is evaluated twice, and `budget` counts evaluations. One that raises or
gives no finite number is recorded as failed, with a warning, and ranks last; `on_error="raise"` raises instead.
"""

import collections
from collections.abc import Callable
from typing import Any

from autodiff.counts import require_count

from .space import Genome, Space
from .trials import Result, Study, random_stream

# A child that is known is drawn again: this often in all, and one mutation further away after each few.
_MOST_ATTEMPTS = 40
_ATTEMPTS_NEARBY = 10


def exhaustive(space: Any, evaluate: Callable, *, mode: str = "max", on_error: str = "warn") -> Result:
    """Evaluate every candidate: a grid search."""
    # The first candidates share their first options, so their failures say nothing about the others.
    study = Study("exhaustive", space, evaluate, Space(space).size, mode, on_error, gives_up=False)
    for genome in study.space.genomes():
        study.reward(genome)
    return study.result()


def random(
    space: Any, evaluate: Callable, budget: int, *, mode: str = "max", seed: int | None = None, on_error: str = "warn"
) -> Result:
    """Take every decision uniformly at random: the baseline that a search should beat."""
    study, rng = Study("random", space, evaluate, budget, mode, on_error), random_stream(seed)
    while not study.stopped:
        study.reward(study.space.completed({}, rng))
    return study.result()


def evolve(
    space: Any,
    evaluate: Callable,
    budget: int,
    *,
    population: int = 20,
    tournament: int = 5,
    aging: bool = True,
    mode: str = "max",
    seed: int | None = None,
    on_error: str = "warn",
) -> Result:
    """Regularised evolution (Real et al., 2019): the best of `tournament` random members has a child, the oldest dies.

    The child differs in one decision, or in more once those are known. Without `aging`, the worst dies.
    """
    study, rng = Study("evolve", space, evaluate, budget, mode, on_error), random_stream(seed)
    if require_count("evolve", "tournament", tournament) > require_count("evolve", "population", population):
        raise ValueError(f"evolve: a tournament of {tournament} does not fit in a population of {population}")

    def mutated(genome: Genome) -> Genome:
        path = list(genome)[rng.integers(len(genome))]
        count = study.space.decisions[path]
        return study.space.completed(genome | {path: int(genome[path] + rng.integers(1, count)) % count}, rng)

    def child_of(parent: Genome) -> Genome:
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            child = mutated(parent)
            if not study.knows(child):
                break
            if attempt % _ATTEMPTS_NEARBY == 0:
                parent = child
        return child

    members: collections.deque[tuple[float, Genome]] = collections.deque()
    while not study.stopped:
        if len(members) < population:
            child = study.space.completed({}, rng)
        else:
            rivals = [members[i] for i in rng.choice(population, tournament, replace=False)]
            child = child_of(max(rivals, key=lambda member: member[0])[1])
        members.append((study.reward(child), child))
        if len(members) > population:
            del members[0 if aging else min(range(len(members)), key=lambda i: members[i][0])]
    return study.result()

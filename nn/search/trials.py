"""What every search shares: evaluating each candidate once, knowing when to stop, and the result."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import autodiff as ad
from autodiff import Tensor
from autodiff.counts import require_count
from autodiff.random import current_generator

from .space import Choice, Genome, Space, identity

# A search has converged once it proposes this many known candidates in a row.
_MOST_REPEATS = 500
# If this many evaluations fail before any succeeds, the fault is taken to be the function's.
_MOST_OPENING_FAILURES = 10


class Trial(NamedTuple):
    """One evaluation. If it failed, `score` is None and `error` says why."""

    candidate: Any
    score: float | None
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """The `trials` of a search in order, and why it `stopped`: "budget", "exhausted" or "converged"."""

    trials: list[Trial]
    mode: str
    stopped: str

    @property
    def ranking(self) -> list[Trial]:
        """The trials that succeeded, best first."""
        scored: list = [trial for trial in self.trials if trial.score is not None]
        return sorted(scored, key=lambda trial: trial.score, reverse=self.mode == "max")

    @property
    def best(self) -> Trial:
        """The best trial; among equals, the first."""
        return self.ranking[0]

    @property
    def failures(self) -> list[Trial]:
        """The trials that failed."""
        return [trial for trial in self.trials if trial.score is None]

    @property
    def best_so_far(self) -> list[float]:
        """The best score after each trial, or NaN before the first success."""
        scores = (math.nan if trial.score is None else trial.score for trial in self.trials)
        return list(map(float, itertools.accumulate(scores, np.fmax if self.mode == "max" else np.fmin)))

    def __repr__(self) -> str:
        return f"Result({len(self.trials)} trials, {len(self.failures)} failed, {self.stopped}; best: {self.best})"


def random_stream(seed: int | None) -> np.random.Generator:
    """The draws for `seed`. Without one they follow `ad.manual_seed`."""
    return (current_generator() if seed is None else ad.Generator().manual_seed(seed)).next_stream()


class Study:
    """The record of one search, called `name` in messages. If it `gives_up`, it raises when its first trials fail."""

    def __init__(
        self, name: str, space: Any, evaluate: Callable, budget: int, mode: str, on_error: str, gives_up: bool = True
    ) -> None:
        if mode not in ("max", "min") or on_error not in ("warn", "raise"):
            raise ValueError(
                f'{name}: mode is "max" or "min" and on_error "warn" or "raise", got {mode!r}, {on_error!r}'
            )
        if not callable(evaluate):
            raise TypeError(f"{name}: evaluate must be a function of a candidate, got {type(evaluate).__name__}")
        self.name, self.space, self.evaluate, self.mode, self.on_error = name, Space(space), evaluate, mode, on_error
        if self.space.template is space and not isinstance(space, Choice) and not self.space.decisions:
            raise ValueError(f"{name}: the space offers no choice; write the options as nn.search.Choice([...])")
        self.budget, self.gives_up = require_count(name, "budget", budget), gives_up
        self.repeats = 0
        self._trials: dict[Any, Trial] = {}
        self._genomes: set[tuple] = set()
        self._succeeded = False
        self._last_error: Exception | None = None

    @property
    def stopped(self) -> str | None:
        """Why the search is over, or None while it goes on."""
        if len(self._genomes) == self.space.size:
            return "exhausted"
        if len(self._trials) >= self.budget:
            return "budget"
        return "converged" if self.repeats >= _MOST_REPEATS else None

    def knows(self, genome: Genome) -> bool:
        """Whether `genome` has been proposed before."""
        return tuple(genome.values()) in self._genomes

    def reward(self, genome: Genome) -> float:
        """The candidate's score, signed so that more is better, or −∞ if it fails. Only the first call evaluates it."""
        self.repeats = self.repeats + 1 if self.knows(genome) else 0
        self._genomes.add(tuple(genome.values()))
        key = identity(self.space.candidate(genome))
        if key not in self._trials:
            self._trials[key] = self._trial(genome)
            if self.gives_up and len(self._trials) >= _MOST_OPENING_FAILURES:
                self._require_a_success()
        score = self._trials[key].score
        return -math.inf if score is None else score if self.mode == "max" else -score

    def result(self) -> Result:
        """The outcome, once the search has stopped."""
        self._require_a_success()
        return Result(list(self._trials.values()), self.mode, str(self.stopped))

    def _trial(self, genome: Genome) -> Trial:
        candidate = self.space.candidate(genome)
        try:
            # The function gets a copy of its own, which it may change.
            score = _as_score(self.evaluate(self.space.candidate(genome)))
        except Exception as error:
            error.add_note(f"{self.name}: while evaluating {candidate!r}")
            if self.on_error == "raise":
                raise
            # Only an error that may yet be raised is kept, because its traceback holds the candidate's model.
            self._last_error, reason = None if self._succeeded else error, f"{type(error).__name__}: {error}"
            warnings.warn(f"{self.name}: {candidate!r} failed with {reason}", RuntimeWarning, stacklevel=4)
            return Trial(candidate, None, reason)
        self._succeeded, self._last_error = True, None
        return Trial(candidate, score)

    def _require_a_success(self) -> None:
        if not self._succeeded:
            raise RuntimeError(
                f"{self.name}: all {len(self._trials)} evaluations failed, the last with {self._last_error!r}"
            ) from self._last_error


def _as_score(value: Any) -> float:
    number = value.item() if isinstance(value, Tensor | np.ndarray | np.generic) else value
    if not isinstance(number, int | float):
        raise TypeError(f"evaluate must return a number, got {value!r}")
    if not math.isfinite(number):
        raise FloatingPointError(f"the score is {number}")
    return float(number)

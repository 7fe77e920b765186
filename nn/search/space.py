"""A space of candidates, written as one candidate with choices in place of values."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from autodiff.counts import require_count

# Where a decision stands in the template: the keys and positions that lead to it.
Path = tuple
# The option taken at each decision that a candidate meets, in order.
Genome = dict[Path, int]


class Choice:
    """One of `options`. An option may hold further choices, which then arise only if it is taken."""

    def __init__(self, options: Iterable) -> None:
        if isinstance(options, str | set | frozenset | dict) or not isinstance(options, Iterable):
            raise TypeError(f"{type(self).__name__}: the options must be a list or a range, got {options!r}")
        self.options = list(options)
        if not self.options:
            raise ValueError(f"{type(self).__name__}: there must be at least one option")

    def _path_of(self, path: Path, option: int) -> Path:
        return *path, "option", option


class Repeat(Choice):
    """A list of copies of `template`, each decided on its own. `times` is their number, or a choice of numbers."""

    def __init__(self, template: Any, times: int | Iterable[int]) -> None:
        super().__init__(times if isinstance(times, Iterable) else [times])
        self.options = [[template] * require_count("Repeat", "times", count, least=0) for count in self.options]

    def _path_of(self, path: Path, option: int) -> Path:
        # Lists of all lengths share their decisions, so that a change of length keeps the items.
        return *path, "items"


def _parts(template: Any) -> list[tuple[Any, Any]]:
    """The keys or positions of a container, with their values. Anything else has none."""
    if isinstance(template, dict):
        return list(template.items())
    return list(enumerate(template)) if isinstance(template, list | tuple) else []


def _rebuilt(container: Any, values: list) -> Any:
    if isinstance(container, dict):
        return dict(zip(container, values, strict=True))
    if isinstance(container, tuple):
        return getattr(container, "_make", tuple)(values)
    return values if isinstance(container, list) else container


def _size(template: Any) -> int:
    if isinstance(template, Choice):
        return sum(map(_size, template.options))
    return math.prod(_size(part) for _, part in _parts(template))


def _decisions(template: Any, path: Path) -> Iterator[tuple[Path, int]]:
    if isinstance(template, Choice):
        if len(template.options) > 1:
            yield path, len(template.options)
        for number, option in enumerate(template.options):
            yield from _decisions(option, template._path_of(path, number))
    for key, part in _parts(template):
        yield from _decisions(part, (*path, key))


def identity(candidate: Any) -> Any:
    """A key that equal candidates share, even if different decisions led to them."""
    if isinstance(candidate, dict | list | tuple):
        parts = frozenset((key, identity(part)) for key, part in _parts(candidate))
        return type(candidate), parts
    plain = isinstance(candidate, int | float | str | bytes | np.generic)
    return type(candidate), candidate if plain else id(candidate)


class Space:
    """All that `template` can become: dicts, lists and tuples, nested at will, that hold `Choice` and `Repeat`.

    `size` counts the ways to decide, and `decisions` gives the number of options at each place. Iterating gives the
    candidate for each way.
    """

    def __init__(self, template: Any) -> None:
        self.template = template.template if isinstance(template, Space) else template
        self.size, self.decisions = _size(self.template), dict(_decisions(self.template, ()))

    def walk(self, decide: Callable[[Path, int], int]) -> tuple[Any, Genome]:
        """The candidate and its genome, when `decide(path, number of options)` picks each option in turn."""
        genome: Genome = {}

        def build(template: Any, path: Path) -> Any:
            if not isinstance(template, Choice):
                return _rebuilt(template, [build(part, (*path, key)) for key, part in _parts(template)])
            taken = 0
            if len(template.options) > 1:
                taken = genome[path] = decide(path, len(template.options))
            return build(template.options[taken], template._path_of(path, taken))

        return build(self.template, ()), genome

    def candidate(self, genome: Genome) -> Any:
        """A fresh copy of the candidate that `genome` describes."""
        return self.walk(lambda path, _: genome[path])[0]

    def completed(self, known: Genome, rng: np.random.Generator) -> Genome:
        """A genome that keeps the `known` decisions where they still arise, and takes the others at random."""
        return self.walk(lambda path, count: known[path] if path in known else int(rng.integers(count)))[1]

    def genomes(self) -> Iterator[Genome]:
        """Every genome, in the order of an odometer."""
        start: Sequence[tuple[Path, int]] = []
        while True:
            genome = self._first_with(dict(start))
            yield genome
            steps = list(genome.items())
            while steps and steps[-1][1] == self.decisions[steps[-1][0]] - 1:
                steps.pop()
            if not steps:
                return
            start = [*steps[:-1], (steps[-1][0], steps[-1][1] + 1)]

    def _first_with(self, known: Genome) -> Genome:
        return self.walk(lambda path, _: known.get(path, 0))[1]

    def __iter__(self) -> Iterator[Any]:
        return map(self.candidate, self.genomes())

    def __repr__(self) -> str:
        return f"Space({len(self.decisions)} decisions, size {self.size:,})"

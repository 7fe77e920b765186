"""Outside integers that a function advances, as in `self.steps += 1`, and whose values a recording need not assume.

The tracer follows each integer that is read from an entry through the arithmetic beside it. Where the result is stored
back, the entry is a counter. Its guard then asks only for what the function has found out about it, such as that
`steps % 100 == 0` is false. Any read that the tracer does not follow pins the entry to its value, as usual.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from autodiff.compiler.changes import read

_ARITHMETIC = ("+", "-", "*", "%", "//")
# The id of an entry's holder, and its key.
Entry = tuple[int, Hashable]


@dataclass(frozen=True, slots=True)
class Count:
    """An integer on the tracer's stack. `source` computes it from `n`, which is what `entry` held before the call."""

    entry: Entry
    source: str
    value: int
    # Whether something has been added since that the tracer could not see, such as `len(x)`.
    has_unseen_term: bool = False


class Counters:
    """The entries that hold integers, and what has been done with them."""

    def __init__(self) -> None:
        # The lines of the check that guard each, with the places that they read.
        self.lines: dict[Entry, list[tuple[int, str]]] = defaultdict(list)
        self.pinned: set[Entry] = set()
        # The holders all of whose entries are pinned, by id.
        self.pinned_holders: set[int] = set()
        # What was last stored in each counter.
        self._stored: dict[Entry, Count] = {}
        # Those whose assignment has begun. A module's `__setattr__` assigns them a second time.
        self.storing: set[Entry] = set()
        # What the function has found to be true of each, and where.
        self._conditions: dict[Entry, dict[str, tuple[str, str]]] = defaultdict(dict)

    def loaded(self, holder: object, key: Hashable, value: object) -> object:
        """What stands on the stack for the value of an entry."""
        if type(value) is not int:
            return value
        count = self._stored.get(entry := (id(holder), key)) or Count(entry, "n", value)
        if count.value != value and entry not in self.storing:
            self.pinned.add(entry)
        return count

    def assume(self, count: Count, test: str, origin: tuple[str, str]) -> None:
        """The function goes on as `test` says, in which {} stands for the count."""
        if count.has_unseen_term:
            self.pinned.add(count.entry)
        else:
            outcome = eval(test.format(f"({count.value})"))
            self._conditions[count.entry].setdefault(f"({test.format(count.source)}) == {outcome}", origin)

    def compares(self, left: object, symbol: str, right: object, origin: tuple[str, str]) -> bool:
        """`assume` the outcome of a comparison, if it is one between a count and a number."""
        for count, number, test in ((left, right, "{{}} {} {!r}"), (right, left, "{1!r} {0} {{}}")):
            if type(count) is Count and (type(number) is int or (type(number) is float and math.isfinite(number))):
                self.assume(count, test.format(symbol, number), origin)
                return True
        return False

    @staticmethod
    def combined(count: object, symbol: str, other: object, unseen: object) -> Count | None:
        """The result of an operator on a count and an integer, or on `unseen`; None if it cannot be followed."""
        symbol = symbol.removesuffix("=")
        if type(count) is not Count or count.has_unseen_term or len(count.source) > 200 or symbol not in _ARITHMETIC:
            return None
        if type(other) is int and (other or symbol in "+-*"):
            value = eval(f"({count.value}) {symbol} ({other})")
            return Count(count.entry, f"({count.source} {symbol} ({other}))", value)
        return replace(count, has_unseen_term=True) if other is unseen and symbol in "+-" else None

    def store(self, holder: object, key: Hashable, count: Count) -> Callable[[], None]:
        """A count is about to go back to its entry. Returns what to call once it has."""
        self.storing.add(count.entry)

        def settle() -> None:
            self.storing.discard(count.entry)
            if type(value := read(holder, key)) is not int or (value != count.value and not count.has_unseen_term):
                self.pinned.add(count.entry)
            else:
                term = f" + ({value - count.value})" if value != count.value else ""
                self._stored[count.entry] = Count(count.entry, f"({count.source}{term})", value)

        return settle

    def advancing(self) -> dict[Entry, Count]:
        """The counters, each with its last value."""
        return {
            entry: count
            for entry, count in self._stored.items()
            if self.lines.get(entry) and entry not in self.pinned and entry[0] not in self.pinned_holders
        }

    def loosen(self, lines: list[str], origins: list[tuple[str, str]]) -> None:
        """Replace the guards on each counter's value by those on what the function has found out about it."""
        for entry in self.advancing():
            for number, place in self.lines[entry]:
                lines[number] = f"if type(n := {place}) is not int: return {number}"
            for condition, origin in self._conditions.pop(entry, {}).items():
                lines.append(
                    f"if type(n := {self.lines[entry][0][1]}) is not int or not {condition}: return {len(lines)}"
                )
                origins.append(origin)

    @staticmethod
    def advance(count: Count) -> Callable[[int], Any]:
        """The function from a counter's value before a call to its value after it."""
        return eval(f"lambda n: {count.source}")

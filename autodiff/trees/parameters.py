"""Trees as the transforms see them, in which a dataclass is a container too.

Elsewhere it is a leaf, since options and the kernels' own records are dataclasses. A new one is made without calling
`__init__`, whose checks and conversions are meant for parameters, and would spoil their gradients.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from autodiff import trees


def _is_record(value: Any) -> bool:
    # A layer that is a dataclass keeps its parameters in tables of its own.
    return hasattr(type(value), "__dataclass_fields__") and not hasattr(value, "_parameters")


def _attributes(record: Any) -> dict[str, Any]:
    """Its fields, and whatever else it has been given. A cached property is left out, to be computed anew."""
    names = [*(field.name for field in dataclasses.fields(record)), *getattr(record, "__dict__", ())]
    stored = [name for name in names if not isinstance(getattr(type(record), name, None), functools.cached_property)]
    return trees.attributes(record, stored)


def leaves(tree: Any) -> list[Any]:
    """Everything in `tree` that is no container, in order."""
    found: list[Any] = []
    for leaf in trees.leaves(tree):
        found += leaves(_attributes(leaf)) if _is_record(leaf) else (leaf,)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same form, with `function` applied to each leaf. A dataclass that it leaves alone is not copied."""

    def mapped(value: Any) -> Any:
        if not _is_record(value):
            return function(value)
        old = _attributes(value)
        new = trees.map_leaves(mapped, old)
        if all(map(operator.is_, trees.leaves(old), trees.leaves(new))):
            return value
        record = object.__new__(type(value))
        for name, attribute in new.items():
            object.__setattr__(record, name, attribute)
        return record

    return trees.map_leaves(mapped, tree)


def refill(tree: Any, values: Iterable[Any]) -> Any:
    """A tree of the same form, with `values` for leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def paired(given: Any, tree: Any, what: str, broadcast: bool = False) -> list[Any]:
    """What `given` holds at each leaf of `tree`. With `broadcast`, one of its leaves may stand for a whole branch."""
    found = []
    for part, leaf in zip(trees.paired(given, tree, what, broadcast), trees.leaves(tree), strict=True):
        if not _is_record(leaf):
            found.append(part)
        elif type(part) is type(leaf):
            found += paired(_attributes(part), _attributes(leaf), what, broadcast)
        elif broadcast or part is None:
            found += [part] * len(leaves(leaf))
        else:
            raise ValueError(f"{what} must be a {type(leaf).__name__}, not a {type(part).__name__}")
    return found

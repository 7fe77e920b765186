"""Nested lists, tuples, dicts and registered classes, taken apart into their leaves and put together again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

_BRANCHES = (dict, list, tuple)


class Container(NamedTuple):
    """How to take a class's objects apart: into their branches, and a context that holds all else."""

    flatten_fn: Callable[[Any], tuple[Iterable[Any], Any]]
    unflatten_fn: Callable[[Any, Any], Any]
    # Like `flatten_fn`, with a pair of a key and a branch for each branch.
    flatten_with_keys_fn: Callable[[Any], tuple[Iterable[Any], Any]] | None = None


# The classes that `utils._pytree.register_pytree_node` has been told of.
REGISTERED: dict[type, Container] = {}
# These hear of the attributes that the library reads of a user's object. A recording must guard them.
ON_ATTRIBUTES: list[Callable[[Any, Sequence[str]], None]] = []


def attributes(holder: Any, names: Sequence[str]) -> dict[str, Any]:
    """Those of the named attributes that an object has."""
    for listener in ON_ATTRIBUTES:
        listener(holder, names)
    return {name: getattr(holder, name) for name in names if hasattr(holder, name)}


def leaves(tree: Any) -> list[Any]:
    """Everything in `tree` that is no container, in order."""
    if REGISTERED and type(tree) in REGISTERED:
        return leaves([*REGISTERED[type(tree)].flatten_fn(tree)[0]])
    if isinstance(tree, _BRANCHES):
        found = []
        for branch in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(branch, _BRANCHES) or type(branch) in REGISTERED:
                found += leaves(branch)
            else:
                found.append(branch)
        return found
    return [tree]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same form, with `function` applied to each leaf."""
    if REGISTERED and (container := REGISTERED.get(type(tree))):
        branches, context = container.flatten_fn(tree)
        return container.unflatten_fn(map_leaves(function, [*branches]), context)
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    if isinstance(tree, (list, tuple)):
        branches = [map_leaves(function, branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return function(tree)


def refill(tree: Any, values: Iterable[Any]) -> Any:
    """A tree of the same form, with `values` for leaves."""
    remaining: Iterator[Any] = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def paired(given: Any, tree: Any, what: str, broadcast: bool = False) -> list[Any]:
    """What `given` holds at each leaf of `tree`. With `broadcast`, one of its leaves may stand for a whole branch."""
    if container := REGISTERED.get(type(tree)):
        given = [*container.flatten_fn(given)[0]] if type(given) is type(tree) else given
        tree = [*container.flatten_fn(tree)[0]]
    if not isinstance(tree, _BRANCHES):
        if broadcast and isinstance(given, _BRANCHES):
            raise ValueError(f"{what} has a {type(given).__name__} where there is one value")
        return [given]
    if broadcast and not isinstance(given, _BRANCHES):
        return [given] * len(leaves(tree))
    if isinstance(tree, dict):
        if not isinstance(given, dict) or given.keys() != tree.keys():
            raise ValueError(f"{what} must be a dict with the keys {list(tree)}")
        given, tree = [given[key] for key in tree], tree.values()
    elif not isinstance(given, (list, tuple)) or len(given) != len(tree):
        raise ValueError(f"{what} must be a list or tuple of {len(tree)} items")
    return [leaf for pair in zip(given, tree, strict=True) for leaf in paired(*pair, what, broadcast)]

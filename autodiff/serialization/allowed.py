"""The classes and functions that a user has added to those which a PyTorch file may name."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

__all__ = ["add_safe_globals", "clear_safe_globals", "get_safe_globals", "safe_globals"]
# Each is a class or a function, alone or paired with the dotted name that files give it.
_entries: list[Any] = []


def _name_and_value(entry: Any) -> tuple[str, Any]:
    match entry:
        case (value, str(name)):
            return name, value
        case object(__module__=module, __qualname__=name):
            return f"{module}.{name}", entry
    raise TypeError(f"safe globals are classes, functions, or pairs of one and its dotted name; got {entry!r}")


def by_name() -> dict[str, Any]:
    """What users have allowed, under its dotted names."""
    return dict(map(_name_and_value, _entries))


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` build these classes and call these functions, with whatever arguments a file gives.

    A pair such as `(Config, "old_module.Config")` also gives the name under which files know it.
    """
    entries = list(safe_globals)
    for entry in entries:
        _name_and_value(entry)
    _entries.extend(entries)


def get_safe_globals() -> list[Any]:
    """All that `add_safe_globals` and `safe_globals` allow at present."""
    return list(dict.fromkeys(_entries))


def clear_safe_globals() -> None:
    """Forget all that `add_safe_globals` has allowed."""
    _entries.clear()


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """`add_safe_globals`, for the length of a `with` block."""
    add_safe_globals(entries := list(safe_globals))
    try:
        yield
    finally:
        for entry in entries:
            if entry in _entries:
                _entries.remove(entry)

"""Checking the arguments that count something."""

from numbers import Integral
from typing import Any


def is_count(value: Any, least: int = 1) -> bool:
    """Whether `value` is a whole number, Python's or NumPy's, of at least `least`. A bool is none."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def require_count(owner: str, name: str, value: Any, least: int = 1) -> int:
    """`value`, if it is a whole number of at least `least`."""
    if not is_count(value, least):
        raise ValueError(f"{owner}: {name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def require_counts(owner: object, **counts: Any) -> None:
    """Raise unless each is a whole number from 1. `owner` is a name, or an object whose class gives one."""
    for name, count in counts.items():
        require_count(owner if isinstance(owner, str) else type(owner).__name__, name, count)

"""Importing on first use: the names of a package, and optional dependencies."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_names(namespace: dict[str, Any], homes: dict[str, str]) -> tuple[Callable, Callable]:
    """`__getattr__` and `__dir__` for the module with these globals. A home is "module" or "module:attribute"."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        path, _, attribute = homes[name].partition(":")
        module = importlib.import_module(path)
        namespace[name] = getattr(module, attribute) if attribute else module
        return namespace[name]

    return load, lambda: sorted({*namespace, *homes})


def optional_module(name: str, extra: str, need: str) -> Any:
    """A module that one of tapegrad's extras installs. If it is missing, the error states the `need` and the cure."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ModuleNotFoundError(f"{need}: pip install 'tapegrad[{extra}]'") from error

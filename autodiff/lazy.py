"""Names of a package that are imported on first access."""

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

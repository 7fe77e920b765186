"""A module as text."""

import itertools
import textwrap
from numbers import Real
from typing import Any

from ..parameter import Parameter
from .members import for_each_child


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return len(value) < 9 and all(map(_is_setting, value))
    return isinstance(value, Real | str)


def extra_repr(module: Any) -> str:
    """The settings that `repr` shows. By default: the constructor's arguments that are kept as attributes."""
    code = getattr(type(module).__init__, "__code__", None)
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
    attributes = vars(module) | vars(module).get("_parameters", {})
    settings = {name: attributes[name] for name in names if name in attributes}
    if "bias" in settings and isinstance(settings["bias"], Parameter | None):
        settings["bias"] = settings["bias"] is not None
    return ", ".join(f"{name}={value!r}" for name, value in settings.items() if _is_setting(value))


def described(module: Any, joins_repeats: bool = False) -> str:
    """A module's settings, and a line for each child or, if it `joins_repeats`, for each run of like ones."""
    lines = [module.extra_repr()] if module.extra_repr() else []
    shown: dict[int, str] = {}
    for_each_child(module, lambda child: shown.setdefault(id(child), repr(child)))
    children = [(name, shown[id(child)]) for name, child in module._modules.items() if id(child) in shown]
    for _, run in itertools.groupby(children, lambda child: child[1 if joins_repeats else 0]):
        (first, text), *others = run
        lines.append(f"({first}-{others[-1][0]}): {1 + len(others)} x {text}" if others else f"({first}): {text}")
    body = "\n" + textwrap.indent("\n".join(lines), "  ") + "\n" if shown else "".join(lines)
    return f"{module._get_name()}({body})"


def _addindent(text: str, width: int) -> str:
    """Indents all lines but the first. Code for PyTorch builds its own `__repr__` with it."""
    return textwrap.indent(text, " " * width)[width:]

"""The table of forms."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable)
# By the op's name.
FORMS: dict[str, Callable[..., Any]] = {}


def form(*names: str) -> Callable[[F], F]:
    """Declare the form of the ops with these names. It raises `NoForm` for a case that their composites should take."""

    def declare(function: F) -> F:
        FORMS.update(dict.fromkeys(names, function))
        return function

    return declare

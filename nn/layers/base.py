"""The base of the layers that differ from their siblings only in the function that they call."""

from collections.abc import Callable
from typing import Any

from autodiff import Tensor

from ..module import Module


class FunctionLayer(Module):
    """A subclass names its function beside its base: `class ReLU(_MayOverwrite, function=F.relu)`."""

    # Read it from the class, since an instance would bind it as a method.
    _function: Callable[..., Tensor]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if function is not None:
            cls._function = function

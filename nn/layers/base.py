"""The base of the layers that differ from their siblings only in the function that they call."""

from collections.abc import Callable, Iterable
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


def _ntuple(n: int, name: str = "parse") -> Callable[[Any], tuple]:
    """As in `torch.nn.modules.utils`: a function that repeats a number `n` times, and makes a tuple of a sequence."""
    return lambda x: tuple(x) if isinstance(x, Iterable) else (x,) * n


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))


def _reverse_repeat_tuple(sizes: Iterable[int], n: int) -> tuple[int, ...]:
    """The sizes from the last to the first, each `n` times, as `F.pad` takes them."""
    return tuple(size for size in reversed([*sizes]) for _ in range(n))

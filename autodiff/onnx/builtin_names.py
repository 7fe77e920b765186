"""`len`, `min`, `max` and `range` for sizes.

Python lets no class of ours take these over, so a module's globals hide them while it is traced.
"""

import builtins
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autodiff.core import Tensor
from autodiff.onnx import status
from autodiff.onnx.loops import counting
from autodiff.onnx.sizes import extreme_of, has_sizes, is_size, pinned


def symbolic_tracer() -> Any:
    """This thread's tracer, if the running code is to see sizes."""
    tracer = status.running.tracer
    return tracer if tracer is not None and tracer.is_symbolic else None


class Counted(Sequence):
    """`item(0)`, `item(1)` and so on, as many as a size says. A loop over it becomes one in the file."""

    def __init__(self, length: Any, item: Callable[[Any], Any]) -> None:
        self.length, self._item = length, item

    def __len__(self) -> int:
        return pinned(self.length)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            bounds = index.start, index.stop, index.step
            return (
                Counted(self.length, lambda i: self._item(self.length - 1 - i))
                if bounds == (None, None, -1)
                else tuple(map(self._item, range(len(self))[index]))
            )
        index = index + self.length if index < 0 else index
        if not 0 <= index < self.length:
            raise IndexError("index out of range")
        return self._item(index)

    def __iter__(self) -> Iterator[Any]:
        tracer = symbolic_tracer()
        return map(
            self._item, counting(self.length, tracer.graph) if tracer and is_size(self.length) else range(len(self))
        )

    def __reversed__(self) -> Iterator[Any]:
        return iter(self[::-1])


class _LikeRange(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, builtins.range)

    def __call__(cls, *bounds: Any) -> Any:
        if not (has_sizes(bounds) and symbolic_tracer()):
            return builtins.range(*bounds)
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        step = pinned(step)
        count = (stop - start + step - 1) // step if step > 0 else (start - stop - step - 1) // -step
        return Counted(extreme_of("max", count, 0), lambda i: start + i * step)


def _len(x: Any) -> Any:
    if isinstance(x, Tensor | Counted) and symbolic_tracer():
        return x.length if isinstance(x, Counted) else x.shape[0] if x.ndim else len(x)
    return len(x)


def _choosing(name: str) -> Callable[..., Any]:
    def choose(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not args or not symbolic_tracer():
            return getattr(builtins, name)(*args, **kwargs)
        return extreme_of(name, *(args[0] if len(args) == 1 else args))

    return choose


HIDING = {"len": _len, "min": _choosing("min"), "max": _choosing("max"), "range": _LikeRange("range", (), {})}

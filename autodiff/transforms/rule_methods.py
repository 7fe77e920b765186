"""The methods of a RuleTensor. A call that NumPy and PyTorch would answer differently raises, and any other works."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.core import Tensor
from autodiff.ops.tensors.numpy_tensor import OPERATORS, PYTORCH_KEYWORDS, RuleTensor, called_by_library, marked


class AmbiguousCall(TypeError):
    """A rule has called a method that means one thing on an array, and another on a tensor."""


def _ambiguous(name: str, numpys: str, pytorchs: str) -> AmbiguousCall:
    return AmbiguousCall(
        f"x.{name}() is ambiguous in the rule of a primitive, whose function gets arrays while its rules get tensors: "
        f"write {numpys} for NumPy's meaning, or {pytorchs} for PyTorch's"
    )


def _spread(name: str) -> Callable:
    def spread(x: Any, *args: Any, **kwargs: Any) -> Any:
        if "ddof" in kwargs:
            return getattr(np, name)(x, *args, **kwargs)
        if "correction" not in kwargs and bool not in map(type, args):
            raise _ambiguous(name, f"np.{name}(x), which divides by n,", f"x.{name}(correction=1)")
        return getattr(Tensor, name)(x, *args, **kwargs)

    return spread


def _extreme(name: str) -> Callable:
    def extreme(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0] if args else kwargs.get("axis"), int):
            raise _ambiguous(name, f"np.{name}(x, axis), which gives the values alone,", f"x.{name}(dim=axis)")
        return getattr(Tensor, name)(x, *args, **kwargs)

    return extreme


def _repeat(x: Any, *args: Any, **kwargs: Any) -> Any:
    could_be_numpys = len(args) == 1 or (len(args) == 2 and -x.ndim <= args[1] < x.ndim)
    if "axis" in kwargs or (could_be_numpys and len(args) < x.ndim and not np.ndim(args[0])):
        return np.repeat(x, *args, **kwargs)
    if could_be_numpys:
        raise _ambiguous("repeat", "np.repeat(x, ...), which repeats each element,", "x.tile(...)")
    return Tensor.repeat(x, *args, **kwargs)


def _sort(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    raise _ambiguous("sort", "x = np.sort(x)", "x.sort(dim=-1)")


def _nonzero(x: Tensor, **kwargs: Any) -> Any:
    if "as_tuple" not in kwargs:
        raise _ambiguous("nonzero", "np.nonzero(x)", "x.nonzero(as_tuple=False)")
    return Tensor.nonzero(x, **kwargs)


def _transpose(x: Any, *axes: Any) -> Any:
    # On a matrix, NumPy would take (0, 1) for the order that it has already, which nobody asks for.
    return Tensor.transpose(x, *axes) if len(axes) == 2 else np.transpose(x, np.ravel(axes).tolist() or None)


class _Size(int):
    """The number of elements, as `size` is in NumPy, which can also be called, as in PyTorch."""

    tensor: Tensor

    def __call__(self, dim: int | None = None) -> Any:
        return Tensor.size(self.tensor, dim)


def _size(x: Tensor) -> _Size:
    size = _Size(Tensor.numel(x))
    size.tensor = x
    return size


_MEANINGS: dict[str, Callable] = {
    "astype": lambda x, dtype, *, copy=True: Tensor.to(x, np.dtype(dtype), copy=copy),
    "copy": np.copy,
    "dot": np.dot,
    "max": _extreme("max"),
    "min": _extreme("min"),
    "nonzero": _nonzero,
    "repeat": _repeat,
    "sort": _sort,
    "std": _spread("std"),
    "transpose": _transpose,
    "var": _spread("var"),
}


def _method(name: str) -> Callable:
    meaning = _MEANINGS.get(name) or getattr(Tensor, name)
    plain = getattr(Tensor, name, meaning)

    def call(*args: Any, **kwargs: Any) -> Any:
        if called_by_library():
            return plain(*args, **kwargs)
        chosen = meaning if PYTORCH_KEYWORDS.isdisjoint(kwargs) else plain
        return marked(chosen(*args, **kwargs), args, RuleTensor)

    return call


def _attribute(name: str) -> property:
    return property(lambda x: marked(getattr(super(RuleTensor, x), name), (), RuleTensor))


@functools.cache
def _attach_methods() -> None:
    """At the first rule, by when every op has its method."""
    for name, value in (vars(Tensor) | _MEANINGS).items():
        is_public = name[0] != "_" or name.strip("_") in (*OPERATORS, "getitem", "pos")
        if is_public and (name in _MEANINGS or inspect.isfunction(value)):
            setattr(RuleTensor, name, _method(name))
    for name in ("T", "mT", "real", "imag"):
        setattr(RuleTensor, name, _attribute(name))
    RuleTensor.__iter__ = lambda x: (marked(row, (), RuleTensor) for row in Tensor.__iter__(x))  # type: ignore[method-assign]
    RuleTensor.size = property(_size)  # type: ignore[method-assign, assignment]


def for_rule(x: Tensor) -> Tensor:
    """A copy of x, which a rule may overwrite."""
    _attach_methods()
    return marked(x.clone(), (), RuleTensor)


def from_rule(result: Any) -> Any:
    """What a rule has returned, as the plain tensor that the rest of the backward pass expects."""
    if type(result) is RuleTensor:
        result.__class__ = Tensor  # type: ignore[assignment]
    return result

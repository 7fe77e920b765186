"""Making a function public: as a method, under NumPy's keywords, in place. And checks of its arguments."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from autodiff import kernels
from autodiff.core.handlers import array_op
from autodiff.core.storage import refresh
from autodiff.core.tensor import Tensor, as_operand
from autodiff.kernels.formula import Formula, Symbol

F = TypeVar("F", bound=Callable)
Dims = int | Sequence[int] | None
_READY = (Tensor, Symbol)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_ADDED_KEYWORDS = {*_NUMPY_KEYWORDS, "out"}


def method(function: F, *names: str) -> F:
    """Attach a function to Tensor, under its own name or under `names`."""
    for name in names or [function.__name__]:
        setattr(Tensor, name, function)
    return function


def attribute(function: F) -> F:
    """Attach a function to Tensor as a read-only property."""
    setattr(Tensor, function.__name__, property(function))
    return function


def function(body: Callable) -> Callable[..., Any]:
    """A public op: it takes `axis`, `keepdims` and `out`, and a first argument named `input` may be any array."""
    first = next(iter(body.__code__.co_varnames), None)
    converts = first == "input"

    @functools.wraps(body)
    def public(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and args and type(args[0]) is Tensor:
            return body(*args)
        if not args and "input" in kwargs and first in ("input", "A"):  # PyTorch's linalg takes either name
            args = (kwargs.pop("input"),)
        if converts and args and not isinstance(args[0], _READY):
            args = (as_operand(args[0]), *args[1:])
        if _ADDED_KEYWORDS.isdisjoint(kwargs):
            return body(*args, **kwargs)
        out = kwargs.pop("out", None)
        result = body(*args, **{_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()})
        return result if out is None else store(out, result, body.__name__)

    return public


def store(out: Any, result: Any, name: str) -> Any:
    """Write the result of op `name` into its `out=` argument, a tensor or several."""
    if isinstance(out, tuple | list):
        return tuple(store(*pair, name) for pair in zip(out, result, strict=True))
    if not isinstance(out, Tensor):
        raise TypeError(f"{name}: out must be a tensor, not a {type(out).__name__}")
    return out._assign(result, name)


def op(body: Callable) -> Callable[..., Any]:
    """A public `function` that is also a method."""
    return method(function(body))


def in_place(public: F, *names: str) -> F:
    """Attach the form of an op that overwrites its first argument, as `name_` or under `names`."""
    name = f"{public.__name__.strip('_')}_"

    def overwrite(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor._update(public, name, args, kwargs)

    overwrite.__name__, overwrite.__doc__ = name, f"`{name[:-1]}`, written into this tensor, which is returned."
    method(overwrite, *names)
    return public


def alias(public: F, name: str) -> F:
    """Attach an op, and its in-place form if it has one, under a second name."""
    if overwrite := getattr(Tensor, f"{public.__name__}_", None):
        method(overwrite, f"{name}_")
    return method(public, name)


def one_pass(function: Callable) -> Callable[..., Any]:
    """An elementwise formula for use inside ops: a single kernel on NumPy values, and ordinary ops on tensors."""
    formula = Formula(function, function.__code__.co_argcount)

    @functools.wraps(function)
    def apply(first: Any, *others: Any) -> Any:
        return function(first, *others) if isinstance(first, Tensor) else kernels.evaluate(formula, first, *others)

    return apply


@array_op("a check")
def _check(flags: Any, found: Any, *, message: str) -> tuple:
    if not flags.all():
        flags, found = kernels.to_host(flags), kernels.to_host(found)
        raise ValueError(f"{message}, got {found[~flags].flat[0] if found.shape == flags.shape else found}")
    return ()


def require(holds: Tensor, values: Tensor, message: str) -> None:
    """Raise unless `holds` is true for all `values`: under vmap, in every sample."""
    refresh(values)
    _check(holds._innermost()._array, values._innermost()._array, message=message)


def axis(dim: int, ndim: int, name: str) -> int:
    """`dim` as a position from the start, or an error that names the op. A tensor without axes accepts 0 and -1."""
    rank = ndim or 1
    if not -rank <= operator.index(dim) < rank:
        raise IndexError(f"{name}: dim {dim} is out of range for a tensor with {ndim} dimensions")
    return operator.index(dim) % rank


def axes(dims: Dims, ndim: int, name: str) -> tuple[int, ...]:
    """One dim, several or (None or empty) all, as sorted positions from the start."""
    if type(dims) is int and ndim:
        return (axis(dims, ndim, name),)
    if dims is None or (isinstance(dims, Sequence) and not dims):
        return tuple(range(ndim))
    found = sorted(axis(dim, ndim, name) for dim in (dims if isinstance(dims, Sequence) else [dims]))
    if len(set(found)) < len(found):
        raise ValueError(f"{name}: dims {dims} name an axis twice")
    return tuple(found) if ndim else ()


def sizes(given: tuple, name: str) -> tuple[int, ...]:
    """Integers passed one by one or as one sequence."""
    try:
        packed = len(given) == 1 and type(given[0]) is not int and isinstance(given[0], (tuple, Sequence))
        return tuple(map(operator.index, given[0] if packed else given))
    except TypeError:
        raise TypeError(f"{name}: expected whole numbers, got {given[0] if len(given) == 1 else given}") from None

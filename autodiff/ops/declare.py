"""Making a function public: as a method, under NumPy's keywords, in place. And checks of its arguments."""

import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from autodiff import dtypes, kernels
from autodiff.conventions import pytorch
from autodiff.core import Tensor, array_op, as_operand, mode, refresh
from autodiff.errors import InputError
from autodiff.kernels import Formula, Symbol
from autodiff.ops.casting import POLICIES, run_under, uncast
from autodiff.ops.overriding import has_missed_override
from autodiff.ops.routes import records
from autodiff.trees import leaves, map_leaves

F = TypeVar("F", bound=Callable)
Dims = int | Sequence[int] | None
# One of several whole numbers that are passed one by one, or all of them as a sequence.
Sizes = int | Sequence[int]
# A factor or a value to fill with: a number, or a tensor of one.
Scalar = complex | np.number | Tensor
_READY = (Tensor, Symbol)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
# Names that a parameter has in other overloads of PyTorch's op.
_SYNONYMS = {"indices_or_sections": ("indices", "sections"), "split_size_or_sections": ("split_size",)}
# The keywords that older programs pass by position, before the last tensors.
_OLDER_FACTORS = {
    **dict.fromkeys(["add", "sub"], ("alpha",)),
    **dict.fromkeys(["addcdiv", "addcmul"], ("value",)),
    **dict.fromkeys(["addbmm", "addmm", "addmv", "addr", "baddbmm"], ("beta", "alpha")),
}
# The names of a first parameter that may be any array. `input=` stands for each.
_INPUTS = ("input", "A", "x", "tensor")


def export(public: F, name: str | None = None) -> F:
    """Add a function's name, or `name`, to `__all__` of the module that defines it. Each decorator of ops does so."""
    names, name = inspect.unwrap(public).__globals__.setdefault("__all__", []), name or public.__name__
    if name not in names:
        names.append(name)
    return public


def method(function: F, *names: str) -> F:
    """Attach a function to Tensor, under its own name or under `names`."""
    for name in names or [function.__name__]:
        setattr(Tensor, name, function)
    return function


def with_method(public: F, name: str | None = None) -> F:
    """`export` a function as it is, and make it a method too."""
    return method(export(public, name), name or public.__name__)


def attribute(function: F, setter: Callable | None = None) -> F:
    """Attach a function to Tensor as a property, which is read-only unless it has a `setter`."""
    setattr(Tensor, function.__name__, property(function, setter))
    return function


def function(body: Callable | None = None, *, accumulates: bool = False) -> Callable[..., Any]:
    """A public op: it takes `axis`, `keepdims` and `out`, and a first argument named `input` may be any array.

    accumulates: it is `accumulating` where its first argument holds 16-bit floats, and no `dtype` is asked for.
    """
    if body is None:
        return functools.partial(function, accumulates=accumulates)
    names = body.__code__.co_varnames[: body.__code__.co_argcount]
    first = names[0] if names and names[0] in _INPUTS else None
    renames = _NUMPY_KEYWORDS | {other: name for name in names for other in _SYNONYMS.get(name, ())}
    renames |= {"input": first} if first else {}
    special, policy = {*renames, first, "out"}, POLICIES.get(body.__name__)
    factors = _OLDER_FACTORS.get(body.__name__)
    takes_any = first is None and not accumulates

    @functools.wraps(body)
    def public(*args: Any, **kwargs: Any) -> Any:
        if records.replay and (result := records.replay(public, args, kwargs)) is not ...:
            return result
        if policy is not None and mode.autocast is not None:
            return run_under(policy, public, args, kwargs)
        try:
            if factors and len(args) > len(names):
                return in_general(*_with_named_factors(args, kwargs, factors, len(names)))
            if takes_any or (
                args
                and isinstance(args[0], Tensor)
                and not (accumulates and args[0]._array.dtype in dtypes.NARROW_FLOATS)
            ):
                if not kwargs:
                    return body(*args)
                if special.isdisjoint(kwargs):
                    return body(*args, **kwargs)
            return in_general(args, dict(kwargs))
        except Exception:
            if not has_missed_override(public, args, kwargs):
                raise
        return public(*args, **kwargs)

    def in_general(args: tuple, kwargs: dict) -> Any:
        out = None
        if kwargs and not special.isdisjoint(kwargs):
            out = kwargs.pop("out", None)
            kwargs = {renames.get(name, name): value for name, value in kwargs.items()}
            args = (kwargs.pop(first),) if first and first in kwargs and not args else args
        if first and args and not isinstance(args[0], _READY):
            args = (as_operand(args[0]), *args[1:])
        if accumulates and args and _is_narrow(args[0]) and kwargs.get("dtype") is None:
            result = _run_widened(body, args, kwargs)
        else:
            result = body(*args, **kwargs)
        return result if out is None else store(out, result, body.__name__)

    return export(public)


def _with_named_factors(args: tuple, kwargs: dict, factors: tuple[str, ...], count: int) -> tuple[tuple, dict]:
    """The arguments of an older call, such as `add(x, 2, y)` or `addmm(beta, x, alpha, a, b)`, as a newer one's."""
    leading, last = list(args[: 1 - count]), args[1 - count :]
    first = leading.pop(0 if isinstance(leading[0], Tensor) else 1)
    if len(leading) > len(factors) or not kwargs.keys().isdisjoint(factors[: len(leading)]):
        return args, dict(kwargs)
    return (first, *last), kwargs | dict(zip(factors, leading, strict=False))


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value._array.dtype in dtypes.NARROW_FLOATS


def in_fallback(value: Any) -> Any:
    """A tensor of 16-bit floats in float32. Anything else stays as it is."""
    return value.to(dtypes.FALLBACK[value._array.dtype]) if _is_narrow(value) else value


def _run_widened(body: Callable, args: tuple, kwargs: dict, like: str | None = None) -> Any:
    """`body` on widened tensors, with its floats rounded as `accumulating` says."""
    model = like and (dict(zip(body.__code__.co_varnames, args, strict=False)) | kwargs).get(like)
    tensors = [model] if isinstance(model, Tensor) else [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    dtype = dtypes.common_dtype(frozenset([(0 if x.ndim else 1, x.dtype) for x in tensors]))
    results = body(*map_leaves(in_fallback, args), **map_leaves(in_fallback, kwargs))
    if dtype not in dtypes.NARROW_FLOATS:
        return results
    return map_leaves(lambda y: y.to(dtype) if isinstance(y, Tensor) and y.dtype in dtypes.FLOATING else y, results)


@overload
def accumulating(body: F, *, like: str | None = None) -> F: ...
@overload
def accumulating(*, like: str) -> Callable[[F], F]: ...
def accumulating(body: Callable | None = None, *, like: str | None = None) -> Callable:
    """Make a function of several ops compute in float32 for 16-bit tensors, and round each result once.

    like: the parameter whose dtype the results take. By default it is the one in which all the tensors meet.
    """
    if body is None:
        return functools.partial(accumulating, like=like)

    @functools.wraps(body)
    def run(*args: Any, **kwargs: Any) -> Any:
        for x in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(x, Tensor) and x._array.dtype in dtypes.NARROW_FLOATS:
                return _run_widened(body, args, kwargs, like)
        try:
            return body(*args, **kwargs)
        except Exception:
            if not has_missed_override(run, args, kwargs):
                raise
        return run(*args, **kwargs)

    return run


def store(out: Any, result: Any, name: str) -> Any:
    """Write the result of op `name` into its `out=` argument, a tensor or several."""
    if isinstance(out, tuple | list):
        return tuple(store(*pair, name) for pair in zip(out, result, strict=True))
    if not isinstance(out, Tensor):
        raise TypeError(f"{name}: out must be a tensor, not a {type(out).__name__}")
    if pytorch.resized_out and out.shape != result.shape:
        if out.numel():
            warnings.warn(f"{name}: out is resized from {tuple(out.shape)} to {tuple(result.shape)}", stacklevel=3)
        out.resize_(result.shape)
    return out._assign(result, name)


def op(body: Callable | None = None, *, inplace: bool = False, accumulates: bool = False) -> Callable[..., Any]:
    """A public `function` that is also a method. With `inplace`, it has an `in_place` form too."""
    if body is None:
        return functools.partial(op, inplace=inplace, accumulates=accumulates)
    return (in_place if inplace else method)(function(body, accumulates=accumulates))


def in_place(public: F, *names: str) -> F:
    """`with_method`, and as `name_` the form that overwrites the first argument; or only that form, under `names`."""
    name = f"{public.__name__.strip('_')}_"
    compute = uncast(public) if public.__name__ in POLICIES else public

    def overwrite(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor._update(compute, name, args, kwargs)

    overwrite.__name__, overwrite.__doc__ = name, f"`{name[:-1]}`, written into this tensor, which is returned."
    method(overwrite, *names)
    return public if names else with_method(public)


def alias(public: F, name: str) -> F:
    """Give an op of this module, its method and its in-place form if it has one, a second name."""
    if overwrite := getattr(Tensor, f"{public.__name__}_", None):
        method(overwrite, f"{name}_")
    return with_method(public, name)


def one_pass(function: Callable) -> Callable[..., Any]:
    """An elementwise formula for use inside ops: a single kernel on NumPy values, and ordinary ops on tensors."""
    formula = Formula(function, function.__code__.co_argcount)

    @functools.wraps(function)
    def apply(first: Any, *others: Any) -> Any:
        return function(first, *others) if isinstance(first, Tensor) else kernels.evaluate(formula, first, *others)

    return apply


@array_op("a check")
def _check(flags: Any, found: Any, *, message: str) -> tuple:
    if flags.device != "meta" and not flags.all():
        flags, found = kernels.to_host(flags), kernels.to_host(found)
        raise InputError(f"{message}, got {found[~flags].flat[0] if found.shape == flags.shape else found}")
    return ()


def require(holds: Tensor, values: Tensor, message: str) -> None:
    """Raise unless `holds` is true for all `values`: under vmap, in every sample."""
    refresh(values)
    _check(holds._innermost()._array, values._innermost()._array, message=message)


def axis(dim: int, ndim: int, name: str) -> int:
    """`dim` as a position from the start, or an error that names the op. A tensor without axes accepts 0 and -1."""
    if type(dim) is int and -ndim <= dim < ndim:
        return dim % ndim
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
        raise InputError(f"{name}: dims {dims} name an axis twice")
    return tuple(found) if ndim else ()


def sizes(given: tuple, name: str) -> tuple[int, ...]:
    """Integers passed one by one or as one sequence."""
    try:
        packed = len(given) == 1 and type(given[0]) is not int and isinstance(given[0], (tuple, Sequence))
        return tuple(map(operator.index, given[0] if packed else given))
    except TypeError:
        raise TypeError(f"{name}: expected whole numbers, got {given[0] if len(given) == 1 else given}") from None

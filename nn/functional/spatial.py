"""What the functions on (N, C, *spatial) tensors share."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from autodiff import Tensor, dtypes
from autodiff.core import Operand, as_operand
from autodiff.errors import DtypeError, InputError
from autodiff.ops.casting import POLICIES, listed
from autodiff.trees import map_leaves

Size = int | Sequence[int]
_P = ParamSpec("_P")
_R = TypeVar("_R")


def per_axis(value: Any, rank: int, what: str, least: int = 0) -> tuple[int, ...]:
    """One whole number, or one for each of `rank` spatial axes, as a tuple."""
    try:
        given = tuple(
            map(operator.index, value if isinstance(value, Sequence) or getattr(value, "ndim", False) else [value])
        )
    except TypeError:
        given = ()
    if len(given) not in (1, rank) or min(given) < least:
        raise InputError(f"{what} must be a whole number of at least {least}, or {rank} of them; got {value!r}")
    return given * (rank // len(given))


def hashable(value: Any) -> Any:
    """A size that may be a list or an array, fit to be a cache's key."""
    return tuple(value) if type(value) in (list, np.ndarray) else value


def check_float(x: Tensor, name: str) -> None:
    """Raise unless the kernels take this tensor's dtype."""
    if x._array.dtype not in dtypes.LAYER_FLOATS:
        raise DtypeError(f"{name}: expected floats of 16, 32 or 64 bits, got {x.dtype}")


def _of_rank(general: Callable, rank: int, name: str) -> Callable:
    """`general(name, input, ...)` as the public function `name`, for (N, C, *spatial) or, unbatched, (C, *spatial)."""

    def public(input: Operand, *args: Any, **kwargs: Any) -> Any:
        x = input if isinstance(input, Tensor) else as_operand(input)
        if len(x._array.shape) == rank + 2:
            return general(name, x, *args, **kwargs)
        if x.ndim != rank + 1:
            layout = ", ".join("DHW"[-rank:] if rank > 1 else "L")
            raise InputError(f"{name}: expected an input of shape (N, C, {layout}) or (C, {layout}), got {x.shape}")
        return map_leaves(lambda y: y.squeeze(0), general(name, x.unsqueeze(0), *args, **kwargs))

    # The signature shown is that of `general` without its first parameter.
    functools.update_wrapper(public, functools.partial(general, name), ())
    public.__name__ = public.__qualname__ = name
    public.__doc__, public.__module__ = general.__doc__, general.__module__
    return listed(public) if name in POLICIES else public


def each_rank(general: Callable[Concatenate[str, _P], _R], name: str) -> list[Callable[_P, _R]]:
    """The 1-D, 2-D and 3-D forms of a function; `name` has {} for the rank."""
    return [_of_rank(general, rank, name.format(rank)) for rank in (1, 2, 3)]

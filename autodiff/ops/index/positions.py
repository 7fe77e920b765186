"""Lists of positions: of nonzero elements, of flat indices, and of combinations."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from autodiff import dtypes
from autodiff.core import Operand, Tensor, as_operand
from autodiff.errors import InputError
from autodiff.ops.declare import function, op, require, sizes
from autodiff.ops.index.gathering import as_index
from autodiff.ops.shape.padding import pad
from autodiff.ops.tensors.conversion import constant_on_device_of


@op
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """`nonzero` in the shape (size, ndim): cut short, or with further rows of `fill_value`."""
    if size < 0:
        raise InputError(f"nonzero_static: size cannot be negative, got {size}")
    found = input.nonzero()[:size]
    return pad(found, (0, 0, 0, size - len(found)), value=fill_value)


@function
def unravel_index(indices: Operand, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    """The coordinates in a tensor of `shape`, one tensor for each axis, of `indices` into its flattened form."""
    given, lengths = as_operand(indices), sizes((shape,), "unravel_index")
    positions, total = as_index(given, "unravel_index"), math.prod(lengths)
    require((positions >= -total) & (positions < total), positions, f"unravel_index: shape {lengths} has no such index")
    return tuple(positions // math.prod(lengths[i + 1 :]) % length for i, length in enumerate(lengths))


@function
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row (r,) for each way to choose r elements of a vector, in the order of `itertools.combinations`."""
    if input.ndim != 1 or r < 0:
        raise InputError(f"combinations: expected a vector and r ≥ 0, got shape {input.shape} and r = {r}")
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    chosen = np.fromiter(itertools.chain.from_iterable(choose(range(len(input)), r)), dtypes.int64)
    return input[constant_on_device_of(chosen.reshape(-1, r) if r else chosen, input)]

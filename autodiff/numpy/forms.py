"""The table from NumPy's functions to their forms on tensors, and what those forms share."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from autodiff.core import Tensor
from autodiff.dtypes import bfloat16, float32
from autodiff.ops.elementwise import as_term
from autodiff.ops.shape.joining import stack

F = TypeVar("F", bound=Callable)

# A form has NumPy's parameter names, and leaves out the options that it does not support.
FUNCTIONS: dict[Callable, Callable] = {}


class Unsupported(TypeError):
    """Raised by a form for the value of an option that it does not support."""


def implements(*functions: Callable) -> Callable[[F], F]:
    """Enter a function in the table as the form of each of NumPy's `functions`."""

    def enter(form: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, form))
        return form

    return enter


def only(name: str, value: Any, *supported: Any) -> None:
    """Raise `Unsupported` unless the option `name` has one of the `supported` values."""
    if value not in supported:
        raise Unsupported(f"{name}={value!r}")


def tensors_in(values: Any) -> Iterator[Tensor]:
    """The tensors in nested lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def operand(value: Any) -> Tensor:
    """Anything that NumPy takes for an array, as a tensor. Lists may hold tensors."""
    if isinstance(value, list | tuple) and any(True for _ in tensors_in(value)):
        return stack([operand(item) for item in value])
    return as_term(value)


def operands(values: Any) -> list[Tensor]:
    """Each of `values` as a tensor, all of the dtype in which NumPy would join them."""
    tensors = [operand(value) for value in values]
    found = {x.dtype for x in tensors}
    # NumPy joins bfloat16 with few other dtypes.
    dtype = np.result_type(*(found - {bfloat16} | {float32} if {bfloat16} < found else found))
    return [x if x.dtype == dtype else x.to(dtype) for x in tensors]


def along(a: Any, axis: int | None) -> tuple[Tensor, int]:
    """`a` and `axis`, where None stands for the one axis of the flattened array."""
    return (operand(a).reshape(-1), 0) if axis is None else (operand(a), axis)


def values_of(value: Any) -> Any:
    """Nested lists and tuples with read-only arrays in place of tensors."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(values_of, value))
    return value.numpy() if isinstance(value, Tensor) else value

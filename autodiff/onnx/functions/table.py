"""The table of functions that are taken over, and what those who take them share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor, wrap
from autodiff.onnx.graph import FLOAT64, INT64, Value
from autodiff.onnx.sizes import example_of, map_sizes
from autodiff.onnx.tracer import Tracer
from autodiff.trees import leaves

TAKEN: dict[str, Callable[..., Any]] = {}


def takes(*names: str) -> Callable[[Callable], Callable]:
    """Declare what takes over the functions with these names. It may give NotImplemented, to leave a call alone."""

    def declare(function: Callable) -> Callable:
        TAKEN.update(dict.fromkeys(names, function))
        return function

    return declare


def meaning(tracer: Tracer, meanings: dict[str, dict], function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function with the example's numbers, and give the forms of its ops these options."""
    with tracer.changed(is_symbolic=False, meanings=meanings):
        return function(*example_of(args), **example_of(kwargs))


def made(tracer: Tracer, value: Value, function: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
    """The result of a call with the example's numbers, for which `value` stands in the graph."""
    with tracer.paused():
        result = function(*example_of(args), **example_of(kwargs))
        return tracer.bind(result if result._storage is None else result.clone(), value)


def as_tensor(tracer: Tracer, size: Any, beside: Any) -> Tensor:
    """A size as a tensor without axes, which widens no tensor among those `beside` it."""
    is_wide = any(isinstance(x, Tensor) and x._array.dtype == FLOAT64 for x in leaves(beside))
    dtype = (FLOAT64 if is_wide else dtypes.get_default_dtype()) if isinstance(size, float) else INT64
    return tracer.bind(wrap(np.array(size.example, dtype)), tracer.graph.value(size, dtype))


def as_numbers(given: Any) -> Any:
    """Arguments with a number or a size for each tensor of one element among them."""
    if isinstance(given, Tensor):
        return given.item() if math.prod(given._array.shape) == 1 else given.tolist()
    if isinstance(given, slice):
        return slice(*as_numbers((given.start, given.stop, given.step)))
    if isinstance(given, tuple | list):
        return [*map(as_numbers, given)]
    return given.item() if isinstance(given, np.generic) else given


def as_lengths(given: tuple, *named: Any) -> tuple:
    """Lengths that are passed one by one, as one sequence, or by keyword."""
    found = as_numbers(next((x for x in named if x is not None), given))
    return tuple(leaves(found))


def with_tensors(tracer: Tracer, arguments: Any) -> Any:
    """Arguments with a tensor for each size."""
    return map_sizes(lambda size: as_tensor(tracer, size, arguments), arguments)

"""What a float or an array is inside a transform: a tensor whose methods mean what an array's do."""

from collections.abc import Callable
from typing import Any

from autodiff.core import Tensor
from autodiff.dtypes import precision
from autodiff.ops.memory import part_from_tape
from autodiff.ops.overriding import disabled


class NumpyTensor(Tensor):
    """A tensor with NumPy's meanings for `std`, `max`, `size`, `transpose` and so on. What it computes is one too.

    The library's own code sees a plain tensor, so that every op and layer takes one unconverted.
    """

    __torch_function__ = staticmethod(disabled)


def in_double(function: Callable, args: Any, kwargs: dict) -> Any:
    """Call `function` while integers and Python floats become float64, as they do in NumPy."""
    before, precision.numpy = precision.numpy, True
    try:
        return function(*args, **kwargs)
    finally:
        precision.numpy = before


def overwritable(tensor: Tensor) -> Tensor:
    """`tensor`, ready for a write. NumPy code may overwrite any array, even one that backward will need."""
    if type(tensor) is NumpyTensor:
        part_from_tape(tensor)
    return tensor


def marked(result: Any, given: Any) -> Any:
    """`result`, with its new tensors made NumpyTensors. Those among `given` belong to the caller, and stay."""
    if type(result) is Tensor:
        for value in given:
            if value is result:
                return result
        result.__class__ = NumpyTensor
    elif isinstance(result, tuple | list):
        for item in result:
            marked(item, given)
    return result

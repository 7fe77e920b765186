"""The tensors that NumPy code is given: in place of a float or an array inside a transform, and in a user's rule."""

import sys
from collections.abc import Callable
from typing import Any

from autodiff.core import Tensor
from autodiff.dtypes import precision
from autodiff.marks import trust_in
from autodiff.ops.memory import part_from_tape
from autodiff.ops.overriding import disabled

# With one of these, a method has PyTorch's meaning.
PYTORCH_KEYWORDS = frozenset(("dim", "keepdim", "dim0", "dim1", "start_dim", "end_dim", "unbiased", "descending"))
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
OPERATORS = [*ARITHMETIC, *(f"r{name}" for name in ARITHMETIC), "lt", "le", "gt", "ge", "eq", "ne"]
OPERATORS += ["neg", "abs", "invert", "divmod", "lshift", "rshift"]


class NumpyTensor(Tensor):
    """A tensor with NumPy's meanings for `std`, `max`, `size`, `transpose` and so on. What it computes is one too.

    The library's own code sees a plain tensor, so that every op and layer takes one unconverted.
    """

    __torch_function__ = staticmethod(disabled)


class RuleTensor(Tensor):
    """An argument of a primitive's rule, whose author may have either library in mind. What it computes is one too."""

    __torch_function__ = staticmethod(disabled)


def called_by_library() -> bool:
    """Whether the caller's caller is an op or a layer, all of which are written to PyTorch's meanings."""
    frame = sys._getframe(1).f_back
    return frame is not None and trust_in(frame.f_globals.get("__file__")) is not None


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


def marked(result: Any, given: Any, kind: type = NumpyTensor) -> Any:
    """`result`, with its new tensors made objects of `kind`. Those among `given` belong to the caller, and stay."""
    if type(result) is Tensor:
        for value in given:
            if value is result:
                return result
        result.__class__ = kind
    elif isinstance(result, tuple | list):
        for item in result:
            marked(item, given, kind)
    return result


def marked_like(result: Any, given: Any) -> Any:
    """`marked`, if one of the tensors `given` is a NumpyTensor or a RuleTensor."""
    for kind in (NumpyTensor, RuleTensor):
        if kind in map(type, given):
            return marked(result, given, kind)
    return result

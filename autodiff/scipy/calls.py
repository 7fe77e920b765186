"""What the public functions of `autodiff.scipy` share: they take arrays or tensors, and answer in kind."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

from autodiff.core import Tensor
from autodiff.numpy.calls import call_form
from autodiff.numpy.forms import operand, tensors_in
from autodiff.ops.casting import uncast
from autodiff.ops.effects import recorder
from autodiff.ops.tensors.numpy_tensor import in_double, marked, marked_like
from autodiff.transforms.boundary import like_inputs
from autodiff.trees.parameters import leaves

F = TypeVar("F", bound=Callable)


def like_scipy(function: F) -> F:
    """Make a function of tensors public. While it runs, Python's numbers and integer arrays become float64.

    Its results are plain tensors if its tensor arguments all are. Without any, they are NumPy's values, unless that
    would drop a gradient or stop a recording. Otherwise they are NumpyTensors.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        result = in_double(function, args, kwargs)
        (marked_like if given else marked)(leaves(result), given)
        return result if given or recorder() else like_inputs(result, ())

    return cast(F, call)


def in_place_of(module: ModuleType, name: str | None = None) -> Callable[[F], F]:
    """Make a function of tensors stand for its namesake, or for `name`, in one of SciPy's modules.

    SciPy takes the calls without a tensor, except in a recording, which could not replay its native code. It also
    takes those for which the function raises `Unsupported`, unless that would drop a gradient.
    """

    def declare(function: F) -> F:
        original, form = getattr(module, name or function.__name__), uncast(function)
        title = f"ad.{module.__name__}.{name or function.__name__}"

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if next(tensors_in((*args, *kwargs.values())), None) is not None:
                return call_form(original, title, form, args, kwargs)
            return (
                marked(call_form(original, title, form, args, kwargs), ()) if recorder() else original(*args, **kwargs)
            )

        return cast(F, call)

    return declare


def taking_lists(function: F) -> F:
    """Let a function of tensors take lists that hold tensors, which it is given stacked."""

    def stacked(value: Any) -> Any:
        return operand(value) if isinstance(value, list | tuple) and any(True for _ in tensors_in(value)) else value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(stacked, args), **{name: stacked(value) for name, value in kwargs.items()})

    return cast(F, call)


def rest_of(module: ModuleType) -> Callable[[str], Any]:
    """The `__getattr__` that gives SciPy's own member where we have none. It serves arrays, and refuses gradients."""

    def member(name: str) -> Any:
        if name not in module.__all__:
            raise AttributeError(f"module 'autodiff.{module.__name__}' has no attribute {name!r}")
        return getattr(module, name)

    return member

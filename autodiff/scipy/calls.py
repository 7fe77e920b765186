"""What the public functions of `autodiff.scipy` share: they take arrays or tensors, and answer in kind."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from autodiff.core import Tensor
from autodiff.ops.effects import recorder
from autodiff.ops.tensors.numpy_tensor import NumpyTensor, in_double, marked
from autodiff.transforms.boundary import like_inputs
from autodiff.trees import leaves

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
        if given and NumpyTensor not in map(type, given):
            return result
        marked(leaves(result), given)
        return result if given or recorder() else like_inputs(result, ())

    return cast(F, call)

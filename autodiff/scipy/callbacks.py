"""A user's function as SciPy's solvers call it, on arrays, and as its derivatives need it, on tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor, as_operand, mode, using, wrap
from autodiff.errors import DtypeError
from autodiff.ops.effects import forbid_replay
from autodiff.ops.shape.joining import stack
from autodiff.ops.tensors.numpy_tensor import NumpyTensor, in_double, marked
from autodiff.transforms.batching import vmap
from autodiff.transforms.programs import is_tracked
from autodiff.trees import leaves


def as_one_tensor(value: Any) -> Tensor:
    """A tensor in double precision, from a number, an array, a tensor, or nested lists of those."""
    if isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in leaves(value)):
        value = stack([as_one_tensor(item) for item in value])
    x = value if isinstance(value, Tensor) else as_operand(np.array(value))
    return x.to(dtypes.complex128 if x.dtype in dtypes.COMPLEX else dtypes.float64)


def values_of(x: Any) -> Any:
    """A copy of the values of whatever `as_one_tensor` takes: an array, or a NumPy scalar."""
    return np.array(as_one_tensor(x)._values("a solver"))[()]


class Run:
    """One call of a solver. It notes whether anything that SciPy was given had a gradient.

    As under `like_scipy`, users see plain tensors if all the tensors among the solver's `arguments` are, and else
    NumpyTensors.
    """

    def __init__(self, *arguments: Any) -> None:
        forbid_replay("it calls one of SciPy's solvers")
        self._given = [x for x in leaves(arguments) if isinstance(x, Tensor)]
        self._is_plain = bool(self._given) and NumpyTensor not in map(type, self._given)
        self.is_tracked = False

    def values(self, x: Any) -> Any:
        """`values_of` something that the solution depends on."""
        x = as_one_tensor(x)
        self.is_tracked = self.is_tracked or is_tracked(x)
        return np.array(x._values("a solver"))[()]

    def _shown(self, x: Any) -> Any:
        """A user's own copy of a tensor."""
        if not isinstance(x, Tensor):
            return x
        return x.clone() if self._is_plain else marked(x.clone(), ())

    def on_tensors(self, function: Callable, args: Any = ()) -> Callable[..., Tensor]:
        """`function(*given, *args)`, as a function of the tensors or floats `given`, to one real tensor."""

        def call(*given: Any) -> Tensor:
            result = as_one_tensor(in_double(function, (*map(self._shown, given), *args), {}))
            if result.dtype in dtypes.COMPLEX and is_tracked(result):
                raise DtypeError("a solver differentiates only real functions: split this one into its two parts")
            return result

        return call

    def on_arrays(self, function: Callable, args: Any = (), *, timed: bool = False) -> Callable[..., Any]:
        """The same for SciPy to call. If `timed`, the first argument is a time, and stays a float."""
        on_tensors = self.on_tensors(function, args)

        def call(*given: Any) -> Any:
            with using(grad=mode.grad and not self.is_tracked):  # one tracked result has told all there is to know
                return self.values(on_tensors(*given[:timed], *(wrap(np.array(x)[()]) for x in given[timed:])))

        return call

    def helper(self, function: Any, args: Any = (), *, timed: bool = False) -> Any:
        """`on_arrays` for what only guides the solver, such as a Jacobian. What cannot be called stays as it is."""
        if not callable(function):
            return values_of(function) if isinstance(function, Tensor) else function

        def call(*given: Any) -> Any:
            shown = [*given[:timed], *(self._shown(wrap(np.array(x)[()])) for x in given[timed:])]
            result = in_double(function, (*shown, *args), {})
            return values_of(result) if any(isinstance(x, Tensor) for x in leaves(result)) else result

        return call

    def answer(self, result: Any) -> Any:
        """A tensor, or SciPy's own value, as the caller gets it."""
        if not isinstance(result, Tensor):
            return self._shown(wrap(np.array(result)[()])) if self._given else result
        return self._shown(result)


def at_each(function: Callable[..., Tensor], points: Tensor, *others: Tensor, are_tracked: bool) -> Tensor:
    """`function(points[i], others[0][i], ...)` for each i, stacked.

    One call under `vmap` does it, unless the function needs its arguments' values, as for an `if` or `math.sin`. Then
    it is called for each point, with a float if the points have no gradient.
    """
    try:
        return vmap(function)(points, *others)
    except Exception:  # if the function itself is at fault, it raises again below
        pass
    results = [function(*row) for row in zip(points if are_tracked else points.tolist(), *others, strict=True)]
    # The extra row makes the stack depend on the points, so that a `Program` captures each result, and not all as one.
    return stack([*results, points[0].expand(results[0].shape)])[:-1]

"""The transforms as `torch.autograd.functional` spells them. `inputs` is a tensor or a tuple of tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.core import leading_to, using
from autodiff.ops.index.writes import undoing_writes
from autodiff.ops.tensors.creation import ones_like
from autodiff.transforms import forward, jacobians, reverse
from autodiff.trees import leaves, map_leaves


def _of_one(func: Callable, inputs: Any, strict: bool, pairwise: bool = False) -> Callable:
    """`func` of one argument. With `strict`, each output must use an input, and the reverse; or each must use each."""

    def f(x: Any) -> Any:
        return func(*x) if isinstance(x, tuple) else func(x)

    if strict:
        with undoing_writes():
            linear = reverse.Linearization(f, inputs, False, "strict=True")
        roots = [root for root in linear.roots if root]
        users = [leading_to(roots, [target]) if target else set() for target in linear.targets]
        uses = np.array([[root in nodes for nodes in users] for root in linear.roots])
        if not (uses.all() if pairwise else uses.any(0).all() and uses.any(1).all()):
            unused = ~uses if pairwise else ~uses.any(0) | ~uses.any(1, keepdims=True)
            output, given = np.argwhere(unused)[0]
            raise RuntimeError(f"output {output} is independent of input {given}, which strict=True forbids")
    return f


def _direction(v: Any, like: Any) -> Any:
    if v is None and sum(x.numel() for x in leaves(like)) != 1:
        raise ValueError("v may be left out only where it has one element")
    return map_leaves(ones_like, like) if v is None else v


def jacobian(
    func: Callable,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The Jacobian, (*output shape, *input shape). It is always vectorized."""
    transform = jacobians.jacfwd if strategy == "forward-mode" else jacobians.jacrev
    with using(grad=create_graph):
        return transform(_of_one(func, inputs, strict, pairwise=True))(inputs)


def hessian(
    func: Callable,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The Hessian of a function that returns one element, (*input shape, *input shape)."""
    f = _of_one(func, inputs, strict)
    gradient = reverse.grad(lambda x: f(x).reshape(()))
    packed = (lambda *xs: gradient(xs)) if isinstance(inputs, tuple) else gradient
    return jacobian(packed, inputs, create_graph, strict, strategy=outer_jacobian_strategy)


def vjp(func: Callable, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> tuple:
    """The value, and `v` times the Jacobian."""
    with using(grad=create_graph):
        value, pullback = reverse.vjp(_of_one(func, inputs, strict), inputs)
        return value, pullback(_direction(v, value))[0]


def jvp(func: Callable, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> tuple:
    """The value, and the Jacobian times `v`."""
    with using(grad=create_graph):
        return forward.jvp(_of_one(func, inputs, strict), (inputs,), (_direction(v, inputs),))


def hvp(func: Callable, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> tuple:
    """The value of a function that returns one element, and its Hessian times `v`."""
    f = _of_one(func, inputs, strict)
    gradient = reverse.grad(lambda x: ((y := f(x)).reshape(()), y), has_aux=True)
    if strict:
        _of_one(lambda *xs: gradient(xs if isinstance(inputs, tuple) else xs[0])[0], inputs, strict)
    with using(grad=create_graph):
        _, pullback, value = reverse.vjp(gradient, inputs, has_aux=True)
        return value, pullback(_direction(v, inputs))[0]


vhp = hvp
"""The same as `hvp`, since a Hessian is symmetric."""

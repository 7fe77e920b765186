"""The transforms under the names of `torch.func`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from autodiff import marks
from autodiff.core import Tensor
from autodiff.ops.shape.joining import stack
from autodiff.ops.tensors.creation import zeros_like
from autodiff.transforms.batching import vmap
from autodiff.transforms.forward import jvp
from autodiff.transforms.jacobians import hessian, jacfwd, jacrev
from autodiff.transforms.modules import functional_call
from autodiff.transforms.reverse import Argnums, grad, value_and_grad, vjp
from autodiff.trees import map_leaves

__all__ = ["functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "vjp", "vmap"]
__all__ += ["debug_unwrap", "functionalize", "linearize", "stack_module_state"]


def grad_and_value(func: Callable, argnums: Argnums = 0, has_aux: bool = False) -> Callable:
    """`value_and_grad`, with the gradient first."""
    both = value_and_grad(func, argnums, has_aux)

    @marks.transform
    @functools.wraps(func)
    def reordered(*args: Any, **kwargs: Any) -> tuple:
        return both(*args, **kwargs)[::-1]

    return reordered


def stack_module_state(models: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and the buffers of like modules, by name, stacked into new leaves: an ensemble for `vmap`."""
    if len({(type(model), model.training) for model in models}) != 1:
        raise ValueError("stack_module_state: expected modules of one class, all training or all in evaluation")

    def stacked(states: list[dict]) -> dict[str, Any]:
        if any(state.keys() != states[0].keys() for state in states):
            raise ValueError("stack_module_state: the modules differ in the names of their tensors")
        return {
            name: stack([state[name].detach() for state in states]).requires_grad_(first.requires_grad)
            for name, first in states[0].items()
        }

    parameters = stacked([dict(model.named_parameters()) for model in models])
    return parameters, stacked([dict(model.named_buffers()) for model in models])


def linearize(func: Callable, *primals: Any) -> tuple[Any, Callable]:
    """`func(*primals)`, and a function that gives its derivative along any tangents without calling it again."""
    value, pullback = vjp(func, *primals)
    # The pullback is linear, so its own pullback, taken anywhere, is the derivative.
    _, pushforward = vjp(pullback, map_leaves(zeros_like, value))
    return value, marks.transform(lambda *tangents: pushforward(tangents)[0])


def functionalize(func: Callable, *, remove: str = "mutations") -> Callable:
    """`func` itself. PyTorch removes writes for its tracers; our transforms and `compile` take them as they are."""
    if remove not in ("mutations", "mutations_and_views"):
        raise ValueError(f"functionalize: remove is 'mutations' or 'mutations_and_views', not {remove!r}")
    return func


def debug_unwrap(tensor: Tensor, *, recurse: bool = True) -> Tensor:
    """What a tensor inside transforms stands for, such as the whole batch under `vmap`: for printing only."""
    return tensor._innermost() if recurse or tensor._trace is None else tensor._trace.value

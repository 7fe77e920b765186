"""The transforms under the names of `torch.func`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from autodiff import marks
from autodiff.ops.shape.joining import stack
from autodiff.transforms.batching import vmap
from autodiff.transforms.forward import jvp
from autodiff.transforms.jacobians import hessian, jacfwd, jacrev
from autodiff.transforms.modules import functional_call
from autodiff.transforms.reverse import Argnums, grad, value_and_grad, vjp

__all__ = ["functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "vjp", "vmap"]
__all__ += ["stack_module_state"]


def grad_and_value(f: Callable, argnums: Argnums = 0, has_aux: bool = False) -> Callable:
    """`value_and_grad`, with the gradient first."""
    both = value_and_grad(f, argnums, has_aux)

    @marks.transform
    @functools.wraps(f)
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

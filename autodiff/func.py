"""The transforms under the names of `torch.func`."""

import functools
from collections.abc import Callable
from typing import Any

from autodiff.transforms.batching import vmap
from autodiff.transforms.forward import jvp
from autodiff.transforms.jacobians import hessian, jacfwd, jacrev
from autodiff.transforms.modules import functional_call
from autodiff.transforms.reverse import Argnums, grad, value_and_grad, vjp

__all__ = ["functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "vjp", "vmap"]


def grad_and_value(f: Callable, argnums: Argnums = 0, has_aux: bool = False) -> Callable:
    """`value_and_grad`, with the gradient first."""
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f)
    def reordered(*args: Any, **kwargs: Any) -> tuple:
        return both(*args, **kwargs)[::-1]

    return reordered

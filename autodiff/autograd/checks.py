"""`ad.gradcheck` with PyTorch's keywords and its `rtol`. It checks the inputs that require grad."""

from collections.abc import Callable
from typing import Any

from autodiff.autograd.finite_differences import GradcheckError
from autodiff.autograd.finite_differences import gradcheck as check
from autodiff.core import Tensor

_IGNORED = {
    "nondet_tol", "check_undefined_grad", "check_grad_dtypes", "check_batched_grad", "check_batched_forward_grad",
    "check_backward_ad", "gen_non_contig_grad_outputs",
}  # fmt: skip


def _run(func: Callable, inputs: Any, order: int, given: dict[str, Any], **options: Any) -> bool:
    inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    moving = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad]

    def f(*xs: Tensor) -> Any:
        return func(*(xs[moving.index(i)] if i in moving else x for i, x in enumerate(inputs)))

    raises = given.pop("raise_exception", True)
    names = {"fast_mode": "fast", "check_forward_ad": "forward", "check_fwd_over_rev": "forward"}
    options |= {"rtol": 1e-3} | {names.get(k, k): v for k, v in given.items() if k not in _IGNORED}
    try:
        return check(f, [inputs[i] for i in moving], order, **options)
    except GradcheckError:
        if raises:
            raise
        return False


def gradcheck(func: Callable, inputs: Any, **options: Any) -> bool:
    """Check first derivatives. It takes `eps`, `atol`, `rtol`, `raise_exception`, `fast_mode`, `check_forward_ad`."""
    return _run(func, inputs, 1, options)


def gradgradcheck(func: Callable, inputs: Any, grad_outputs: Any = None, **options: Any) -> bool:
    """Check first and second derivatives, with the options of `gradcheck`."""
    return _run(func, inputs, 2, options, grad_outputs=grad_outputs)

"""`gradcheck`: which tensors are checked, and the tests that each order goes through."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.autograd.finite_differences.flattening import FlatFunction, flatten, random_vector
from autodiff.autograd.finite_differences.searches import judge_column, search_directions, search_elements
from autodiff.autograd.finite_differences.verdicts import BACKWARD, FORWARD, RECORDED, Judge
from autodiff.core import Handler, Op, Tensor, using
from autodiff.ops.tensors.conversion import cast
from autodiff.transforms.boundary import as_argument, is_differentiable, to_tensor
from autodiff.transforms.modules import swapped
from autodiff.trees.parameters import leaves, refill

# Up to this many input and output elements, random directions save no time.
_FEW_ELEMENTS = 32


class double_precision(Handler):
    """Run every op in float64 or complex128, whatever its inputs are."""

    state, values = dtypes.precision, {"double": True}

    def convert(self, op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs if op is cast else [x.to(dtypes.widened(x.dtype)) if isinstance(x, Tensor) else x for x in inputs]


def _check(judge: Judge, forward: bool, fast: bool, rng: np.random.Generator) -> None:
    """Test the first derivative of the judge's function."""
    f = judge.function
    if not f.inputs.size or not f.outputs.size:
        return
    seed = random_vector(rng, f.outputs.size)
    # The Jacobian's rows come from gradients of 0 and 1, for which `g * g` and `abs(g)` pass for `g`.
    gradient = judge.require_proportional(seed)
    judge.require_additive(seed, random_vector(rng, f.outputs.size))
    if fast and f.inputs.size + f.outputs.size > _FEW_ELEMENTS:
        search_directions(judge, forward, rng)
    else:
        jacobians = {BACKWARD: f.backward(np.eye(f.outputs.size))}
        if forward:
            jacobians[FORWARD] = np.array([*map(f.forward, np.eye(f.inputs.size))]).T
        search_elements(judge, jacobians)
    if f.order == 1:
        judge.require_visible(seed, gradient, f.scales.clip(min=1) * random_vector(rng, f.inputs.size))


def _check_recorded(judge: Judge, seed: np.ndarray) -> None:
    """Higher orders may take other code than the first, whose own derivative would agree with it even if wrong."""
    f = judge.function
    (plain,), (recorded,) = f.backward([seed]), f.backward([seed], create_graph=True)
    gaps = np.nan_to_num(abs(recorded - plain) / (abs(plain) + 1e-6 * f.inputs.typical(plain)), nan=np.inf)
    for span in f.inputs.spans:
        if gaps[span].max(initial=0) > judge.rtol:
            judge_column(judge, RECORDED, span.start + int(gaps[span].argmax()), seed)


def gradcheck(
    f: Callable,
    inputs: Any,
    order: int = 1,
    *,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float = 1e-5,
    forward: bool = False,
    fast: bool = False,
    grad_outputs: Sequence[Any] | None = None,
) -> bool:
    """Compare the derivatives of `f(*inputs)`, up to `order`, with central differences.

    Every float or complex leaf of `inputs` is checked, and if `f` is a module, so are its trainable parameters. Every
    op inside runs in double precision, and whatever `f` writes in place, random state included, is restored after each
    evaluation. Returns True, or raises `GradcheckError` with the input, the position, both values and the cause.

    eps: the step. By default each input element gets the one that suits it.
    atol, rtol: a derivative may be off by `atol + rtol * abs(difference)`. By default `atol` is the measured error of
        the difference, so the units of the inputs and outputs do not matter.
    forward: check forward mode as well.
    fast: compare along random directions, in a few evaluations for each input instead of two for each element.
    grad_outputs: the outputs' gradients at which the second order is checked; random by default.
    """
    if order < 1 or not (eps is None or eps > 0):
        raise ValueError(f"gradcheck: order must be at least 1 and eps positive, got {order} and {eps}")
    if not (rtol >= 0 and (atol is None or atol >= 0)):
        raise ValueError(f"gradcheck: atol and rtol cannot be negative, got {atol} and {rtol}")
    inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    given = {
        f"input {i}" + (f", leaf {k}" if leaf is not x else ""): leaf
        for i, x in enumerate(inputs)
        for k, leaf in enumerate(leaves(x))
    }
    variables = {name: to_tensor(x) for name, x in given.items() if is_differentiable(x)}
    if hasattr(f, "named_parameters"):
        variables |= {f"parameter {name}": p for name, p in f.named_parameters() if p.requires_grad}
    if not variables:
        raise ValueError("gradcheck: there is no float or complex input or parameter to check")

    def call(*tensors: Tensor) -> list[Tensor]:
        values = dict(zip(variables, tensors, strict=True))
        arguments = [as_argument(values[name].clone(), x) if name in values else x for name, x in given.items()]
        # Parameters reach `f` through the module that holds them, even those that were passed as inputs.
        with swapped([(x, values[name]) for name, x in variables.items() if x.requires_grad and x.is_leaf]):
            return [to_tensor(y).clone() for y in leaves(f(*refill(inputs, arguments))) if is_differentiable(y)]

    rng = np.random.default_rng(0)
    with double_precision(), using(grad=True), np.errstate(all="ignore"):
        judge = Judge(FlatFunction(call, variables), eps, atol, rtol)
        judge.require_repeatable()
        _check(judge, forward, fast, rng)
        for done in range(1, order):
            if done == 1 and grad_outputs is not None:
                seed = flatten([to_tensor(g) for g in leaves(grad_outputs)])
            else:
                seed = random_vector(rng, judge.function.outputs.size)
            _check_recorded(judge, seed)
            judge = Judge(judge.function.gradient(seed), eps, atol, rtol)
            _check(judge, forward, fast, rng)
    return True

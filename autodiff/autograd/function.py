"""PyTorch's way to declare an op, as a class, on top of `ad.primitive`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.core.gradients import conjugated
from autodiff.core.modes import using
from autodiff.core.tensor import Tensor, as_operand, wrap
from autodiff.transforms.boundary import is_differentiable
from autodiff.transforms.custom import UserOp
from autodiff.transforms.levels import zeros_for
from autodiff.transforms.trees import leaves


class FunctionCtx:
    """What `forward` leaves for `backward`: saved tensors, and any attributes."""

    saved_tensors: tuple = ()
    needs_input_grad: tuple[bool, ...] = ()
    _constant: tuple = ()
    _materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors as `saved_tensors`. Only inputs and outputs among them allow higher orders."""
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Does nothing: forward mode follows from `backward`, so a static `jvp` is never called."""

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Raises: the inputs of `forward` are read-only."""
        raise RuntimeError("mark_dirty: forward cannot write its inputs; return a new tensor, and use that result")

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """Make these outputs take no gradient."""
        self._constant = outputs

    def set_materialize_grads(self, value: bool) -> None:
        """Whether an output that no gradient reached gives `backward` zeros (the default) or None."""
        self._materialize = value


class _Call:
    """One `apply`. Under vmap it runs once for each sample, so its op also returns the number of the run."""

    def __init__(self, function: Any, args: tuple) -> None:
        self.function, self.places = function, [i for i, x in enumerate(args) if isinstance(x, Tensor)]
        self.needs = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
        self.args = [None if isinstance(x, Tensor) else x for x in args]
        # For each run: the context's attributes, and each saved tensor, or its position among inputs and outputs.
        self.runs: list[tuple[dict, list]] = []

    def forward(self, *arrays: np.ndarray) -> tuple:
        ctx, inputs, args = FunctionCtx(), list(map(wrap, arrays)), list(self.args)
        ctx.needs_input_grad = self.needs
        for place, x in zip(self.places, inputs, strict=True):
            args[place] = x
        with using(grad=False):
            if hasattr(self.function, "setup_context"):
                result = self.function.forward(*args)
                self.function.setup_context(ctx, tuple(args), result)
            else:
                result = self.function.forward(ctx, *args)
        self.single = not isinstance(result, tuple)
        outputs = [result] if self.single else list(result)
        constant = vars(ctx).pop("_constant", ())
        self.constant = [any(y is x for x in constant) for y in outputs]
        positions = {id(x): i for i, x in enumerate([*inputs, *outputs]) if x is not None}
        saved = [positions.get(id(x), x) for x in vars(ctx).pop("saved_tensors", ())]
        self.runs.append((vars(ctx), saved))
        return *outputs, np.int64(len(self.runs) - 1)

    def is_opaque(self) -> bool:
        """Whether the context holds values that depend on the inputs, with no history to say how."""
        attributes, saved = self.runs[0]
        own = {name: x for name, x in attributes.items() if name not in ("needs_input_grad", "_materialize")}
        kept = [x for x in leaves([own, saved]) if not any(x is arg for arg in leaves(self.args))]
        plain = all(x is None or isinstance(x, int | str | np.dtype | Tensor) for x in kept)
        if not plain or any(map(is_differentiable, kept)):
            return True
        return len(self.runs) > 1 and (any(isinstance(x, Tensor) for x in kept) or self.runs[1:] != self.runs[:-1])

    def backward(self, g: tuple, inputs: list, out: tuple) -> list:
        run = 0
        if self.is_opaque():
            g = tuple(x if x is None else x.detach() for x in g)
            run = out[-1].item() if len(self.runs) > 1 else 0
        ctx, (attributes, saved), known = FunctionCtx(), self.runs[run], [*inputs, *out]
        vars(ctx).update(attributes)
        ctx.saved_tensors = tuple(known[x].clone() if type(x) is int else x for x in saved)
        seeds = [
            conjugated(x) if x is not None else zeros_for(y).clone() if ctx._materialize and y is not None else None
            for x, y in zip(g[:-1], out, strict=False)
        ]
        found = self.function.backward(ctx, *seeds)
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) < len(self.args) or any(x is not None for x in found[len(self.args) :]):
            raise ValueError(
                f"{self.function.__name__}.backward gave {len(found)} gradients for {len(self.args)} inputs"
            )
        return [None if found[i] is None else conjugated(as_operand(found[i])) for i in self.places]


class Function:
    """Subclass it with static `forward(ctx, *args)` and `backward(ctx, *gradients)`, and call `apply(*args)`.

    With a static `setup_context(ctx, inputs, output)`, `forward` takes no `ctx`.
    """

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Run `forward`, and record it as one op."""
        call = _Call(cls, args)

        def run(*inputs: np.ndarray) -> tuple:
            return call.forward(*inputs)

        run.__name__, run.__module__ = cls.__name__, cls.__module__
        op = UserOp(run, {}, joint=lambda g, inputs, out: call.backward(g, inputs, out))
        op.made_of_ops = True
        *outputs, _ = op(*(args[i] for i in call.places)) if call.places else map(as_operand, run())
        outputs = [y.detach() if constant else y for y, constant in zip(outputs, call.constant, strict=True)]
        return outputs[0] if call.single else tuple(outputs)


def once_differentiable(backward: Callable) -> Callable:
    """Mark a `backward` as opaque code, so that higher orders raise."""

    @functools.wraps(backward)
    def opaque(ctx: FunctionCtx, *gradients: Any) -> Any:
        with using(grad=False):
            return backward(ctx, *(g if g is None else g.detach() for g in gradients))

    return opaque

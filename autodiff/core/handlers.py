"""Handlers: whatever changes or watches how ops run. Each thread has a stack of them.

`dispatch` takes an op through the hooks in the order in which `Handler` lists them. Those that are given `proceed` wrap
the handlers further out, and at last the op itself.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from autodiff import kernels
from autodiff.blocks import Block
from autodiff.core.modes import anywhere, mode, using
from autodiff.core.tape import Node, Op
from autodiff.kernels import quietly

if TYPE_CHECKING:
    from autodiff.core.backward import Sweep
    from autodiff.core.tensor import Tensor


class Handler(Block):
    """A context manager that is on this thread's stack for the length of its block. Each hook defaults to no change."""

    state: Any = mode
    values: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    # Whether the hooks below are called. A `Level` has a hook of its own, and sees only the tensors that it traces.
    intercepts = True

    def __enter__(self) -> Self:
        handlers = mode.handlers
        here, everywhere = (mode.intercepting, anywhere) if self.intercepts else ([], [])
        self._begin(self.values, *[partial(stack.remove, self) for stack in (handlers, here, everywhere)])
        handlers += [self]  # not calls, after which Python would look for Ctrl-C
        here += [self]
        everywhere += [self]
        return self

    def convert(self, op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
        """The inputs to use instead, such as in another dtype. Views and writes, which must alias theirs, skip this."""
        return inputs

    def apply(self, op: Op, inputs: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        """Run an op on tensors that no transform traces, and record it on the tape."""
        return proceed(op, inputs, params)

    def compute(self, op: Op, arrays: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        """Find an op's value on arrays."""
        return proceed(op, arrays, params)

    def backward(self, sweep: "Sweep", proceed: Callable[["Sweep"], None]) -> None:
        """Run a backward pass."""
        proceed(sweep)

    def fused_gradients(self, node: Node, g: Any, needs: tuple[bool, ...]) -> Sequence | None:
        """In a backward pass on tensors, what a node's `first_order` rule gives, if this handler can run that."""
        return None

    def on_values(self, tensor: "Tensor", asker: str) -> None:
        """Python is about to read a tensor's values."""

    def on_gradient(self, tensor: "Tensor", assigning: bool) -> None:
        """A tensor's `grad` is about to be read or assigned."""

    def on_reorder(self, tensor: "Tensor", ordered: Any) -> None:
        """A tensor's storage has moved to the array `ordered`."""


def without(handlers: Collection[Handler], **values: Any) -> using:
    """A block in which these handlers are off the stack, and other fields of `mode` have `values`."""
    others = [handler for handler in mode.handlers if handler not in handlers]
    return using(handlers=others, intercepting=[handler for handler in others if handler.intercepts], **values)


def through_handlers(hook: str, last: Callable[..., Any], *arguments: Any) -> Any:
    """Call a hook of the innermost handler, whose `proceed` is that of the next, and so on down to `last`."""
    for handler in mode.intercepting:
        last = partial(getattr(handler, hook), proceed=last)
    return last(*arguments)


def run_forward(op: Op, arrays: Sequence[Any], params: dict) -> Any:
    """The end of the `compute` hooks."""
    return quietly(op.forward, *arrays, **params)


class ArrayOp(Op):
    """An op with no derivative, which is called on tensors' arrays: a copy, a check, an optimizer's step.

    All such work must be an op, or a recording would miss it.
    """

    def __init__(self, name: str, forward: Callable[..., Any]) -> None:
        self.name, self.forward = name, forward

    def __call__(self, *arrays: Any, **params: Any) -> Any:
        if anywhere and mode.intercepting:
            return through_handlers("compute", run_forward, self, arrays, params)
        return self.forward(*arrays, **params)


def array_op(name: str) -> Callable[[Callable], ArrayOp]:
    """Declare an `ArrayOp`. Positional parameters are arrays, and keyword-only ones are options."""
    return partial(ArrayOp, name)


copy_array = ArrayOp("copy", kernels.copy)

"""Running a model to look inside it, and leaving it as it was."""

import contextlib
from collections.abc import Callable, Iterator

from autodiff.core import using
from autodiff.ops.index.writes import undoing_writes

from ..module import Module
from ..module.hooks import forget_empty_tables


@contextlib.contextmanager
def probing(model: Module, before: Callable | None, after: Callable) -> Iterator[None]:
    """Call `before(name, module)` and `after(name, module, output)` around each module's calls in this block.

    Nothing is recorded or replayed, and writes, as to running statistics and the random state, are undone.
    """
    if not isinstance(model, Module):
        raise TypeError(f"expected a module, got {type(model).__name__}")

    def attach(name: str, module: Module) -> None:
        stack.callback(forget_empty_tables, module)
        if before is not None:
            stack.enter_context(module.register_forward_pre_hook(lambda *_: before(name, module), prepend=True))
        stack.enter_context(module.register_forward_hook(lambda _, args, output: after(name, module, output)))

    with contextlib.ExitStack() as stack, undoing_writes(), using(grad=False):
        for name, module in model.named_modules():
            attach(name or type(module).__name__, module)
        yield

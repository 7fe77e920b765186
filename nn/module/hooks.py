"""A module's hooks, and calling a module that has some."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from autodiff import Tensor
from autodiff.autograd import RemovableHandle
from autodiff.extending import register
from autodiff.ops.neural.backward_hooks import watched

if TYPE_CHECKING:
    from .base import Module


class Hooks:
    """A module's hooks of each kind, as (function, flag) by handle.

    The flag says that a hook around a call takes keyword arguments, that one `after_save` may return another dict, or
    that one `before_load` takes the module.
    """

    def __init__(self) -> None:
        self.before: dict[int, tuple[Callable, bool]] = {}
        self.after: dict[int, tuple[Callable, bool]] = {}
        self.backward: dict[int, tuple[Callable, bool]] = {}
        self.before_save: dict[int, tuple[Callable, bool]] = {}
        self.after_save: dict[int, tuple[Callable, bool]] = {}
        self.before_load: dict[int, tuple[Callable, bool]] = {}
        self.after_load: dict[int, tuple[Callable, bool]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Hooks()) | state)  # a pickle of version 0.1 has only the first three kinds

    def watch_calls(self) -> bool:
        """Whether any of them runs when the module is called."""
        return bool(self.before or self.after or self.backward)

    def call(self, module: "Module", args: tuple, kwargs: dict) -> Any:
        """`module.forward(*args, **kwargs)`, between its hooks."""
        for hook, with_kwargs in list(self.before.values()):
            result = hook(module, args, kwargs) if with_kwargs else hook(module, args)
            if result is not None:
                args, kwargs = result if with_kwargs else (_as_tuple(result), kwargs)
        watch = _GradientWatch(module, [hook for hook, _ in self.backward.values()]) if self.backward else None
        args = watch.inputs(args) if watch else args
        output = module.forward(*args, **kwargs)
        for hook, with_kwargs in list(self.after.values()):
            result = hook(module, args, kwargs, output) if with_kwargs else hook(module, args, output)
            output = output if result is None else result
        return watch.outputs(output) if watch else output


def add_hook(module: "Module", kind: str, hook: Callable, flag: bool = False, prepend: bool = False) -> RemovableHandle:
    """Register a hook under one of the attributes of `Hooks`."""
    module._hooks = module._hooks or Hooks()
    return register(getattr(module._hooks, kind), (hook, flag), prepend)


def hooks_of(module: "Module", kind: str) -> list[tuple[Callable, bool]]:
    """A module's (function, flag) pairs of one kind, in the order in which they run."""
    return list(getattr(module._hooks, kind).values()) if module._hooks else []


def _as_tuple(value: Any) -> tuple:
    return value if isinstance(value, tuple) else (value,)


def _watch(items: tuple, report: Callable[[tuple], tuple]) -> tuple | None:
    """`items`, with the gradients of the tracked ones going through `report`; None if there are none."""
    tracked = [i for i, item in enumerate(items) if isinstance(item, Tensor) and item.requires_grad]

    def report_all(gradients: list) -> list:
        by_position = dict(zip(tracked, gradients, strict=True))
        result = report(tuple(by_position.get(i) for i in range(len(items))))
        return [result[i] for i in tracked]

    if not tracked:
        return None
    copies = dict(zip(tracked, watched(*(items[i] for i in tracked), report=report_all), strict=True))
    return tuple(copies.get(i, item) for i, item in enumerate(items))


class _GradientWatch:
    """Brings the gradients of one call's outputs and inputs together for the backward hooks."""

    def __init__(self, module: "Module", hooks: list[Callable]) -> None:
        self.module, self.hooks = module, hooks
        self.output_gradients: tuple = ()

    def inputs(self, args: tuple) -> tuple:
        copies = _watch(args, self._run_hooks)
        self.untracked_inputs = None if copies else (None,) * len(args)
        return copies or args

    def outputs(self, output: Any) -> Any:
        copies = _watch(_as_tuple(output), self._note_outputs)
        return output if copies is None else copies if isinstance(output, tuple) else copies[0]

    def _note_outputs(self, gradients: tuple) -> tuple:
        self.output_gradients = gradients
        if self.untracked_inputs is not None:
            self._run_hooks(self.untracked_inputs)
        return gradients

    def _run_hooks(self, gradients: tuple) -> tuple:
        for hook in self.hooks:
            result = hook(self.module, gradients, self.output_gradients)
            if result is not None and len(result) != len(gradients):
                raise RuntimeError(f"a backward hook returned {len(result)} gradients for {len(gradients)} inputs")
            gradients = gradients if result is None else tuple(result)
        self.output_gradients = ()
        return gradients

"""An optimizer's hooks, and running a step between them."""

import functools
from collections.abc import Callable
from typing import Any

from autodiff.autograd import RemovableHandle
from autodiff.extending import register


def _between_hooks(step: Callable) -> Callable:
    @functools.wraps(step)
    def hooked(self: "Hooked", *args: Any, **kwargs: Any) -> Any:
        # A step that calls its base class's runs the hooks once.
        if self._hook_tables is None or type(self)._outermost_step is not hooked:
            return step(self, *args, **kwargs)
        args = (self, *args)
        for hook in self._hooks_for("before_step"):
            if (result := hook(self, args, kwargs)) is not None:
                if not (isinstance(result, tuple) and len(result) == 2):
                    raise RuntimeError(f"a step pre hook must return None or (args, kwargs), got {result!r}")
                args, kwargs = result
        loss = step(*args, **kwargs)
        for hook in self._hooks_for("after_step"):
            hook(self, args, kwargs)
        return loss

    return hooked


class ClassName:
    """The name of an object's class, for messages. Unlike a property, it lets a subclass use the attribute itself."""

    def __get__(self, instance: object, kind: type) -> str:
        return kind.__name__


class Hooked:
    """The part of `Optimizer` that keeps hooks. Each subclass's `step` is wrapped to run them; a copy has none."""

    step: Callable[..., Any]
    _outermost_step: Callable[..., Any]
    _hook_tables: dict[str, dict[int, Callable]] | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A step that comes from another such class is wrapped already.
        source = next(base for base in cls.__mro__ if "step" in vars(base))
        if source is cls or not issubclass(source, Hooked):
            cls.step = cls._outermost_step = _between_hooks(cls.step)
        else:
            cls._outermost_step = source._outermost_step

    def _patch_step_function(self) -> None:
        """Nothing, as every `step` runs its hooks already. Wrappers that skip PyTorch's constructor call this."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_hook_tables"}

    def _add_hook(self, kind: str, hook: Callable, prepend: bool = False) -> RemovableHandle:
        self._hook_tables = self._hook_tables or {}
        return register(self._hook_tables.setdefault(kind, {}), hook, prepend)

    def _hooks_for(self, kind: str) -> list[Callable]:
        return list((self._hook_tables or {}).get(kind, {}).values())

    def _through_hooks(self, kind: str, state_dict: Any) -> Any:
        for hook in self._hooks_for(kind):
            result = hook(self, state_dict)
            state_dict = state_dict if result is None else result
        return state_dict

    def register_step_pre_hook(self, hook: Callable) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step; it may return new ones. `args[0]` is the optimizer."""
        return self._add_hook("before_step", hook)

    def register_step_post_hook(self, hook: Callable) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step."""
        return self._add_hook("after_step", hook)

    def register_state_dict_pre_hook(self, hook: Callable, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict` gathers the state."""
        return self._add_hook("before_save", hook, prepend)

    def register_state_dict_post_hook(self, hook: Callable, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on what `state_dict` has gathered; it may return another."""
        return self._add_hook("after_save", hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Callable, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on what `load_state_dict` was given; it may return another."""
        return self._add_hook("before_load", hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Callable, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` after a state is loaded."""
        return self._add_hook("after_load", hook, prepend)

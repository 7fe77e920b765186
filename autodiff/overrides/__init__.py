"""Classes and modes that take over calls of the library's functions, by `__torch_function__` as in `torch.overrides`.

A subclass of Tensor has one by default, which gives results its own class:

    class Metres(ad.Tensor): ...
    assert type(ad.ones(3).as_subclass(Metres).sum()) is Metres

Programs that make no such object pay nothing for this. `ops/overriding.py` tells how.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

from autodiff.core import Handler, Tensor
from autodiff.ops import overriding
from autodiff.ops.overriding import changed, overriders, state
from autodiff.overrides import subclasses

__all__ = [
    "BaseTorchFunctionMode", "DisableTorchFunction", "DisableTorchFunctionSubclass", "TorchFunctionMode", "enable",
    "get_default_nowrap_functions", "handle_torch_function", "has_torch_function", "has_torch_function_unary",
    "has_torch_function_variadic", "is_tensor_like", "is_tensor_method_or_property", "wrap_torch_function",
]  # fmt: skip


def enable() -> None:
    """Make every function look for `__torch_function__` from now on.

    Only a class that is no subclass of Tensor may need this, if its first use is in a function that then raises.
    """
    overriding.arm()


def DisableTorchFunctionSubclass() -> changed:
    """A block in which no class takes over a call. Modes still do."""
    return overriding.without_subclasses


def DisableTorchFunction() -> changed:
    """A block in which neither classes nor modes take over a call."""
    return overriding.without_overrides


class TorchFunctionMode:
    """In its `with` block, this thread's calls go to its `__torch_function__`, inside which the mode is off."""

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __torch_function__")

    def __enter__(self) -> Self:
        # Under any handler, no recording is replayed, and so no call is skipped.
        handler = Handler().__enter__()
        vars(self).setdefault("_handlers", []).append(handler)
        overriding.arm(handler)
        overriding.open_modes.append(handler)
        state.modes += (self,)
        return self

    def __exit__(self, *error: object) -> None:
        state.modes = state.modes[:-1]
        handler = vars(self)["_handlers"].pop()
        overriding.open_modes.remove(handler)
        overriding.disarm(handler)
        handler.__exit__(None, None, None)


class BaseTorchFunctionMode(TorchFunctionMode):
    """A mode that changes nothing."""

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        return func(*args, **kwargs or {})


def has_torch_function(relevant_args: Iterable) -> bool:
    """Whether a mode, or one of these arguments, would take over a call."""
    return state.everything and bool(state.modes or (state.subclasses and overriders(relevant_args)))


def has_torch_function_variadic(*relevant_args: Any) -> bool:
    """`has_torch_function` of arguments that are passed one by one."""
    return has_torch_function(relevant_args)


has_torch_function_unary = has_torch_function_variadic


def handle_torch_function(public_api: Callable, relevant_args: Iterable, *args: Any, **kwargs: Any) -> Any:
    """Hand the call `public_api(*args, **kwargs)` to the modes, and to those of `relevant_args` that override."""
    if takers := overriders(relevant_args) if state.subclasses else []:
        overriding.arm()
    return overriding.hand_over(public_api, takers, args, kwargs)


def wrap_torch_function(dispatcher: Callable) -> Callable[[Callable], Callable]:
    """A decorator that makes a function overridable. `dispatcher` takes its arguments, and returns those to look at."""

    def decorate(function: Callable) -> Callable:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if has_torch_function(relevant := tuple(dispatcher(*args, **kwargs))):
                return handle_torch_function(call, relevant, *args, **kwargs)
            return function(*args, **kwargs)

        return call

    return decorate


def is_tensor_like(inp: Any) -> bool:
    """Whether this is a tensor, or has a `__torch_function__`."""
    return hasattr(inp, "__torch_function__")


def is_tensor_method_or_property(func: Callable) -> bool:
    """Whether `func` is a method of Tensor, or reads a property. Most ops are both a function and a method."""
    return func.__name__ == "__get__" or any(func is member for member in vars(Tensor).values())


def get_default_nowrap_functions() -> set[Callable]:
    """The functions whose results keep their own class. They are never handed over here."""
    return {vars(Tensor)["grad"].__get__}


def resolve_name(f: Callable) -> str | None:
    """A name for a function that a `__torch_function__` has been given, such as "torch.sum"."""
    name = overriding.public_functions().get(f)  # type: ignore[call-overload]
    return name and f"torch.{'Tensor.' * name.endswith('_')}{name}"

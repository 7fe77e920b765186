"""Tensors that modules treat specially. Pickles name this module, so it must not move."""

from typing import Any, Self

from autodiff import marks
from autodiff.core import Operand, Tensor
from autodiff.ops import overriding
from autodiff.ops.tensors.creation import tensor
from autodiff.ops.tensors.detaching import detach
from autodiff.overrides.subclasses import retyped


def _on_memory_of(cls: Any, data: Operand) -> Any:
    with overriding.without_overrides:
        made = detach(data if isinstance(data, Tensor) else tensor(data))
        if made._trace is not None:
            raise RuntimeError(f"a {cls.__name__} cannot be made of a tensor that a transform traces")
        if made._array.ndim and not made._array.flags.writeable:
            made = detach(made.clone())
    return retyped(made, cls)


class _ParameterType(type):
    """It gains an `__instancecheck__` with the first parameter of another class. Until then `isinstance` is faster."""


def _is_parameter(cls: type, value: object) -> bool:
    is_marked = cls is Parameter and isinstance(value, Tensor) and vars(value).get("_is_param", False)
    return is_marked or type.__instancecheck__(cls, value)


class Parameter(Tensor, metaclass=_ParameterType):
    """A leaf that a module trains and saves. It shares the memory of a writable tensor, and copies anything else.

    One that is made of a subclass with a `__torch_function__` keeps that class, and counts as a Parameter too.
    """

    __torch_function__ = staticmethod(overriding.disabled)

    def __new__(cls, data: Operand | None = None, requires_grad: bool = True) -> Self:
        if isinstance(data, Tensor) and overriding.overrides(type(data)) and not isinstance(data, cls):
            made: Any = data.detach()
            if type(made) is not type(data):
                raise RuntimeError(f"Parameter: detach() of a {type(data).__name__} must keep its class")
            _ParameterType.__instancecheck__ = _is_parameter  # type: ignore[method-assign]
            vars(made)["_is_param"] = True
        else:
            made = _on_memory_of(cls, [] if data is None else data)
        made.requires_grad = requires_grad
        return made

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


marks.keep_home(Parameter)


class Buffer(Tensor):
    """Assigned to a module, it becomes a buffer: saved (if `persistent`) and cast, but not trained."""

    __torch_function__ = staticmethod(overriding.disabled)
    persistent: bool

    def __new__(cls, data: Operand, *, persistent: bool = True) -> Self:
        made = _on_memory_of(cls, data)
        made.persistent = persistent
        return made

"""Weights that a module computes from other parameters, so that they meet a constraint after every optimizer step."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import autodiff as ad
from autodiff import Tensor

from ..layers import ModuleDict, ModuleList
from ..module import Module
from ..parameter import Parameter

__all__ = [
    "ParametrizationList", "cached", "is_parametrized", "register_parametrization", "remove_parametrizations",
    "type_before_parametrizations",
]  # fmt: skip

_cache: contextvars.ContextVar[dict | None] = contextvars.ContextVar("parametrizations", default=None)


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Compute each parametrized tensor once in this block, however often it is read: as in a loop over a cell."""
    outer = _cache.get()
    token = _cache.set({} if outer is None else outer)
    try:
        yield
    finally:
        _cache.reset(token)


def _preimage(parametrization: Module, value: Tensor) -> Any:
    """The inputs to start a parametrization from: its `right_inverse` of `value` if it has one, else `value`."""
    with ad.no_grad(), contextlib.suppress(NotImplementedError):
        if hasattr(parametrization, "right_inverse"):
            return parametrization.right_inverse(value)
    return value


def _check_like(value: Any, model: Tensor, source: str) -> None:
    if not isinstance(value, Tensor) or (value.shape, value.dtype) != (model.shape, model.dtype):
        found = f"{value.dtype} of shape {value.shape}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ValueError(f"{source} must be {model.dtype} of shape {model.shape}, got {found}")


class ParametrizationList(ModuleList):
    """The maps behind one tensor, applied in turn to `original`, or to several: `original0`, `original1`, ..."""

    def __init__(self, first: Module, original: Tensor, unsafe: bool = False) -> None:
        super().__init__()
        inputs = _preimage(first, original.detach().clone())
        self.is_tensor = isinstance(inputs, Tensor)
        inputs = [inputs] if self.is_tensor else list(inputs)
        if not unsafe:
            with ad.no_grad():
                _check_like(first(*inputs), original, "register_parametrization: unless unsafe=True, the result")
        self._names = ("original",) if self.is_tensor else tuple(f"original{i}" for i in range(len(inputs)))
        if self.is_tensor:
            # The same object, so that an optimizer which holds it goes on working.
            original.data, original.grad = inputs[0].detach(), None
        for name, value in zip(self._names, [original] if self.is_tensor else inputs, strict=True):
            _hold(self, name, value if self.is_tensor else value.detach().clone(), original)
        self.append(first)

    def _originals(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names]

    def forward(self) -> Tensor:
        first, *others = self
        return functools.reduce(lambda value, step: step(value), others, first(*self._originals()))

    def right_inverse(self, value: Any) -> None:
        """Set the originals so that the result is `value`, or the nearest that the maps allow."""
        if lacking := [type(step).__name__ for step in self if not hasattr(step, "right_inverse")]:
            raise RuntimeError(f"cannot assign to this parametrized tensor: {lacking[0]} has no right_inverse")
        with ad.no_grad():
            for step in reversed(list(self)):
                value = step.right_inverse(value)
            pairs = list(zip(self._originals(), [value] if self.is_tensor else value, strict=True))
            for original, new in pairs:
                _check_like(new, original, "what right_inverse returns")
            for original, new in pairs:
                original.copy_(new)


def _hold(module: Module, name: str, value: Tensor, like: Tensor) -> None:
    """Give a module `value` as a parameter or as a buffer, whichever `like` is."""
    if not isinstance(like, Parameter):
        module.register_buffer(name, value)
    else:
        module.register_parameter(name, value if isinstance(value, Parameter) else Parameter(value, like.requires_grad))


def _computed(name: str) -> property:
    def read(module: Module) -> Tensor:
        maps, cache = module.parametrizations[name], _cache.get()
        if cache is None:
            return maps()
        # A value from inside no_grad must not stand in for one that carries gradients.
        if (key := (maps, ad.is_grad_enabled())) not in cache:
            cache[key] = maps()
        return cache[key]

    def assign(module: Module, value: Tensor) -> None:
        module.parametrizations[name].right_inverse(value)
        (_cache.get() or {}).clear()

    return property(read, assign)


@functools.cache
def _class_with(base: type, names: tuple[str, ...]) -> Any:
    """A subclass of `base` in which `names` are computed when they are read."""

    def reduce(module: Module, protocol: int) -> tuple:
        return _blank, (base, names), module.__getstate__()

    members = {name: _computed(name) for name in names} | {"_plain_class": base, "__reduce_ex__": reduce}
    return type(f"Parametrized{base.__name__}", (base,), members) if names else base


def _blank(base: type, names: tuple[str, ...]) -> Module:
    return object.__new__(_class_with(base, names))


def _update_class(module: Module) -> None:
    module.__class__ = _class_with(type_before_parametrizations(module), tuple(module.parametrizations))


def type_before_parametrizations(module: Module) -> type:
    """The class that `module` had before any of its tensors was parametrized."""
    return vars(type(module)).get("_plain_class", type(module))


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether the tensor `tensor_name` of a module is parametrized, or (None) any of them."""
    return "_plain_class" in vars(type(module)) and (tensor_name is None or tensor_name in module.parametrizations)


def register_parametrization(
    module: Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Module:
    """Make `module.<tensor_name>` the result of `parametrization`, computed at each read. Returns the module.

    The parameter or buffer moves to `module.parametrizations.<tensor_name>.original`. An optional method
    `right_inverse(value)` gives the starting input (or several), and serves assignments. The result must keep the
    tensor's shape and dtype, unless `unsafe`. A second parametrization acts on the result of the first.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        with ad.no_grad():
            value = module.parametrizations[tensor_name]()
            inputs = _preimage(parametrization, value)
            if not unsafe:
                _check_like(parametrization(inputs), value, "register_parametrization: unless unsafe=True, the result")
        module.parametrizations[tensor_name].append(parametrization)
        return module
    original = module._parameters.get(tensor_name, module._buffers.get(tensor_name))
    if original is None:
        raise ValueError(
            f"register_parametrization: {type(module).__name__} has no parameter or buffer {tensor_name!r}"
        )
    maps = ParametrizationList(parametrization, original, unsafe)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = maps
    delattr(module, tensor_name)
    _update_class(module)
    return module


def remove_parametrizations(module: Module, tensor_name: str, leave_parametrized: bool = True) -> Module:
    """Make a tensor an ordinary one again, with its present value or, if not `leave_parametrized`, its original's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"remove_parametrizations: {tensor_name!r} is not parametrized in {type(module).__name__}")
    maps = module.parametrizations[tensor_name]
    if not leave_parametrized and not maps.is_tensor:
        raise ValueError(f"remove_parametrizations: {tensor_name!r} has several originals, so only its value can stay")
    original = maps._originals()[0]
    with ad.no_grad():
        value = maps().clone() if leave_parametrized else original
    if leave_parametrized and maps.is_tensor:
        original.data, original.grad = value, None
    del module.parametrizations[tensor_name]
    _update_class(module)
    if not module.parametrizations:
        del module.parametrizations
    _hold(module, tensor_name, original if maps.is_tensor else value, original)
    return module

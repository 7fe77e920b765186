"""Making objects of Tensor's subclasses, and the `__torch_function__` that these inherit."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from autodiff import dtypes
from autodiff.conventions import pytorch
from autodiff.core import Tensor
from autodiff.ops import overriding
from autodiff.ops.declare import method
from autodiff.ops.overriding import without_overrides, without_subclasses
from autodiff.ops.tensors.creation import from_constructor

Subclass = TypeVar("Subclass", bound=Tensor)


def retyped(tensor: Tensor, cls: type[Subclass]) -> Subclass:
    """A new tensor itself, as an object of `cls`."""
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"expected a subclass of Tensor, got {cls!r}")
    if True not in overriding.reasons or hasattr(cls, "__torch_dispatch__"):
        _admit(cls)
    tensor.__class__ = cls
    return tensor  # type: ignore[return-value]


def _admit(cls: type) -> None:
    if hasattr(cls, "__torch_dispatch__"):
        _make_wrapper_subclass(cls)
    if overriding.overrides(cls):
        overriding.arm()


def _first_access(tensor: Tensor, name: str) -> Any:
    """A subclass has this for its `__getattribute__` until an object of it is used, however that was made."""
    _admit(type(tensor))
    for cls in type(tensor).__mro__:
        if vars(cls).get("__getattribute__") is _first_access:
            del cls.__getattribute__
    return getattr(tensor, name)


def _watch(cls: Any, **options: Any) -> None:
    super(Tensor, cls).__init_subclass__(**options)
    if cls.__getattribute__ in (object.__getattribute__, _first_access):
        cls.__getattribute__ = _first_access


@method
def as_subclass(tensor: Tensor, cls: type[Subclass]) -> Subclass:
    """A view of the whole tensor, as an object of `cls`. Gradients flow through it."""
    with without_overrides:
        return retyped(Tensor.__getitem__(tensor, ...), cls)


def _make_subclass(cls: type[Subclass], data: Tensor, require_grad: bool = False, **ignored: Any) -> Subclass:
    """A leaf on the memory of `data`, as an object of `cls`."""
    with without_overrides:
        return retyped(Tensor.detach(data).requires_grad_(require_grad), cls)


def _make_wrapper_subclass(cls: type, *args: Any, **kwargs: Any) -> NoReturn:
    """A tensor without values, which only `__torch_dispatch__` could bring to life."""
    raise NotImplementedError(f"{cls.__name__}: __torch_dispatch__ is never called here; use __torch_function__")


def _constructed(cls: type[Subclass], *data: Any, device: Any = None, **options: Any) -> Subclass:
    """`cls(*data)`. Other keywords are for a subclass's `__init__`. A subclass of a tensor is a view of that."""
    if options and cls.__init__ is object.__init__:
        raise TypeError(f"{cls.__name__} takes no {', '.join(options)}: use ad.tensor")
    if (cls is not Tensor or pytorch.constructors_share) and len(data) == 1 and isinstance(data[0], Tensor):
        return as_subclass(data[0], cls)
    return retyped(from_constructor(data, dtypes.get_default_dtype(), device), cls)


def _converted(result: Any, cls: type[Tensor]) -> Any:
    if isinstance(result, Tensor):
        return result if isinstance(result, cls) else as_subclass(result, cls)
    if isinstance(result, tuple | list) and any(isinstance(x, Tensor | tuple | list) for x in result):
        items = [_converted(item, cls) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    return result


def _keep_class(cls: type[Tensor], func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
    """Run `func` as on plain tensors, and give its results this class. It declines a mix with unrelated classes."""
    if not all(issubclass(cls, other) for other in types):
        return NotImplemented
    with without_subclasses:
        return _converted(func(*args, **kwargs or {}), cls)


method(classmethod(_keep_class), "__torch_function__")  # type: ignore[type-var]
method(classmethod(_watch), "__init_subclass__")  # type: ignore[type-var]
method(classmethod(_constructed), "_constructed")  # type: ignore[type-var]
method(staticmethod(_make_subclass), "_make_subclass")
method(staticmethod(_make_wrapper_subclass), "_make_wrapper_subclass")

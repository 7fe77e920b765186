"""The Tensor: a NumPy value and the node that made it. Its ops are attached by the modules in `autodiff.ops`."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import numpy as np

from autodiff import dtypes
from autodiff.coercion import canonical, check_unmasked, is_borrowable, operand_array, to_array
from autodiff.core import tape
from autodiff.core.handlers import copy_array
from autodiff.core.modes import anywhere, mode
from autodiff.core.storage import Recipe, Storage, refresh

if TYPE_CHECKING:  # the attached methods, as `make stubs` writes them down
    from autodiff.core.tensor_methods import TensorMethods
else:
    TensorMethods = object


class Trace(NamedTuple):
    """What a tensor is inside a transform: `value` one level down, with the level's tangent or node for it."""

    level: Any
    value: "Tensor"
    extra: Any


class Tensor(TensorMethods):
    """An n-dimensional array whose ops are recorded, so that `backward` can find gradients.

    Make one with `autodiff.tensor` or a factory such as `zeros`. `Tensor(data)` and `Tensor(2, 3)` give the default
    float dtype, the second filled with zeros.
    """

    __slots__ = ("__dict__", "__weakref__", "_array", "_base", "_node", "_recipe", "_storage", "_trace", "_version")

    # An array, or a NumPy scalar until it is viewed or written. Inside a transform: a placeholder with no values.
    # Not `_data`, which `numpy.ma` would read behind the back of the tape.
    _array: Any
    _node: tape.Node | None
    # None until the memory is shared.
    _storage: Storage | None
    # A view's steps from the storage, and the tensor whose history it follows, as of that tensor's `_version`.
    _recipe: Recipe | None
    _base: "Tensor | None"
    _version: int
    _trace: Trace | None
    _grad: "Tensor | None" = None

    def __new__(cls, *data: Any, **options: Any) -> Self:
        return cls._constructed(*data, **options)  # type: ignore[attr-defined]

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._array.shape

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype of the elements."""
        return self._array.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._array.ndim

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to or through this tensor. Assignable on leaves."""
        refresh(self)
        return self._node is not None or (self._trace is not None and self._trace.level.tracks(self._trace))

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if bool(wanted) == self.requires_grad:
            return
        if self._trace is not None:
            raise RuntimeError("requires_grad cannot change inside a transform: take gradients there with ad.grad")
        if not self.is_leaf:
            raise RuntimeError("requires_grad can be switched off on leaves only: use detach()")
        if self.dtype not in dtypes.INEXACT:
            raise TypeError(f"requires_grad: only float and complex tensors have gradients, not {self.dtype}")
        # A view that becomes a leaf starts a history of its own.
        self._node, self._base = tape.leaf(self) if wanted else None, None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and return the tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> tape.Node | None:
        """The node that made this tensor, or None for a leaf."""
        refresh(self)
        return self._node if self._node is not None and self._node.op is not None else None

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made this tensor. `backward` fills `grad` on leaves."""
        return self.grad_fn is None

    @property
    def grad(self) -> "Tensor | None":
        """The sum of the gradients that `backward` has found, of this tensor's shape and dtype; assignable."""
        for handler in anywhere and mode.intercepting:
            handler.on_gradient(self, assigning=False)
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        """The sum of the gradients that `backward` has found. Assign None to drop it."""
        if value is not None:
            value = value if isinstance(value, Tensor) else wrap(to_array(value, self.dtype))
            if value.shape != self.shape or value.dtype != self.dtype:
                raise ValueError(
                    f"grad: expected {self.dtype} of shape {self.shape}, got {value.dtype} of {value.shape}"
                )
            refresh(value)  # optimizers read its array directly
            if value.device is not self.device:
                raise RuntimeError(f"grad: expected a tensor on {self.device}, got one on {value.device}")
        for handler in anywhere and mode.intercepting:
            handler.on_gradient(self, assigning=True)
        self._grad = value

    def _innermost(self) -> "Tensor":
        return self if self._trace is None else self._trace.value._innermost()

    def _values(self, asker: str) -> Any:
        """The NumPy value, for reading at once."""
        if self._storage is not None and not self._storage.plain:
            refresh(self)
            if self._trace is not None:
                return self._trace.level.reveal(self._trace, asker)._values(asker)
        for handler in anywhere and mode.intercepting:
            handler.on_values(self, asker)
        return self._array

    def _untracked_values(self, asker: str) -> Any:
        """`_values`, for conversions that other code makes unseen, and that must not drop a gradient."""
        if (mode.grad and self.requires_grad) or self._trace is not None:
            self._values(asker)
            raise TypeError(
                f"{asker} would drop the gradient of this tensor: keep to tensor ops such as ad.stack, "
                "or leave the tape on purpose with .item(), .numpy() or .detach()"
            )
        return self._values(asker)

    __hash__ = object.__hash__


# What may stand where a tensor is asked for.
Operand: TypeAlias = Tensor | np.ndarray | np.generic | complex | Sequence[Any]
_new = object.__new__


def wrap(data: Any, node: tape.Node | None = None) -> Tensor:
    """A tensor on a NumPy value that nothing else will write."""
    tensor = _new(Tensor)
    tensor._array, tensor._node, tensor._version = data, node, 0
    tensor._storage = tensor._recipe = tensor._base = tensor._trace = None
    return tensor


@functools.lru_cache(maxsize=256)
def placeholder(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that stands for values of this shape and dtype, and takes no memory."""
    return np.ndarray(shape, dtype, bytes(16), 0, (0,) * len(shape))


def traced(level: Any, value: Tensor, extra: Any, shape: tuple[int, ...]) -> Tensor:
    """A tensor of `shape` that stands for `value` inside a transform."""
    tensor = wrap(placeholder(shape, value._array.dtype))
    tensor._trace, tensor._storage = tuple.__new__(Trace, (level, value, extra)), Storage(tensor, False)
    return tensor


def snapshot(tensor: Tensor) -> Tensor:
    """The value and history that a tensor has now, which later rebinding of the original leaves alone."""
    refresh(tensor)
    if tensor._trace is not None:
        return traced(*tensor._trace, tensor.shape)
    external = tensor._storage is not None and tensor._storage.external
    return wrap(copy_array(tensor._array) if external else tensor._array, tensor._node)


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    """The attributes that users have given a tensor."""
    return {name: value for name, value in vars(tensor).items() if name not in vars(Tensor)}


def borrow(array: np.ndarray) -> Tensor:
    """A tensor on memory that outside code can write, so that the tape saves copies of it."""
    check_unmasked(array)
    tensor = wrap(canonical(np.asarray(array)))
    tape.writes.expose(tensor._array)
    tensor._storage = Storage(tensor, plain=False, external=True)
    return tensor


def as_operand(value: Any) -> Tensor:
    """Any argument that takes a tensor: a tensor itself, an array (not copied), or numbers."""
    if isinstance(value, Tensor):
        return value
    if type(value) is np.ndarray and value.dtype in dtypes.NUMERIC and is_borrowable(value):
        return borrow(value)
    return wrap(operand_array(value))

"""The sparse tensor: a `Pattern`, and a dense tensor with a value for each entry.

All its ops are ordinary ops on those values, so gradients, transforms and `compile` need to know nothing of it. Public
functions hand their calls to `__torch_function__`, which looks them up in `FORMS` by name.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor, mode, own_attributes
from autodiff.devices import layout as Layout
from autodiff.errors import InputError
from autodiff.ops import overriding
from autodiff.ops.effects import recorder
from autodiff.ops.product.sparsity import Pattern
from autodiff.ops.tensors.conversion import constant_on_device_of

# What each function and method does when an argument is sparse, by its name. `forms.py` fills it.
FORMS: dict[str, Callable] = {}
# These need no form, since they read only a tensor's attributes.
_AS_FOR_DENSE = {
    "size", "dim", "numel", "len", "element_size", "is_floating_point", "is_complex", "is_signed", "get_device",
    "result_type", "requires_grad_", "is_pinned", "pin_memory", "typename", "hash", "format",
}  # fmt: skip


def lacking(name: str) -> NotImplementedError:
    """The error for an op that has no sparse form."""
    return NotImplementedError(
        f"{name} is not defined for sparse tensors: call it on the tensor's values(), or on its to_dense() if that fits"
    )


@functools.cache
def _name_of(function: Any) -> str:
    """A public function's name, without the underscores of an operator's."""
    name = function.__name__
    name = overriding.public_functions().get(function, name) if name.startswith("_") else name
    return name[2:-2] if name.endswith("__") else name


class _NoElements:
    """Stands for a sparse tensor's storage, and stops whatever reaches for its elements without asking `FORMS`."""

    deferred, plain, external, aliases, is_replaceable = True, False, False, None, False

    @staticmethod
    def settle(tensor: Tensor) -> NoReturn:
        raise lacking("this function")

    @staticmethod
    def extend(tensor: Tensor, op: Any, inputs: Any, params: dict) -> NoReturn:
        raise lacking(op.name)


class _Outline:
    """Stands for a sparse tensor's array, of which it has the shape and the dtype alone."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.ndim, self.size, self.strides = shape, len(shape), math.prod(shape), (0,) * len(shape)
        self.dtype, self.itemsize, self.base = dtype, dtype.itemsize, None

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise lacking("this function")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else lacking("this function")


class SparseTensor(Tensor):
    """A tensor that stores only some of its elements, and is 0 elsewhere. `sparse_coo_tensor` and its kin make one."""

    __slots__ = ("_index_dtype", "_layout", "_pattern", "_stored")
    # In a compressed layout, the entries lie in the order of their rows, or of their columns.
    _pattern: Pattern
    _stored: Tensor
    _layout: Layout
    _index_dtype: np.dtype

    def __new__(cls, pattern: Pattern, values: Tensor, layout: Layout = Layout.sparse_coo, index_dtype: Any = None):  # type: ignore[no-untyped-def]
        overriding.arm()
        made: Any = object.__new__(cls)
        made._node = made._recipe = made._base = made._trace = None
        made._version, made._storage = 0, _NoElements()
        made._hold(pattern, values, layout, dtypes.int64 if index_dtype is None else index_dtype)
        return made

    def _hold(self, pattern: Pattern, values: Tensor, layout: Layout, index_dtype: np.dtype) -> None:
        self._pattern, self._stored, self._layout, self._index_dtype = pattern, values, layout, index_dtype
        self._array = _Outline((*pattern.shape, *values.shape[1:]), values._array.dtype)

    def _entries(self) -> tuple[Pattern, Tensor]:
        """The pattern and the values. A recording takes the values as an input, and is tied to the pattern."""
        if (recording := recorder()) and recording.is_outside(self):
            recording.require_attributes(self, self.__slots__)
        return self._pattern, self._stored

    def _with(self, values: Tensor) -> "SparseTensor":
        """A tensor with other values at the same entries."""
        return SparseTensor(self._entries()[0], values, self._layout, self._index_dtype)

    def _constant(self, array: np.ndarray) -> Tensor:
        """Indices, as a tensor beside the values."""
        return constant_on_device_of(array, self._entries()[1])

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if name in _AS_FOR_DENSE:
            with overriding.without_subclasses:
                return func(*args, **kwargs)
        if name not in FORMS or kwargs.get("out") is not None:
            raise lacking(f"{name} with out=" if name in FORMS else name)
        return FORMS[name](*args, **kwargs)

    layout = property(lambda self: self._layout, doc="`sparse_coo`, `sparse_csr` or `sparse_csc`.")
    is_sparse = property(lambda self: self._layout is Layout.sparse_coo, doc="Whether the layout is COO.")
    is_sparse_csr = property(lambda self: self._layout is Layout.sparse_csr, doc="Whether the layout is CSR.")
    nbytes = property(lambda self: self._stored.nbytes + self._pattern.indices.nbytes, doc="Of indices and values.")
    device = property(lambda self: self._stored.device)
    is_cpu = property(lambda self: self._stored.is_cpu)
    is_cuda = property(lambda self: self._stored.is_cuda)
    is_meta = property(lambda self: self._stored.is_meta)
    grad_fn = property(lambda self: self._entries()[1].grad_fn)
    T = property(lambda self: self.permute(*range(self.ndim)[::-1]))
    mT = property(lambda self: self.transpose(-2, -1))
    data = property(lambda self: self.detach(), lambda self, value: self._assign_data(value))

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to or through the values."""
        return self._entries()[1].requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self._entries()[1].requires_grad = wanted

    @property
    def grad(self) -> "Tensor | None":
        """The gradient at the entries, as a sparse tensor. Only None can be assigned."""
        pattern, values = self._entries()
        if (gradient := values.grad) is None:
            return None
        if pattern.is_coalesced or self._layout is not Layout.sparse_coo:
            return self._with(gradient)
        # Entries that share an index each have the whole gradient of that element.
        merged, slots = pattern.merged
        return SparseTensor(merged, gradient[self._constant(np.unique(slots, return_index=True)[1])])

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is not None:
            raise lacking("assigning grad")
        self._entries()[1].grad = None

    _grad = grad  # so that an optimizer raises, and does not pass over the tensor

    def _assign_data(self, value: Tensor) -> None:
        if not isinstance(value, SparseTensor):
            raise lacking("assigning dense data")
        pattern, values = value._entries()
        self._hold(pattern, values.detach().requires_grad_(self.requires_grad), value._layout, value._index_dtype)

    def _become(self, result: Tensor, name: str) -> Self:
        """Take the result of an op in place."""
        pattern, values = self._entries()
        if not isinstance(result, SparseTensor) or result.shape != self.shape:
            raise InputError(f"{name}: the result does not fit in a sparse tensor of shape {self.shape}")
        if not dtypes.can_cast(result.dtype, self.dtype):
            raise InputError(f"{name}: a result of {result.dtype} does not fit in a tensor of {self.dtype}")
        if result._pattern is pattern:
            values.copy_(result._stored)
        elif values.requires_grad and values.is_leaf and mode.grad:
            raise RuntimeError(f"{name}: a leaf that requires grad can change in place only under no_grad")
        else:
            fitted: Any = result.to(self.device, self.dtype).to_sparse(layout=self._layout)
            new = fitted._stored.clone()
            new = new if mode.grad else new.requires_grad_(values.requires_grad)
            self._hold(fitted._pattern, new, self._layout, self._index_dtype)
        return self

    def _require(self, layout: Layout, name: str) -> tuple[Pattern, Tensor]:
        if self._layout is not layout:
            raise InputError(f"{name}: expected a tensor of layout {layout}, got {self._layout}")
        return self._entries()

    def _nnz(self) -> int:
        """The number of entries that are stored."""
        return self._entries()[0].size

    def _indices(self) -> Tensor:
        """The indices as they are stored, even if they are not coalesced. They are read-only."""
        return self._index_tensor(self._require(Layout.sparse_coo, "indices")[0].indices)

    def _values(self, asker: str | None = None) -> Any:
        """The values as they are stored, without their history. The library passes `asker` to read a dense array."""
        if asker is not None:
            raise lacking(asker)
        return self._entries()[1].detach()

    def _check_coalesced(self, name: str) -> None:
        if self.is_sparse and not self.is_coalesced():
            raise RuntimeError(f"{name}: this tensor is uncoalesced, and may repeat an index; call coalesce() first")

    def indices(self) -> Tensor:
        """The (sparse dimensions, entries) indices of a coalesced COO tensor. They are read-only."""
        self._check_coalesced("indices")
        return self._indices()

    def values(self) -> Tensor:
        """The (entries, *dense dimensions) values, through which gradients flow. A COO tensor must be coalesced."""
        self._check_coalesced("values")
        return self._entries()[1][...]

    def _index_tensor(self, array: np.ndarray) -> Tensor:
        array = array.astype(self._index_dtype, copy=False).view()
        array.flags.writeable = False
        return self._constant(array)[...]

    def crow_indices(self) -> Tensor:
        """Where each row's entries start, and at last their number, for the CSR layout."""
        return self._index_tensor(self._require(Layout.sparse_csr, "crow_indices")[0].by_rows.starts)

    def col_indices(self) -> Tensor:
        """Each entry's column, for the CSR layout."""
        return self._index_tensor(self._require(Layout.sparse_csr, "col_indices")[0].indices[1])

    def ccol_indices(self) -> Tensor:
        """Where each column's entries start, and at last their number, for the CSC layout."""
        return self._index_tensor(self._require(Layout.sparse_csc, "ccol_indices")[0].by_columns.starts)

    def row_indices(self) -> Tensor:
        """Each entry's row, for the CSC layout."""
        return self._index_tensor(self._require(Layout.sparse_csc, "row_indices")[0].indices[0])

    def is_coalesced(self) -> bool:
        """Whether the indices are known to be sorted, and to have no repeats."""
        return self._require(Layout.sparse_coo, "is_coalesced")[0].is_coalesced

    def _coalesced_(self, coalesced: bool) -> Self:
        """Mark the tensor as coalesced, or as not. The claim is checked."""
        pattern = self._require(Layout.sparse_coo, "_coalesced_")[0]
        if coalesced != pattern.is_coalesced:
            if coalesced and not pattern.is_rising():
                raise InputError("the tensor is said to be coalesced, but its indices are out of order or repeat")
            self._pattern = Pattern(pattern.indices, pattern.shape, coalesced)
        return self

    def coalesce(self) -> "SparseTensor":
        """The COO tensor with sorted indices, in which the values that shared an index are summed."""
        pattern, values = self._entries()
        if pattern.is_coalesced:
            return self if self.is_sparse else SparseTensor(pattern, values.clone())
        merged, slots = pattern.merged
        return SparseTensor(merged, summed_at(values, slots, merged.size))

    def _parts(self) -> dict[str, Tensor]:
        """The tensors of indices, under the names of the methods that give them."""
        if self.is_sparse:
            return {"indices": self._indices()}
        names = ("crow_indices", "col_indices") if self.is_sparse_csr else ("ccol_indices", "row_indices")
        return {name: getattr(self, name)() for name in names}

    def __repr__(self) -> str:
        shown = [f"{name}={part!r}" for name, part in (self._parts() | {"values": self._values()}).items()]
        facts = f"size={tuple(self.shape)}, nnz={self._nnz()}, layout={self._layout}"
        if self.requires_grad:
            facts += ", requires_grad=True" if self.is_leaf else f", grad_fn={self.grad_fn}"
        return "tensor(" + ",\n".join([*shown, facts]).replace("\n", "\n       ") + ")"

    def __reduce__(self) -> tuple:
        pattern, values = self._entries()
        arguments = pattern.indices, pattern.shape, pattern.is_coalesced, values, self._layout, self._index_dtype
        return _restore, arguments, own_attributes(self)


def _restore(indices: np.ndarray, shape: tuple, is_coalesced: bool, values: Tensor, *form: Any) -> SparseTensor:
    """What pickles call, so it must not move."""
    pattern = Pattern.checked(indices, shape, "unpickling")
    if len(values) != pattern.size:
        raise InputError(f"unpickling: a sparse tensor has {pattern.size} indices and {len(values)} values")
    pattern.is_coalesced = is_coalesced
    return SparseTensor(pattern, values, *form)


def stored(tensor: Tensor) -> Tensor:
    """The dense tensor that holds a tensor's values: itself, unless it is sparse."""
    return tensor._entries()[1] if type(tensor) is SparseTensor else tensor


def summed_at(values: Tensor, slots: np.ndarray, count: int) -> Tensor:
    """`count` rows, each the sum of the rows of `values` that have its number for their slot."""
    if values.dtype in dtypes.BOOLEAN:
        return summed_at(values.int(), slots, count) != 0
    return values.new_zeros(count, *values.shape[1:]).index_add(0, constant_on_device_of(slots, values), values)

"""Making sparse tensors from indices, from dense tensors and from SciPy's matrices, and turning them back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, as_operand, mode, wrap
from autodiff.devices import Device
from autodiff.devices import layout as Layout
from autodiff.dtypes import DType
from autodiff.errors import DtypeError, InputError
from autodiff.ops.declare import method, sizes
from autodiff.ops.product.sparsity import Pattern, is_scipy_sparse, scipy_entries
from autodiff.ops.tensors.creation import as_tensor
from autodiff.sparse.tensor import SparseTensor, summed_at

__all__ = ["sparse_compressed_tensor", "sparse_coo_tensor", "sparse_csc_tensor", "sparse_csr_tensor"]
__all__ += ["_convert_indices_from_coo_to_csr", "_convert_indices_from_csr_to_coo"]


def index_array(indices: Operand, caller: str) -> np.ndarray:
    """A user's indices as an array of integers. Floats are taken if they are whole, as PyTorch takes them."""
    array = np.asarray(kernels.to_host(as_operand(indices)._values(caller)))
    if array.dtype not in dtypes.INTEGER:
        with np.errstate(invalid="ignore"):
            whole = array.real.astype(np.int64)
        if (whole != array).any():
            raise DtypeError(f"{caller}: indices must be whole numbers, got {array[whole != array].flat[0]}")
        return whole
    return array


def _own_values(values: Operand, dtype: DType, device: Device, requires_grad: bool) -> Tensor:
    """An alias of the values, which follows writes to them, and whose `requires_grad` is its own."""
    values = as_tensor(values, dtype=dtype, device=device)
    if values._trace is not None or (values.requires_grad and mode.grad):
        return values[...]
    return values.detach().requires_grad_(requires_grad)


def _full_shape(size: Any, least: Sequence[int], values: Tensor, caller: str) -> tuple[int, ...]:
    """The lengths of the sparse axes, given those of all axes or None."""
    if size is None:
        return tuple(least)
    shape = sizes((size,), caller)
    if len(shape) != len(least) + values.ndim - 1 or shape[len(least) :] != tuple(values.shape[1:]):
        raise InputError(
            f"{caller}: size {shape} does not fit {len(least)} sparse dimensions and values of shape {values.shape}"
        )
    return shape[: len(least)]


def sparse_coo_tensor(
    indices: Operand | None = None,
    values: Operand | None = None,
    size: Sequence[int] | None = None,
    *,
    dtype: DType = None,
    device: Device = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> SparseTensor:
    """The tensor that has `values[k]` at `indices[:, k]`, summed where an index repeats, and is 0 elsewhere.

    indices: (sparse dimensions, entries). They are copied, and checked whatever `check_invariants` says.
    values: (entries, *dense dimensions). Gradients flow to them.
    size: by default, the least that holds the indices. Given alone, it makes a tensor of zeros.
    """
    name = "sparse_coo_tensor"
    if values is None:
        size = sizes((indices if size is None else size,), name)
        indices, values = np.zeros((len(size), 0), np.int64), []
    array, stored = index_array(indices, name), _own_values(values, dtype, device, requires_grad)  # type: ignore[arg-type]
    stored = stored if stored.ndim else stored.reshape(1)
    if array.ndim != 2 or array.shape[1] != len(stored):
        raise InputError(f"{name}: expected indices of shape (dimensions, {len(stored)}), got {array.shape}")
    least = [int(line.max()) + 1 if size is None and line.size else 0 for line in array]
    pattern = Pattern.checked(array, _full_shape(size, least, stored, name), name)
    return SparseTensor(pattern, stored)._coalesced_(bool(is_coalesced))


def sparse_compressed_tensor(
    compressed_indices: Operand,
    plain_indices: Operand,
    values: Operand,
    size: Sequence[int] | None = None,
    *,
    dtype: DType = None,
    layout: Layout | None = None,
    device: Device = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> SparseTensor:
    """`sparse_csr_tensor` or `sparse_csc_tensor`, as `layout` says."""
    if layout not in (Layout.sparse_csr, Layout.sparse_csc):
        raise NotImplementedError(f"sparse_compressed_tensor: layout must be sparse_csr or sparse_csc, got {layout}")
    name, direction = f"{layout.name}_tensor", 1 if layout is Layout.sparse_csr else -1
    starts, plain = index_array(compressed_indices, name), index_array(plain_indices, name)
    stored = _own_values(values, dtype, device, requires_grad)
    if starts.ndim != 1 or plain.ndim != 1:
        raise NotImplementedError(f"{name}: there are no batches of compressed matrices; use a COO tensor for them")
    counts: np.ndarray = np.diff(starts.astype(np.int64))
    if stored.shape[:1] != plain.shape:
        raise InputError(f"{name}: got {len(plain)} indices, and values of shape {stored.shape}")
    if not starts.size or starts[0] != 0 or starts[-1] != len(plain) or (starts[1:] < starts[:-1]).any():
        raise InputError(f"{name}: the compressed indices must rise from 0 to the number of entries, {len(plain)}")
    shape = _full_shape(size, (len(counts), int(plain.max()) + 1 if plain.size else 0)[::direction], stored, name)
    if shape[::direction][0] != len(counts):
        raise InputError(
            f"{name}: size {shape} needs {shape[::direction][0] + 1} compressed indices, got {len(starts)}"
        )
    lines = np.repeat(np.arange(len(counts)), counts), plain
    pattern = Pattern.checked(lines[::direction], shape, name)
    pattern.is_coalesced = pattern.is_rising()
    return SparseTensor(pattern, stored, layout, dtypes.int32 if starts.dtype == np.int32 else dtypes.int64)


def sparse_csr_tensor(
    crow_indices: Operand, col_indices: Operand, values: Operand, size: Sequence[int] | None = None, **options: Any
) -> SparseTensor:
    """The matrix whose row r has the entries from `crow_indices[r]` up to `crow_indices[r + 1]`.

    Entry k is `values[k]`, in column `col_indices[k]`. The options are those of `sparse_coo_tensor`.
    """
    options["layout"] = Layout.sparse_csr
    return sparse_compressed_tensor(crow_indices, col_indices, values, size, **options)


def sparse_csc_tensor(
    ccol_indices: Operand, row_indices: Operand, values: Operand, size: Sequence[int] | None = None, **options: Any
) -> SparseTensor:
    """`sparse_csr_tensor`, with rows and columns exchanged."""
    options["layout"] = Layout.sparse_csc
    return sparse_compressed_tensor(ccol_indices, row_indices, values, size, **options)


def _convert_indices_from_coo_to_csr(input: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    """Where each of `size` rows starts among sorted row indices, and at last their number."""
    rows = index_array(input, "_convert_indices_from_coo_to_csr")
    if rows.ndim != 1 or (rows.size and (rows[0] < 0 or rows[-1] >= size or (rows[1:] < rows[:-1]).any())):
        raise InputError(f"_convert_indices_from_coo_to_csr: expected a sorted vector of indices below {size}")
    return wrap(np.searchsorted(rows, np.arange(size + 1)).astype(np.int32 if out_int32 else np.int64)).to(input.device)


def _convert_indices_from_csr_to_coo(
    crow_indices: Tensor, col_indices: Tensor, *, out_int32: bool = False, transpose: bool = False
) -> Tensor:
    """The (2, entries) indices of a matrix in compressed rows."""
    indices = sparse_csr_tensor(crow_indices, col_indices, np.zeros(len(col_indices), bool))._entries()[0].indices
    return wrap(np.array(indices[::-1] if transpose else indices, np.int32 if out_int32 else np.int64)).to(
        col_indices.device
    )


def from_scipy(matrix: Any) -> SparseTensor:
    """A COO tensor with a copy of the entries of one of SciPy's sparse matrices or arrays."""
    if not is_scipy_sparse(matrix):
        raise TypeError(f"from_scipy: expected one of SciPy's sparse matrices, got a {type(matrix).__name__}")
    pattern, values = scipy_entries(matrix, "from_scipy")
    return SparseTensor(pattern, wrap(values))


def from_parts(layout: Layout, parts: Sequence[Tensor], size: Sequence[int], is_coalesced: bool) -> SparseTensor:
    """The tensor that a file describes by its tensors of indices, and then its values."""
    if layout is Layout.sparse_coo:
        indices, values = parts
        return sparse_coo_tensor(indices, values, size, is_coalesced=is_coalesced)
    compressed, plain, values = parts
    return sparse_compressed_tensor(compressed, plain, values, size, layout=layout)


def in_layout(tensor: SparseTensor, layout: Layout) -> SparseTensor:
    """A sparse tensor in a sparse layout. Only a COO tensor stays uncoalesced."""
    if layout is tensor.layout:
        return tensor
    if layout is Layout.sparse_coo:
        return tensor.coalesce()
    if layout not in (Layout.sparse_csr, Layout.sparse_csc):
        raise NotImplementedError(f"to_sparse: the layouts are sparse_coo, sparse_csr and sparse_csc, not {layout}")
    if tensor.sparse_dim() != 2:
        raise NotImplementedError(f"the layout {layout} needs two sparse dimensions, not {tensor.sparse_dim()}")
    pattern, values = tensor.coalesce()._entries()
    if layout is Layout.sparse_csc and (order := pattern.by_columns.order) is not None:
        return SparseTensor(Pattern(pattern.indices[:, order], pattern.shape), values[tensor._constant(order)], layout)
    return SparseTensor(pattern, values.clone(), layout)


def values_at(dense: Tensor, pattern: Pattern) -> Tensor:
    """A dense tensor's elements, or slices, at a pattern's entries."""
    if not pattern.shape:
        return dense.expand(pattern.size, *dense.shape).clone()
    return dense[tuple(wrap(line).to(dense.device) for line in pattern.indices)]


def to_dense(tensor: SparseTensor, dtype: DType = None, *, masked_grad: bool | None = None) -> Tensor:
    """The dense tensor with the same elements."""
    pattern, values = tensor._entries()
    return summed_at(values.to(dtype), pattern.positions(), math.prod(pattern.shape)).reshape(tensor.shape)


@method
def to_sparse(
    tensor: Tensor,
    sparse_dim: int | None = None,
    *,
    layout: Layout | None = None,
    blocksize: Sequence[int] | None = None,
    dense_dim: int | None = None,
) -> Tensor:
    """A sparse tensor, by default COO, of the elements that are not 0. Only those get a gradient.

    The first `sparse_dim` axes are sparse, or all but the last `dense_dim`. A slice is kept if any of it is not 0.
    """
    layout = Layout.sparse_coo if layout is None else layout
    if blocksize is not None:
        raise NotImplementedError("to_sparse: there are no layouts in blocks")
    is_sparse = isinstance(tensor, SparseTensor)
    if sparse_dim is None:
        sparse_dim = tensor.sparse_dim() if is_sparse and dense_dim is None else tensor.ndim - (dense_dim or 0)
    if not min(tensor.ndim, 1) <= sparse_dim <= tensor.ndim or (is_sparse and sparse_dim != tensor.sparse_dim()):
        raise InputError(f"to_sparse: this tensor of shape {tensor.shape} cannot have {sparse_dim} sparse dimensions")
    if not isinstance(tensor, SparseTensor):
        is_kept: Any = np.asarray(kernels.to_host((tensor != 0)._values("to_sparse")))
        is_kept = is_kept.any(tuple(range(sparse_dim, tensor.ndim))) if sparse_dim < tensor.ndim else is_kept
        pattern = Pattern(np.argwhere(is_kept).T, is_kept.shape, is_coalesced=True)
        tensor = SparseTensor(pattern, values_at(tensor, pattern))
    return in_layout(tensor, layout)


@method
def to_sparse_coo(tensor: Tensor) -> Tensor:
    """`to_sparse`."""
    return tensor.to_sparse()


@method
def to_sparse_csr(tensor: Tensor, dense_dim: int | None = None) -> Tensor:
    """`to_sparse` of a matrix, in compressed rows."""
    return tensor.to_sparse(layout=Layout.sparse_csr, dense_dim=dense_dim)


@method
def to_sparse_csc(tensor: Tensor, dense_dim: int | None = None) -> Tensor:
    """`to_sparse` of a matrix, in compressed columns."""
    return tensor.to_sparse(layout=Layout.sparse_csc, dense_dim=dense_dim)


@method
def sparse_mask(tensor: Tensor, mask: Tensor) -> Tensor:
    """A sparse tensor of this one's elements at the entries of the sparse `mask`, whose own values do not matter."""
    if not isinstance(mask, SparseTensor) or mask.shape != tensor.shape:
        raise InputError(f"sparse_mask: the mask must be a sparse tensor of shape {tensor.shape}")
    mask = mask.coalesce() if mask.is_sparse else mask
    pattern = mask._entries()[0]
    if not isinstance(tensor, SparseTensor):
        return mask._with(values_at(tensor, pattern))
    if tensor.sparse_dim() != mask.sparse_dim():
        raise InputError("sparse_mask: the tensor and the mask must have equally many sparse dimensions")
    own, values = tensor.coalesce()._entries()
    found, places = own.find(pattern)
    return mask._with(summed_at(values[tensor._constant(places)], found, pattern.size))


def _older_constructor(name: str, dtype: np.dtype) -> Any:
    def construct(*given: Any, device: Device = None) -> SparseTensor:
        if all(isinstance(length, int) for length in given):
            given = (given or (0,),)
        return sparse_coo_tensor(*given, dtype=dtype, device=device)

    def holds(cls: type, value: object) -> bool:
        return isinstance(value, SparseTensor) and value.is_sparse and value.dtype == dtype

    kind = type("_SparseType", (type,), {"__call__": staticmethod(construct), "__instancecheck__": holds})
    return kind(name, (), {"__doc__": f"The older way to call `sparse_coo_tensor` for {dtype}, or to make zeros."})


ByteTensor = _older_constructor("ByteTensor", dtypes.uint8)
CharTensor = _older_constructor("CharTensor", dtypes.int8)
ShortTensor = _older_constructor("ShortTensor", dtypes.int16)
IntTensor = _older_constructor("IntTensor", dtypes.int32)
LongTensor = _older_constructor("LongTensor", dtypes.int64)
HalfTensor = _older_constructor("HalfTensor", dtypes.float16)
FloatTensor = _older_constructor("FloatTensor", dtypes.float32)
DoubleTensor = _older_constructor("DoubleTensor", dtypes.float64)

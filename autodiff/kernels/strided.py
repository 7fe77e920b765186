"""Buffers: descriptions of strided arrays that hold no memory. Planners of every device work on these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from autodiff.kernels import buffers
from autodiff.kernels.arrays import DeviceArray
from autodiff.kernels.sizes import greatest

# The slot of a buffer whose offset is an address.
ABSOLUTE = -1
# How many axes an elementwise loop can have, once `merge_axes` has joined what it can.
LOOP_RANK = 4


# It is never changed, but a frozen one would take four times as long to make.
@dataclass(slots=True, unsafe_hash=True)
class Buffer:
    """An array in a plan: which operand holds it, from which byte, and its shape and strides in elements."""

    slot: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    @staticmethod
    def absent(dtype: np.dtype) -> "Buffer":
        """Arrives in a kernel as a null pointer."""
        return Buffer(ABSOLUTE, 0, (), (), dtype)

    def only_if(self, condition: bool) -> "Buffer":
        """This buffer, or else an absent one, without a branch on the condition."""
        slot = ABSOLUTE + (self.slot - ABSOLUTE) * condition
        return Buffer(slot, self.offset * condition, self.shape, self.strides, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def span(self) -> int:
        """How many elements lie from its first to its last, gaps included, where no stride is negative."""
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple([step * self.dtype.itemsize for step in self.strides])

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from slowest to fastest."""
        return buffers.physical_order(self.shape, self.strides)

    def view(self, shape: Sequence[int], strides: Sequence[int] | None = None, start: int = 0) -> "Buffer":
        """The same memory from element `start` on, with another shape and strides (default: C order)."""
        strides = buffers.dense_strides(shape) if strides is None else tuple(strides)
        return Buffer(self.slot, self.offset + start * self.dtype.itemsize, tuple(shape), strides, self.dtype)

    def placed(self, slot: int, distance: int = 0) -> "Buffer":
        """The same in another slot, so many bytes further on."""
        return Buffer(slot, self.offset + distance, self.shape, self.strides, self.dtype)

    def box(self, ranges: Sequence[range | slice]) -> "Buffer":
        """The given positions along the last axes. Slices have all three numbers, which may be symbolic."""
        ranges = [*(slice(0, size, 1) for size in self.shape[: self.ndim - len(ranges)]), *ranges]
        axes = list(zip(ranges, self.strides, strict=True))
        shape = [greatest(0, -((along.start - along.stop) // along.step)) for along in ranges]
        start = sum(along.start * stride for along, stride in axes)
        return self.view(shape, [along.step * stride for along, stride in axes], start)

    def narrow(self, dim: int, start: int, length: int) -> "Buffer":
        """`length` positions along one axis."""
        shape = list(self.shape)
        shape[dim] = length
        return self.view(shape, self.strides, start * self.strides[dim])

    def select(self, dim: int, index: int) -> "Buffer":
        """One position along an axis, which is dropped."""
        return self.narrow(dim, index, 1).permute(*(axis for axis in range(self.ndim) if axis != dim))

    def permute(self, *axes: int) -> "Buffer":
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def transposed(self) -> "Buffer":
        """Each matrix of a stack, transposed."""
        return self.permute(*range(self.ndim - 2), self.ndim - 1, self.ndim - 2)

    def broadcast(self, shape: Sequence[int]) -> "Buffer":
        missing = len(shape) - len(self.shape)
        strides = [0] * missing
        for axis, size in enumerate(self.shape):
            if size != 1 and axis + missing >= 0 and size != shape[axis + missing]:
                raise ValueError(f"a kernel cannot broadcast shape {self.shape} to {tuple(shape)}")
            strides.append(self.strides[axis] if size != 1 else 0)
        return Buffer(self.slot, self.offset, tuple(shape), tuple(strides), self.dtype)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Whether it lies without gaps in `order` (default: C order)."""
        wanted = 1
        for axis in reversed(range(len(self.shape)) if order is None else order):
            if (size := self.shape[axis]) != 1 and self.strides[axis] != wanted:
                return False
            wanted *= size or 1
        return True

    def is_like(self, other: "Buffer") -> bool:
        """Whether the two have one shape and dtype, and lie without gaps in one order."""
        return all((x.shape, x.dtype) == (self.shape, self.dtype) and x.is_dense(self.order) for x in (self, other))


# What tells buffers apart, as a tuple. Sets and dicts of these are several times as fast as those of buffers.
identity = attrgetter("slot", "offset", "shape", "strides", "dtype")


def merge_axes(operands: Sequence[Buffer], order: Sequence[int]) -> list[Buffer]:
    """Same-shaped buffers with their axes in `order`, and joined wherever every buffer's strides allow."""
    if any(operand.shape != operands[0].shape for operand in operands):
        raise ValueError(f"a kernel needs arrays of one shape, got {[operand.shape for operand in operands]}")
    shape: list[int] = []
    strides: list[list[int]] = []
    for axis in order:
        size, steps = operands[0].shape[axis], [operand.strides[axis] for operand in operands]
        if size == 1:
            continue
        if shape and all(outer == step * size for outer, step in zip(strides[-1], steps, strict=True)):
            shape[-1], strides[-1] = shape[-1] * size, steps
        else:
            shape, strides = [*shape, size], [*strides, steps]
    shape, strides = shape or [1], strides or [[1] * len(operands)]
    return [operand.view(shape, [steps[i] for steps in strides]) for i, operand in enumerate(operands)]


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """NumPy's function of this name, for sizes that may be symbolic."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise ValueError(f"a kernel cannot broadcast the shapes {shapes} together")
    return tuple(result)


def leading_order(operands: Sequence[Buffer]) -> tuple[int, ...]:
    """The physical order of the fullest of some broadcast buffers. Among equals, one not in C order leads."""
    return max(operands, key=lambda x: (sum(map(bool, x.strides)), not x.is_dense())).order


def reduced_shape(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """`shape` with length 1 along `axes`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def padded_shape(x: Any, widths: Sequence[tuple[int, int]]) -> tuple[int, ...]:
    """The shape of x with margins of these widths along its last axes."""
    margins = [0] * (x.ndim - len(widths)) + [*map(sum, widths)]
    return tuple(size + margin for size, margin in zip(x.shape, margins, strict=True))


def describe(slot: int, array: Any, offset: int = 0) -> Buffer:
    """The buffer for something that has a shape, a dtype and strides in bytes."""
    dtype = array.dtype
    return Buffer(slot, offset, array.shape, tuple([step // dtype.itemsize for step in array.strides]), dtype)


def array_at(operand: Any, buffer: Buffer, strides: tuple[int, ...]) -> Any:
    """The view of an operand's array that `buffer` describes, given its `byte_strides`."""
    if isinstance(operand, DeviceArray):
        return operand.at(buffer.offset, buffer.shape, strides, buffer.dtype)
    if operand.flags.c_contiguous:
        return np.ndarray(buffer.shape, buffer.dtype, operand, 0 if 0 in buffer.shape else buffer.offset, strides)
    start = operand.__array_interface__["data"][0] + buffer.offset
    layout = {
        "version": 3,
        "shape": buffer.shape,
        "strides": strides,
        "typestr": buffer.dtype.str,
        "data": (start, False),
    }
    # A type string says no more of bfloat16 than its size.
    return np.asarray(SimpleNamespace(__array_interface__=layout, keep=operand)).view(buffer.dtype)

"""A call's layouts and options as one key. Asking from Python costs more than a small kernel does."""

import ctypes
import functools
from collections.abc import Callable, Iterator

import numpy as np

from autodiff.kernels.cpu.jit import kernel, routine
from autodiff.kernels.cpu.runtime.objects import (
    DTYPE,
    DTYPE_CODE,
    LENGTH,
    SHAPE,
    STRIDES,
    TYPE,
    contents,
    dict_next,
    dict_size,
    drop,
    fields,
    items,
    keep,
    new_bytes,
    new_tuple,
    rank_of,
)
from autodiff.kernels.cpu.simd.pointers import address_of, at_address


@kernel
def read_key(array_type: int, operands: int, options: int, with_sizes: int) -> int:
    """A new tuple of the operands' layouts, as bytes, and then each option's name and value.

    The bytes have the type of each operand and, for an array, its dtype, its rank and, `with_sizes`, shape and strides.
    """
    count = length = fields(operands)[LENGTH]
    for i in range(count):
        operand = items(operands)[i]
        if fields(operand)[TYPE] == array_type:
            length += 2 + 2 * with_sizes * rank_of(operand)
    layouts, pairs = new_bytes(0, 8 * length), dict_size(options)
    key = new_tuple(1 + 2 * pairs) if layouts else 0
    if not key:
        drop(layouts)
        return key
    # The first item meanwhile holds the place that the loop has reached in the dictionary.
    first = address_of(items(key))
    for i in range(1, 2 * pairs, 2):
        dict_next(options, first, first + 8 * i, first + 8 * i + 8)
        keep(items(key)[i])
        keep(items(key)[i + 1])
    items(key)[0], words = layouts, contents(layouts)
    for i in range(count):
        operand = items(operands)[i]
        array = fields(operand)
        words[0] = array[TYPE]
        words += 1
        if array[TYPE] == array_type:
            words[0], words[1] = fields(array[DTYPE])[DTYPE_CODE], rank_of(operand)
            axes = with_sizes * words[1]
            for axis in range(axes):
                words[2 + 2 * axis] = at_address(array[SHAPE], np.int64)[axis]
                words[3 + 2 * axis] = at_address(array[STRIDES], np.int64)[axis]
            words += 2 + 2 * axes
    return key


def first_sizes(operands: tuple) -> Iterator[int]:
    """For each operand, the word of a key's layouts at which its pairs of a size and a stride start."""
    at = 0
    for x in operands:
        yield at + 3
        at += 3 + 2 * x.ndim if type(x) is np.ndarray else 1


def key_routine() -> int:
    """The address of `read_key`."""
    return routine(read_key, int, int, int, int, gives_int=True)


@functools.cache
def _key_reader() -> Callable:
    return ctypes.PYFUNCTYPE(*[ctypes.py_object] * 4, ctypes.c_int64)(key_routine())


def key_of(operands: tuple, options: dict, with_sizes: bool = True) -> tuple:
    """`read_key`, for Python."""
    return _key_reader()(np.ndarray, operands, options, with_sizes)

"""Scripts: straight runs of steps on Python's objects, which one native loop performs.

Making an object and setting its slots takes Python dozens of instructions, and a script one step. Each step's result
goes to the next register. Its operands are registers, or objects that the script keeps, by their addresses.
"""

from typing import Any

import numpy as np

from autodiff.kernels.cpu.jit import helper, kernel, routine
from autodiff.kernels.cpu.runtime import objects
from autodiff.kernels.cpu.runtime.objects import (
    DATA,
    DTYPE,
    FLAGS,
    SHAPE,
    STRIDES,
    TYPE,
    WRITEABLE,
    call_object,
    contents,
    drop,
    fields,
    items,
    keep,
    new_instance,
    rank_of,
    tuple_of,
    with_stack,
)
from autodiff.kernels.cpu.runtime.templates import pack
from autodiff.kernels.cpu.simd.pointers import Pointer, ask, at_address, call, keep_rolled

MOST_REGISTERS, MOST_OPERANDS = 400, 48
# The kinds of step. That which reads a slot is `_SLOT` plus the number of the slot.
_CALL, _TUPLE, _NEW, _EITHER, _LIKE, _VIEW, _END, _SLOT = range(8)
# An array's layout: whether it can be written, its rank, and then its shape and strides.
_IS_WRITEABLE, _RANK, _AXES = range(3)
# How to make a view: NumPy's two functions for that, its distance in bytes from its source, and then its layout.
_NEW_ARRAY, _SET_BASE, _OFFSET, _LAYOUT = range(4)


class Register(int):
    """An object that a script is given, or that one of its steps gives."""


def _layout(array: np.ndarray) -> list[int]:
    return [WRITEABLE * array.flags.writeable, array.ndim, *array.shape, *array.strides]


class Script:
    """A script being written, whose first registers are `given`. Each method adds a step, and gives its register."""

    def __init__(self, count: int) -> None:
        self.given = [Register(i) for i in range(count)]
        self._count, self._most_operands = count, 0
        self._words: list[int] = []
        self._kept: list = []

    def _add(self, kind: int, *operands: Any) -> Register:
        self._kept += operands
        self._words += kind, len(operands), *[x if type(x) is Register else id(x) for x in operands]
        self._count, self._most_operands = self._count + 1, max(self._most_operands, len(operands))
        return Register(self._count - 1)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Register:
        """`function(*args, **kwargs)`."""
        return self._add(_CALL, function, tuple(kwargs), *args, *kwargs.values())

    def tuple(self, *members: Any) -> Register:
        """A tuple of these."""
        return self._add(_TUPLE, *members)

    def new(self, kind: type, **slots: Any) -> Register:
        """An instance of a class, with a value for each of its slots. Its `__init__` is not called."""
        return self._add(_NEW, kind, *[slots[name] for name in objects.slots_of(kind)])

    def slot(self, instance: Register, kind: type, name: str) -> Register:
        """The value in one of the slots of an instance of `kind`. It must have one."""
        return self._add(_SLOT + objects.slots_of(kind).index(name), instance)

    def either(self, first: Any, second: Any) -> Register:
        """`first`, or if that is None, `second`."""
        return self._add(_EITHER, first, second, None)

    def view(self, source: Register, view: np.ndarray, of: np.ndarray) -> Register:
        """The view that lies in `source` as `view` does in `of`, whose layout `source` must have."""
        offset = view.__array_interface__["data"][0] - of.__array_interface__["data"][0]
        return self._add(_VIEW, source, np.ndarray, view.dtype, pack([*objects.array_makers(), offset, *_layout(view)]))

    def expect_like(self, value: Register, model: Any) -> Register:
        """Give up, unless `value` has the type of `model`, and if that is an array, its dtype and layout."""
        layout = (model.dtype, pack(_layout(model))) if type(model) is np.ndarray else ()
        return self._add(_LIKE, value, type(model), *layout)

    def finish(self, result: Any) -> Any:
        """What `run_script` takes in order to give `result`; or None, if the script is too long."""
        self.either(result, None)
        fits = self._count <= MOST_REGISTERS and self._most_operands <= MOST_OPERANDS
        return (pack([*self._words, _END]), self._kept) if fits else None


@helper
def _has_layout(array: int, dtype: int, layout: Pointer) -> bool:
    rank, found = layout[_RANK], fields(array)
    if found[DTYPE] != dtype or found[FLAGS] & WRITEABLE != layout[_IS_WRITEABLE] or rank_of(array) != rank:
        return False
    shape, strides = at_address(found[SHAPE], np.int64), at_address(found[STRIDES], np.int64)
    for axis in range(rank):
        keep_rolled()
        if shape[axis] != layout[_AXES + axis] or strides[axis] != layout[_AXES + rank + axis]:
            return False
    return True


@helper
def _view(source: int, kind: int, dtype: int, how: Pointer) -> int:
    layout, data = how + _LAYOUT, fields(source)[DATA] + how[_OFFSET]
    rank, shape = layout[_RANK], layout + _AXES
    view = ask(how[_NEW_ARRAY], kind, keep(dtype), rank, shape, shape + rank, data, layout[_IS_WRITEABLE], 0)
    if view:
        call(how[_SET_BASE], view, keep(source))
    return view


@helper
def _perform(kind: int, operands: Pointer, count: int) -> int:
    """A step's result, or 0 if it has raised or given up."""
    first, second = operands[0], operands[1]
    if kind == _CALL:
        return call_object(first, operands + 2, count - 2, second)
    if kind >= _SLOT:
        return keep(fields(first)[kind - _SLOT])
    if kind == _TUPLE:
        return tuple_of(operands, count)
    if kind == _NEW:
        made = new_instance(first, 0)
        for i in range(count - 1 if made else 0):
            keep_rolled()
            fields(made)[i] = keep(operands[1 + i])
        return made
    if kind == _EITHER:
        return keep(second if first == operands[2] else first)
    if kind == _VIEW:
        return _view(first, second, operands[2], contents(operands[3]))
    if fields(first)[TYPE] == second and (count == 2 or _has_layout(first, operands[2], contents(operands[3]))):
        return keep(first)
    return 0


@with_stack(MOST_REGISTERS, MOST_OPERANDS)
@kernel
def run_script(script: int, given: Pointer, count: int, registers: Pointer, operands: Pointer) -> int:
    """The script's result, or 0 if it has raised or given up."""
    for i in range(count):
        keep_rolled()
        registers[i] = keep(given[i])
    step, result = contents(items(script)[0]), script
    while result and step[0] != _END:
        for i in range(step[1]):
            keep_rolled()
            operands[i] = registers[step[2 + i]] if step[2 + i] < MOST_REGISTERS else step[2 + i]
        result = registers[count] = _perform(step[0], operands, step[1])
        count += 1
        step += 2 + step[1]
    for i in range(count - 1):
        keep_rolled()
        drop(registers[i])
    return result


def script_routine() -> int:
    """The address of `run_script`."""
    return routine(run_script, int, "int64", int, gives_int=True)

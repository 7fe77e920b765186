"""A planned call, from its key to its results, in one built-in function.

It finds the call's sheet, or has a template fill one in. A sheet is the words that `Plan.sheet` lists: a header, the
tables that depend on sizes, the launches that fill more tables, the outputs, the slots of the results, and the
launches.
"""

from collections.abc import Callable

import numpy as np

from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu.jit import helper, kernel, routine
from autodiff.kernels.cpu.runtime import objects
from autodiff.kernels.cpu.runtime.allocation import free_block
from autodiff.kernels.cpu.runtime.driver import THREADS
from autodiff.kernels.cpu.runtime.layouts import key_routine
from autodiff.kernels.cpu.runtime.objects import (
    DATA,
    LENGTH,
    SHAPE,
    TYPE,
    WRITEABLE,
    contents,
    dict_size,
    drop,
    fields,
    has_raised,
    items,
    keep,
    list_items,
    look_up,
    new_int,
    new_tuple,
    references,
    store_item,
)
from autodiff.kernels.cpu.runtime.templates import FILL, pack
from autodiff.kernels.cpu.simd.pointers import Pointer, ask, at_address, c_function, call
from autodiff.kernels.registry import launch_listeners

# A sheet's header: the driver's routine and board, and its `start_workers`; the pool's `take`, `fitting` and `clock`;
# and the list of kernels.
_DRIVE, _BOARD, _START, _TAKE, _FITTING, _CLOCK, _KERNELS = range(7)
# Then how many threads, bytes of scratch, outputs and results (-1 for one in no tuple); and where the outputs start,
# and the launches that fill tables.
_THREADS, _SCRATCH, _OUTPUTS, _RESULTS, _BODY, _FILLING, SHEET_HEADER = range(7, 14)
# An output: its dtype, how many bytes to take from the pool, if any, its rank, and then its shape and strides.
_DTYPE, _POOLED, _RANK, _AXES = range(4)
# What the built-in is bound to: the addresses of objects and of routines, and up to how many plans and bytes it adds.
_PLANS, _TEMPLATES, _NONE, _UNPLANNED, _NDARRAY, _AS_ARRAY, _LISTENERS, _ARENAS, _NEW_ARENA = range(9)
_READ_KEY, _NEW_ARRAY, _SET_BASE, _MOST_KEPT, _MOST_BYTES = range(9, 14)

_call_on = c_function("PyObject_CallOneArg", "int64", "int64", "int64")
_hide_from_collector = c_function("PyObject_GC_UnTrack", "void", "int64")
_leave_gil = c_function("PyEval_SaveThread", "int64")
_regain_gil = c_function("PyEval_RestoreThread", "void", "int64")

# The arena of plans that need none, and one that stays in the cache from call to call, and is free if only here.
_arenas = [np.empty(0, np.uint8), np.empty(0, np.uint8)]


def _new_arena(nbytes: int) -> np.ndarray:
    """Scratch space. A small one is kept, and a large one goes back to the pool."""
    arena = buffers.pool.take(max(nbytes, tuning.POOLED_BYTES))[:]
    if nbytes <= tuning.KEPT_SCRATCH_BYTES:
        _arenas[1] = arena
    return arena


@helper
def _call_on_int(function: int, number: int) -> int:
    argument = new_int(number)
    result = _call_on(function, argument) if argument else 0
    drop(argument)
    return result


@helper
def _arena(bound: Pointer, nbytes: int) -> int:
    arena = list_items(bound[_ARENAS])[1 if nbytes else 0]
    if nbytes and (references(arena) != 1 or at_address(fields(arena)[SHAPE], np.int64)[0] < nbytes):
        return _call_on_int(bound[_NEW_ARENA], nbytes)
    return keep(arena)


@helper
def _new_output(bound: Pointer, sheet: Pointer, output: Pointer) -> int:
    owner = 0
    if output[_POOLED]:
        owner = free_block(sheet[_FITTING], at_address(fields(sheet[_CLOCK])[DATA], np.int64), output[_POOLED])
        owner = owner if owner else _call_on_int(sheet[_TAKE], output[_POOLED])
        if not owner:
            return owner
    rank, shape, dtype = output[_RANK], output + _AXES, keep(output[_DTYPE])
    data, flags = fields(owner)[DATA] if owner else 0, WRITEABLE if owner else 0
    array = ask(bound[_NEW_ARRAY], bound[_NDARRAY], dtype, rank, shape, shape + rank, data, flags, 0)
    if array and owner:
        call(bound[_SET_BASE], array, keep(owner))
    drop(owner)
    return array


@helper
def _run(bound: Pointer, sheet: Pointer, inputs: int, operands: int) -> int:
    """Fill the tuple of operands with the arena, the inputs, fresh outputs and None; launch; and give the result."""
    count, slots, at = fields(inputs)[LENGTH], items(operands), sheet + sheet[_BODY]
    last = 1 + count + sheet[_OUTPUTS]
    for slot in range(last):
        if slot == 0:
            made = _arena(bound, sheet[_SCRATCH])
        elif slot <= count:
            given = items(inputs)[slot - 1]
            is_scalar = fields(given)[TYPE] != bound[_NDARRAY] and given != bound[_NONE]
            made = _call_on(bound[_AS_ARRAY], given) if is_scalar else keep(given)
        else:
            made = _new_output(bound, sheet, at)
            at += _AXES + 2 * at[_RANK]
        if not made:
            return made
        slots[slot] = made
    slots[last], results = keep(bound[_NONE]), sheet[_RESULTS]
    # Short programs keep the GIL: getting it back from a busy thread takes milliseconds.
    state = _leave_gil() if sheet[_THREADS] > 1 else 0
    call(sheet[_DRIVE], sheet[_BOARD], at + abs(results), operands)
    if state:
        _regain_gil(state)
    if results < 0:
        return keep(slots[at[0]])
    result = new_tuple(results)
    for i in range(results if result else 0):
        items(result)[i] = keep(slots[at[i]])
    return result


@helper
def _from_template(bound: Pointer, key: int, inputs: int, options: int) -> int:
    class_key = ask(bound[_READ_KEY], bound[_NDARRAY], inputs, options, 0)
    template = look_up(bound[_TEMPLATES], class_key) if class_key else 0
    plan = 0
    if template:
        plan = ask(contents(items(template)[0])[FILL], keep(template), items(key)[0])
        drop(template)
    drop(class_key)
    if not plan:
        return plan
    sheet, kept = contents(items(plan)[0]), dict_size(bound[_PLANS])
    if sheet[sheet[_FILLING]]:
        call(sheet[_DRIVE], sheet[_BOARD], sheet + sheet[_FILLING], inputs)
    # Shapes that never stop changing must not push out the plans that Python had to make, or fill the memory.
    has_room = kept < bound[_MOST_KEPT] and kept * fields(items(plan)[0])[LENGTH] < bound[_MOST_BYTES]
    if has_room and store_item(bound[_PLANS], key, plan):
        drop(plan)
        return 0
    return plan


@kernel
def run_planned(addresses: int, arguments: Pointer, count: int) -> int:
    """The result of the call with this tuple of arrays and this dictionary of options, or else NotImplemented."""
    bound, inputs, options = contents(addresses), arguments[0], arguments[1]
    key = ask(bound[_READ_KEY], bound[_NDARRAY], inputs, options, 1)
    plan = look_up(bound[_PLANS], key) if key else 0
    if plan:
        # Another thread may empty the caches while this one calls Python, or runs kernels.
        keep(plan)
    elif not has_raised():
        plan = _from_template(bound, key, inputs, options)
    drop(key)
    if not plan:
        return 0 if has_raised() else keep(bound[_UNPLANNED])
    sheet, reply, listeners = contents(items(plan)[0]), keep(bound[_NONE]), fields(bound[_LISTENERS])[LENGTH]
    if listeners:
        drop(reply)
        reply = _call_on(list_items(bound[_LISTENERS])[listeners - 1], sheet[_KERNELS])
    if reply and sheet[_THREADS] > max(at_address(sheet[_BOARD], np.int64)[THREADS], 1):
        drop(reply)
        reply = _call_on_int(sheet[_START], sheet[_THREADS])
    operands, result = new_tuple(2 + fields(inputs)[LENGTH] + sheet[_OUTPUTS]) if reply else 0, 0
    if operands:
        _hide_from_collector(operands)
        result = _run(bound, sheet, inputs, operands)
    drop(operands)
    drop(reply)
    drop(plan)
    return result


def runner(plans: dict[tuple, tuple], templates: dict[tuple, tuple]) -> Callable[[tuple, dict], object]:
    """`run_planned` on these caches. A plan is a tuple that starts with its packed sheet."""
    things = plans, templates, None, NotImplemented, np.ndarray, np.asarray, launch_listeners, _arenas, _new_arena
    routines = key_routine(), *objects.array_makers()
    addresses = pack([*map(id, things), *routines, tuning.FILLED_PLANS, tuning.TABLE_BYTES_PER_KERNEL])
    return objects.builtin("run_planned", routine(run_planned, int, "int64", int, gives_int=True), addresses, things)

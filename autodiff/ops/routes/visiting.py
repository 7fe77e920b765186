"""The native twin of `visit` in `core/backward.py`, for a pass with no handler and no pause.

It takes the same nodes in the same order, and calls Python for each pull and for whatever is out of the ordinary.
"""

import functools
from collections.abc import Callable

import numpy as np

from autodiff.core import Node, Total, writes
from autodiff.core.backward import pull_and_fit
from autodiff.core.gradients import add
from autodiff.kernels.cpu.jit import helper, kernel, routine
from autodiff.kernels.cpu.runtime import objects
from autodiff.kernels.cpu.runtime.objects import (
    BASE,
    LENGTH,
    TYPE,
    attribute,
    call_object,
    contents,
    drop,
    fields,
    is_subclass,
    items,
    keep,
    list_items,
    look_up,
    members_of,
    new_int,
    store_item,
    with_stack,
)
from autodiff.kernels.cpu.runtime.templates import pack
from autodiff.kernels.cpu.simd.pointers import Pointer, c_function, keep_rolled

# What the built-in is bound to, and its arguments after the first node and its gradient.
_NONE, _TRUE, _TUPLE, _NDARRAY, _SCALAR, _TOTAL, _WRITES, _WRITTEN, _LATEST, _SAVES, _CHECK, _PULL, _ADD = range(13)
_PENDING, _HEAP, _SETTLE, _PASSES_ALL_ON, _RETAIN, _ON_TENSORS = range(2, 8)
_HOOKS, _NUMBER, _OP, _PARENTS, _ITS_PULL, _SAVED = map(
    objects.slots_of(Node).index, ("hooks", "number", "op", "parents", "pull", "saved")
)

_as_int = c_function("PyLong_AsLongLong", "int64", "int64")
_is_true = c_function("PyObject_IsTrue", "int32", "int64")
_append = c_function("PyList_Append", "int32", "int64", "int64")
_remove_item = c_function("PyDict_DelItem", "int32", "int64", "int64")


@helper
def _number(node: int) -> int:
    return _as_int(fields(node)[_NUMBER])


@helper
def _push(heap: int, node: int) -> bool:
    """Add a node to a list that is a heap, with the latest on top. False if that has raised."""
    if _append(heap, node):
        return False
    nodes, at, number = list_items(heap), fields(heap)[LENGTH] - 1, _number(node)
    while at and _number(nodes[(at - 1) >> 1]) < number:
        nodes[at] = nodes[(at - 1) >> 1]
        at = (at - 1) >> 1
    nodes[at] = node
    return True


@helper
def _pop(heap: int) -> int:
    """Take the latest node off the heap. The caller gets the reference that the list had."""
    nodes, count = list_items(heap), fields(heap)[LENGTH] - 1
    fields(heap)[LENGTH] = count
    latest, last, at, number = nodes[0], nodes[count], 0, _number(nodes[count])
    while 2 * at + 1 < count:
        child = 2 * at + 1
        if child + 1 < count and _number(nodes[child + 1]) > _number(nodes[child]):
            child += 1
        if _number(nodes[child]) < number:
            break
        nodes[at], at = nodes[child], child
    nodes[at] = last
    return latest


@helper
def _has_hooks(bound: Pointer, node: int) -> bool:
    """Whether a node has ever had hooks. A leaf may lose its last one while it waits on the heap."""
    return fields(node)[_HOOKS] != bound[_NONE]


@helper
def _is_never_written(bound: Pointer, value: int) -> bool:
    """Whether a saved value plainly needs no check: None, a scalar, or an array whose memory `writes` has not met."""
    if fields(value)[TYPE] != bound[_NDARRAY]:
        return value == bound[_NONE] or is_subclass(fields(value)[TYPE], bound[_SCALAR]) != 0
    memory = fields(value)[BASE] if fields(value)[BASE] else value
    if fields(memory)[TYPE] != bound[_NDARRAY] or fields(memory)[BASE]:
        return False
    key = new_int(memory)
    is_unknown = key != 0 and look_up(bound[_WRITTEN], key) == 0
    drop(key)
    return is_unknown


@helper
def _needs_check(bound: Pointer, node: int) -> bool:
    """Whether what a node saved may have been freed or overwritten, so that `writes.check` must look."""
    saved, latest = fields(node)[_SAVED], attribute(bound[_WRITES], bound[_LATEST])
    is_older = _number(node) < _as_int(latest)
    drop(latest)
    if fields(saved)[TYPE] != bound[_TUPLE]:
        return is_older or saved == bound[_NONE]
    for i in range(fields(saved)[LENGTH] if is_older else 0):
        keep_rolled()
        if not _is_never_written(bound, items(saved)[i]):
            return True
    return False


@helper
def _free_saved(bound: Pointer, node: int) -> bool:
    """Free what a node saved, if its op saves anything. False if that has raised."""
    saves = attribute(fields(node)[_OP], bound[_SAVES])
    if saves and _is_true(saves):
        saved = fields(node)[_SAVED]
        fields(node)[_SAVED] = keep(bound[_NONE])
        drop(saved)
    drop(saves)
    return saves != 0


@helper
def _give(bound: Pointer, given: Pointer, parent: int, g: int, passed: Pointer) -> bool:
    """Add a gradient to what waits at a parent. False if that has raised."""
    earlier = look_up(given[_PENDING], parent)
    if earlier:
        passed[0], passed[1], passed[2] = earlier, g, parent
        total = call_object(bound[_ADD], passed, 3, 0)
        is_stored = total != 0 and store_item(given[_PENDING], parent, total) == 0
        drop(total)
        return is_stored
    if store_item(given[_PENDING], parent, g):
        return False
    return (fields(parent)[_OP] == bound[_NONE] and not _has_hooks(bound, parent)) or _push(given[_HEAP], parent)


@helper
def _pull(bound: Pointer, given: Pointer, step: Pointer, passed: Pointer) -> bool:
    """Pull the `step`, which is a node, its gradient, the parents and the pull. False if that has raised."""
    node, parents, pull = step[0], step[2], step[3]
    if _needs_check(bound, node):
        checked = call_object(bound[_CHECK], step, 1, 0)
        if not checked:
            return False
        drop(checked)
    passed[0], passed[1], passed[2], passed[3] = node, step[1], parents, given[_ON_TENSORS]
    gradients = call_object(bound[_PULL] if pull == bound[_NONE] else pull, passed, 4, 0)
    is_well = gradients != 0 and (given[_RETAIN] == bound[_TRUE] or _free_saved(bound, node))
    for i in range(min(fields(parents)[LENGTH], fields(gradients)[LENGTH]) if is_well else 0):
        keep_rolled()
        parent, g = items(parents)[i], members_of(gradients, bound[_TUPLE])[i]
        if is_well and g != bound[_NONE] and parent != bound[_NONE]:
            is_well = _give(bound, given, parent, g, passed)
    drop(gradients)
    return is_well


@helper
def _settled(bound: Pointer, given: Pointer, step: Pointer) -> bool:
    """Fill in the parents and the pull of a step, or replace it by what `settle` gives. False if that has raised."""
    node = step[0]
    step[2], step[3] = keep(fields(node)[_PARENTS]), keep(fields(node)[_ITS_PULL])
    if fields(step[1])[TYPE] != bound[_TOTAL] and not _has_hooks(bound, node):
        if given[_PASSES_ALL_ON] == bound[_NONE]:
            return True
        answer = call_object(given[_PASSES_ALL_ON], step, 1, 0)
        drop(answer)
        if answer == 0 or answer == bound[_TRUE]:
            return answer != 0
    other = call_object(given[_SETTLE], step, 2, 0)
    for i in range(4 if other else 0):
        keep_rolled()
        drop(step[i])
        step[i] = keep(items(other)[i])
    drop(other)
    return other != 0


@with_stack(4, 4)
@kernel
def visit_onward(addresses: int, given: Pointer, count: int, step: Pointer, passed: Pointer) -> int:
    """Visit a node, and then each that has a gradient."""
    bound = contents(addresses)
    step[0], step[1] = keep(given[0]), keep(given[1])
    while True:
        is_well = _settled(bound, given, step) and _pull(bound, given, step, passed)
        for i in range(4):
            keep_rolled()
            drop(step[i])
        if not is_well or not fields(given[_HEAP])[LENGTH]:
            return keep(bound[_NONE]) if is_well else 0
        step[0] = _pop(given[_HEAP])
        step[1] = keep(look_up(given[_PENDING], step[0]))
        _remove_item(given[_PENDING], step[0])


@functools.cache
def native_visit() -> Callable:
    """`visit_onward`, as a built-in function."""
    kinds, functions = (tuple, np.ndarray, np.generic, Total), (writes.check, pull_and_fit, add)
    things = None, True, *kinds, writes, writes.by_owner, "latest", "saves", *functions
    address = routine(visit_onward, int, "int64", int, gives_int=True)
    return objects.builtin("visit_onward", address, pack([*map(id, things)]), things)

"""The native side of call records: from a call to its key, and from the key to its script's result.

A key has a few words for each thing in the arguments. `int`, `float`, `int64` and `float64` count by value, tuples,
lists and slices by what they hold, tensors by their layouts, and all else by identity. A view counts as unlike a whole
storage: an op such as `as_strided` may reach behind it, to a base that no key describes, and then gets no record.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import conventions, devices, dtypes
from autodiff.core import Storage, Tensor, anywhere, mode
from autodiff.kernels import cores, tuning
from autodiff.kernels.cpu.jit import helper, kernel, routine
from autodiff.kernels.cpu.runtime import objects
from autodiff.kernels.cpu.runtime.objects import (
    DATA,
    DTYPE,
    FLAGS,
    LENGTH,
    SHAPE,
    STRIDES,
    TYPE,
    WRITEABLE,
    attribute,
    call_object,
    contents,
    dict_next,
    dict_size,
    drop,
    fields,
    has_raised,
    hash_of,
    is_subclass,
    items,
    keep,
    look_up,
    members_of,
    new_bytes,
    new_int,
    rank_of,
    store_item,
    tuple_of,
    with_stack,
)
from autodiff.kernels.cpu.runtime.scripts import script_routine
from autodiff.kernels.cpu.runtime.templates import pack
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of, ask, at_address, c_function, keep_rolled
from autodiff.ops.routes.listening import listen

# A call with more than so many things, tensors or words of key has no record.
_MOST_THINGS, _MOST_TENSORS, _MOST_WORDS = 64, 24, 320
# The attributes on which any call may depend, each after its holder.
_SETTINGS = mode, "grad", mode, "autocast", dtypes.precision, "numpy", dtypes, "_default", devices.default, "device"
# What the built-in is bound to: the addresses of objects, and of `run_script`.
_NONE, _TRUE, _NOT_MADE, _INT, _FLOAT, _INT64, _FLOAT64, _TUPLE, _LIST, _SLICE, _NDARRAY, _TENSOR = range(12)
_STORAGE, _EXCEPTION, _ANYWHERE, _ATTRIBUTES, _RECORDS, _SIGHTINGS, _LEARN, _RUN = range(12, 20)
_ARRAY, _NODE, _ITS_STORAGE, _RECIPE = map(objects.slots_of(Tensor).index, ("_array", "_node", "_storage", "_recipe"))
_PLAIN, _ALIASES = map(objects.slots_of(Storage).index, ("plain", "aliases"))
# What a key says of a tensor besides its layout, as bits of one word. `WRITEABLE` is another.
_HAS_NODE, _SHARED_IN_ORDER, _SHARED_OUT_OF_ORDER, _IS_VIEW = 1, 2, 4, 8
# A key's hash picks one of these places, which holds a hash and its score. The last word is the score that suffices.
_PLACES = 1 << 13

_as_int64 = c_function("PyLong_AsLongLongAndOverflow", "int64", "int64", "int64")
_error_is = c_function("PyErr_ExceptionMatches", "int32", "int64")
_clear_error = c_function("PyErr_Clear", "void")

# By a key's hash: the key, the script, and what the key names by identity; or None, if Python must make the call.
_records: dict[int, tuple | None] = {}
_sightings = np.zeros(2 * _PLACES + 1, np.int64)


@helper
def _describe(bound: Pointer, tensor: int, words: Pointer, room: int) -> int:
    """Write a tensor's words, and give their number; or 0, if it is not plain or they do not fit."""
    array, node, storage = fields(tensor)[_ARRAY], fields(tensor)[_NODE], fields(tensor)[_ITS_STORAGE]
    if not (array and node and storage):
        return 0
    words[0], words[1] = fields(array)[TYPE], 0 if node == bound[_NONE] else _HAS_NODE
    if storage != bound[_NONE]:
        if fields(storage)[TYPE] != bound[_STORAGE] or fields(storage)[_PLAIN] != bound[_TRUE]:
            return 0
        words[1] += _SHARED_IN_ORDER if fields(storage)[_ALIASES] == bound[_NONE] else _SHARED_OUT_OF_ORDER
        words[1] += 0 if fields(tensor)[_RECIPE] == bound[_NONE] else _IS_VIEW
    if words[0] != bound[_NDARRAY]:
        return 2
    rank, found = rank_of(array), fields(array)
    if 4 + 2 * rank > room:
        return 0
    words[1] += found[FLAGS] & WRITEABLE
    words[2], words[3] = found[DTYPE], rank
    for axis in range(rank):
        keep_rolled()
        words[4 + 2 * axis] = at_address(found[SHAPE], np.int64)[axis]
        words[5 + 2 * axis] = at_address(found[STRIDES], np.int64)[axis]
    return 4 + 2 * rank


@helper
def _read_key(bound: Pointer, things: Pointer, count: int, key: Pointer, length: int, given: Pointer) -> tuple:
    """Add the things to the key, and each tensor, its array and its node to `given`. Gives both lengths, or zeros."""
    at = used = 0
    while at < count:
        if length + 4 > _MOST_WORDS:
            return 0, 0
        thing, words = things[at], key + length
        kind = fields(thing)[TYPE]
        words[0], words[1] = kind, thing
        at, length = at + 1, length + 2
        if kind == bound[_INT]:
            # The first word becomes a flag of overflow. An integer that overflows counts by identity.
            words[0] = 0
            number = _as_int64(thing, address_of(words))
            words[1] = thing if words[0] else number
        elif kind == bound[_FLOAT] or kind == bound[_FLOAT64] or kind == bound[_INT64]:
            words[1] = fields(thing)[0]
        elif kind == bound[_TUPLE] or kind == bound[_LIST] or kind == bound[_SLICE]:
            members, size = fields(thing), 3
            if kind != bound[_SLICE]:
                members, size = members_of(thing, bound[_TUPLE]), fields(thing)[LENGTH]
            if count + size > _MOST_THINGS:
                return 0, 0
            for i in range(size):
                keep_rolled()
                things[count + i] = members[i]
            words[1], count = size, count + size
        elif kind == bound[_TENSOR] or (thing != bound[_NONE] and is_subclass(kind, bound[_TENSOR])):
            # Its place among the distinct tensors, so that `x * x` is not taken for `x * y`.
            place = 0
            while place < used and given[place] != thing:
                place += 3
            words[1] = place
            if place == used:
                size = _describe(bound, thing, words + 2, _MOST_WORDS - length)
                if not size or used == 3 * _MOST_TENSORS:
                    return 0, 0
                given[used], given[used + 1], given[used + 2] = thing, fields(thing)[_ARRAY], fields(thing)[_NODE]
                length, used = length + size, used + 3
    return length, used


@helper
def _has_key(record: int, key: Pointer, length: int) -> bool:
    known = items(record)[0]
    if fields(known)[LENGTH] != 8 * length:
        return False
    differences = 0
    for i in range(length):
        keep_rolled()
        differences |= contents(known)[i] ^ key[i]
    return differences == 0


@helper
def _is_due(bound: Pointer, code: int) -> bool:
    """Count a key. It gains more than a rival for its place takes away, so that two cannot block each other."""
    sightings = at_address(fields(bound[_SIGHTINGS])[DATA], np.int64)
    place = sightings + 2 * (code & _PLACES - 1)
    if place[0] != code and place[1] > 0:
        place[1] -= 1
        return False
    place[0], score = code, place[1] + 2
    place[1] = score if score < sightings[2 * _PLACES] else 0
    return place[1] == 0


@helper
def _learn(bound: Pointer, arguments: Pointer, name: int, key: Pointer, length: int, given: Pointer, used: int) -> int:
    """Call `_make_record`. The key and `given` are used up."""
    for i in range(0, used, 3):
        keep_rolled()
        given[i // 3] = given[i]
    passed, text, tensors = key, new_bytes(address_of(key), 8 * length), tuple_of(given, used // 3)
    passed[0], passed[1], passed[2] = name, text, tensors
    passed[3], passed[4], passed[5] = arguments[0], arguments[1], arguments[2]
    result = call_object(bound[_LEARN], passed, 6, 0) if text and tensors else 0
    drop(text)
    drop(tensors)
    return result


@helper
def _run(bound: Pointer, name: int, record: int, given: Pointer, used: int) -> int:
    """The result of a record's script. One that gives up, as on a shape that depends on values, is dropped."""
    # Another thread may drop the record meanwhile.
    result = ask(bound[_RUN], items(keep(record))[1], given, used)
    drop(record)
    if result:
        return result
    # Scripts change nothing, so Python can start again, and raise in its own words.
    if has_raised():
        if not _error_is(bound[_EXCEPTION]):
            return result
        _clear_error()
    elif store_item(bound[_RECORDS], name, bound[_NONE]):
        return result
    return keep(bound[_NOT_MADE])


@with_stack(_MOST_THINGS, _MOST_WORDS, 3 * _MOST_TENSORS)
@kernel
def replay(addresses: int, arguments: Pointer, count: int, things: Pointer, key: Pointer, given: Pointer) -> int:
    """The result of `function(*args, **kwargs)`, given those three, or else `...`. `kwargs` may be None."""
    bound, kwargs = contents(addresses), arguments[2]
    none, count = bound[_NONE], 1 if kwargs == bound[_NONE] else 1 + 2 * dict_size(kwargs)
    if fields(bound[_ANYWHERE])[LENGTH] or count > _MOST_THINGS:
        return keep(bound[_NOT_MADE])
    things[0], key[0] = arguments[1], 0
    for i in range(1, count, 2):
        keep_rolled()
        dict_next(kwargs, address_of(key), address_of(things + i), address_of(things + i + 1))
    key[0], key[1], length = arguments[0], count, 2
    for i in range(0, fields(bound[_ATTRIBUTES])[LENGTH], 2):
        keep_rolled()
        key[length] = attribute(items(bound[_ATTRIBUTES])[i], items(bound[_ATTRIBUTES])[i + 1])
        if not key[length]:
            return 0
        drop(key[length])
        length += 1
    length, used = _read_key(bound, things, count, key, length, given)
    if not used:
        return keep(bound[_NOT_MADE])
    code = hash_of(key, length)
    name = new_int(code)
    if not name:
        return name
    record = look_up(bound[_RECORDS], name)
    if record and record != none and _has_key(record, key, length):
        result = _run(bound, name, record, given, used)
    elif not record and _is_due(bound, code):
        result = _learn(bound, arguments, name, key, length, given, used)
    else:
        result = keep(bound[_NOT_MADE])
    drop(name)
    return result


def _make_record(name: int, key: bytes, tensors: tuple, function: Callable, args: tuple, kwargs: dict | None) -> Any:
    """Make a call, and keep what it did. Gives its result, or `...` if it has not been made."""
    if len(_records) >= tuning.MOST_RECORDS:
        # A program with more calls than that must not spend its time on learning them again and again.
        _sightings[-1] *= 2
        _records.clear()
    _records[name] = None
    result, script, named = listen(function, args, kwargs or {}, tensors)
    if script is not None:
        _records[name] = key, script, named, function, [*map(getattr, _SETTINGS[::2], _SETTINGS[1::2])]
    return result


def forget() -> None:
    """Drop all records, as after a change to `tuning`."""
    _records.clear()
    _sightings[:-1], _sightings[-1] = 0, 2 * tuning.CALLS_BEFORE_RECORD


@functools.cache
def native_replay() -> Callable:
    """`replay`, as a built-in function."""
    forget()
    cores.on_change.append(forget)
    conventions.on_change.append(forget)
    kinds = int, float, np.int64, np.float64, tuple, list, slice, np.ndarray, Tensor, Storage, Exception
    things = None, True, ..., *kinds, anywhere, _SETTINGS, _records, _sightings, _make_record
    addresses = pack([*map(id, things), script_routine()])
    return objects.builtin("replay", routine(replay, int, "int64", int, gives_int=True), addresses, things)

"""What a user's iterable or function can reach: its random generators, and a sample of the rest of its state."""

import collections
import gc
import itertools
import random
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from autodiff import Generator, Tensor
from autodiff.kernels import to_host
from nn.data import DataLoader

_GENERATORS = (Generator, np.random.Generator, np.random.RandomState, random.Random)
_SCALARS = (int, float, str, bytes, np.generic, types.NoneType)
_OPAQUE = (*_GENERATORS, *_SCALARS, Tensor, np.ndarray, set, frozenset, type, types.ModuleType, types.CodeType)
# A data set may hold millions of objects, and a shuffle shows in its first few.
_MAX_DEPTH, _MAX_BRANCHES, _MAX_OBJECTS, _SAMPLED_ELEMENTS = 6, 128, 10_000, 1024


def _names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used(constant)


def _globals_used(code: types.CodeType, namespace: dict[str, Any]) -> dict[str, Any]:
    """Imported functions are left out: they lead into libraries."""
    used = {name: namespace[name] for name in _names_used(code) if name in namespace}
    return {
        name: value
        for name, value in used.items()
        if not isinstance(value, types.FunctionType) or value.__globals__ is namespace
    }


def _class_members(kind: type) -> dict[str, Any]:
    """Its methods, and the generators that all its instances share."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return {name: member for name, member in members.items() if isinstance(member, (types.FunctionType, *_GENERATORS))}


def _branches(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, _OPAQUE):
        return ()
    if type(value) in (list, tuple, collections.deque):
        return enumerate(value)
    if isinstance(value, dict):
        return ((key if isinstance(key, str) else place, item) for place, (key, item) in enumerate(value.items()))
    if isinstance(value, types.FunctionType):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        return (cells | _globals_used(value.__code__, value.__globals__) | {"defaults": value.__defaults__}).items()
    if isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        return (_globals_used(frame.f_code, frame.f_globals) | dict(frame.f_locals)).items() if frame else ()
    if isinstance(value, DataLoader):  # the rest is what it notes of each epoch
        return [(name, option) for name, option in vars(value).items() if not name.startswith("_")]
    # An object with slots, a cell, a partial or a `map` shows its parts only to the garbage collector.
    parts = getattr(value, "__dict__", None) or dict(enumerate(gc.get_referents(value)))
    return [*parts.items(), *_class_members(type(value)).items()]


def _walk(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The objects nearest to `root`, each with its dotted path."""
    queue, seen = collections.deque([(name, root, 0)]), {}
    for _ in range(_MAX_OBJECTS):
        if not queue:
            return
        path, value, depth = queue.popleft()
        if isinstance(value, _SCALARS) or id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            if depth < _MAX_DEPTH and len(queue) < _MAX_OBJECTS:
                branches = itertools.islice(_branches(value), _MAX_BRANCHES)
                queue.extend((f"{path}.{key}", branch, depth + 1) for key, branch in branches)


def only_generators(values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Of named values, the random generators that have a state."""
    return {
        name: value
        for name, value in values
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
    }


def generators_in(root: Any, name: str) -> dict[str, Any]:
    """The random generators among an object's attributes, and those that its code names, by dotted path."""
    return only_generators(_walk(root, name))


def sampled_checksum(values: Iterable, total: int = 0) -> int:
    """A CRC-32 of numbers, strings, and evenly spaced elements of arrays. Other objects do not count."""
    for value in values:
        if isinstance(value, Tensor):
            value = to_host(value._values("a checksum"))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            sample = np.asarray(value).flat[:: value.size // _SAMPLED_ELEMENTS | 1]
            total = zlib.crc32(sample.tobytes(), zlib.crc32(repr(value.shape).encode(), total))
        elif isinstance(value, _SCALARS):
            total = zlib.crc32(repr(value).encode(), total)
    return total


def fingerprint(root: Any) -> int | None:
    """A number that changes with an object's state, apart from its generators'. None if that state is hidden."""
    values = [value for _, value in _walk(root, "")]
    return None if any(isinstance(value, Iterator) for value in values) else sampled_checksum(values, len(values))

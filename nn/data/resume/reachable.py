"""What a user's data set, sampler or function can reach: its random generators, and a sample of the rest of its state.

`parts` finds all the data sets, samplers and transforms in an object. `walk` goes on from those for a limited distance,
through any attribute and through the variables that their code names. Each find has a dotted path, which is the same in
another process. Objects are told apart by `type`, since `isinstance` would run the code of a proxy.
"""

import collections
import dis
import functools
import gc
import itertools
import logging
import os
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from autodiff import Tensor, marks

from ...module import Module
from ..checksums import SCALARS, checksum
from ..dataset import Dataset
from ..samplers import Sampler
from . import generators

# Objects by their paths.
Named = dict[str, Any]
Branches = Iterable[tuple[Any, Any]]
_OPAQUE = (*generators.KINDS, *SCALARS, Tensor, np.ndarray, types.ModuleType, logging.Logger, type(os.environ))
_PARTS, _ROUTINES = (Dataset, Sampler, *generators.KINDS), (type, types.FunctionType, types.MethodType)
_CONTAINERS = (list, tuple, collections.deque, set, frozenset)
# A list may hold millions of objects. Its first `_FEW` show their kind, and its first `SAMPLE` a shuffle.
SAMPLE, _FEW = 128, 8
_MAX_DEPTH, _MAX_OBJECTS, _MAX_FUNCTIONS = 8, 10_000, 200


def _is_part(value: Any) -> bool:
    is_transform = callable(value) and not issubclass(type(value), _ROUTINES)
    return is_transform or issubclass(type(value), _PARTS)


def attributes(holder: Any) -> dict[str, Any]:
    """An object's own, which one with slots lacks."""
    try:
        return object.__getattribute__(holder, "__dict__")
    except (AttributeError, TypeError):
        return {}


def _entries(container: Any) -> Branches:
    if issubclass(type(container), dict):
        numbered = enumerate(dict.items(container))
        return ((key if isinstance(key, str) else place, item) for place, (key, item) in numbered)
    return enumerate(container)


def parts(roots: Named) -> Named:
    """The `roots`, and the data sets, samplers, transforms, modules and generators in them."""
    found, seen, queue = {}, set(), collections.deque(roots.items())
    while queue:
        path, holder = queue.popleft()
        if id(holder) in seen:
            continue
        seen.add(id(holder))
        found[path] = holder
        for name, value in list(attributes(holder).items()):
            if _is_part(value):
                queue.append((f"{path}.{name}", value))
            elif type(value) in (list, tuple, dict):
                first = itertools.islice(value.values() if type(value) is dict else value, _FEW)
                if any(map(_is_part, first)):
                    queue += [(f"{path}.{name}.{key}", entry) for key, entry in _entries(value) if _is_part(entry)]
    return found


def _is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether a module's variables are no part of a user's program."""
    origin = getattr(namespace.get("__spec__"), "origin", None) or ""
    is_installed = origin in ("built-in", "frozen") or marks.is_standard_library(origin) or marks.is_third_party(origin)
    return is_installed or marks.is_library(namespace)


@functools.lru_cache(maxsize=1024)
def _mentions(code: types.CodeType) -> tuple[list[str], list[str], list[str]]:
    """The global variables, the attributes and the strings in some code, and in that which it defines."""
    steps = list(dis.get_instructions(code))
    names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    members = [step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    found = names, members, [constant for constant in code.co_consts if isinstance(constant, str)]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for own, inner in zip(found, _mentions(constant), strict=True):
                own += inner
    return found


def _variables(code: types.CodeType, namespace: dict[str, Any]) -> Named:
    """Those that a user's code names, in its own module and in the user's others; and its strings."""
    if _is_library(namespace):
        return {}
    names, members, strings = _mentions(code)
    found = {name: namespace[name] for name in names if name in namespace}
    for path, module in list(found.items()):
        if type(module) is types.ModuleType and not _is_library(theirs := vars(module)):
            found |= {f"{path}.{name}": theirs[name] for name in members if name in theirs}
    return found | {"<strings>": tuple(strings)}


@functools.singledispatch
def branches(value: Any) -> Branches:
    """What an object leads to, each with a name."""
    if issubclass(type(value), _OPAQUE):
        return ()
    # An object with slots, a cell, a partial or a `map` shows its parts only to the garbage collector.
    return [*(attributes(value).items() or enumerate(gc.get_referents(value))), ("__class__", type(value))]


@branches.register
def _of_class(kind: type) -> Branches:
    members: Named = {}
    for base in reversed(kind.__mro__):
        if not _is_library(marks.namespace_of(base)):
            members |= vars(base)
    return [(name, member) for name, member in members.items() if callable(member) or not name.startswith("__")]


@branches.register
def _of_method(method: staticmethod | classmethod | types.MethodType) -> Branches:
    return [("function", method.__func__), ("self", getattr(method, "__self__", None))]


@branches.register
def _of_function(function: types.FunctionType) -> Branches:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    defaults = {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
    return (cells | _variables(function.__code__, function.__globals__) | defaults).items()


@branches.register
def _of_generator(generator: types.GeneratorType) -> Branches:
    frame = generator.gi_frame
    return (_variables(frame.f_code, frame.f_globals) | dict(frame.f_locals)).items() if frame else ()


@branches.register
def _of_seeds(seeds: np.random.SeedSequence) -> Branches:
    return seeds.state.items()


def walk(roots: Named, width: int = _FEW) -> Named:
    """The `parts` and the objects nearest to them. It looks at the first `width` entries of a list."""
    found = parts(roots)
    seen, most = set(map(id, found.values())), len(found) + _MAX_OBJECTS
    queue = collections.deque((path, part, 0) for path, part in found.items())
    functions = itertools.count()
    while queue and len(found) < most:
        path, value, depth = queue.popleft()
        if type(value) is types.FunctionType and next(functions) >= _MAX_FUNCTIONS:
            continue
        if type(value) in _CONTAINERS:
            onward = list(itertools.islice(_entries(value), width))
        elif issubclass(type(value), dict):  # but not the variables of a whole module
            onward = [] if dict.__contains__(value, "__spec__") else list(itertools.islice(_entries(value), SAMPLE))
        else:
            onward = list(branches.dispatch(type(value))(value))
        for key, branch in onward:
            if issubclass(type(branch), SCALARS):
                found[f"{path}.{key}"] = branch
            elif id(branch) not in seen:
                seen.add(id(branch))
                found[f"{path}.{key}"] = branch
                if depth < _MAX_DEPTH:
                    queue.append((f"{path}.{key}", branch, depth + 1))
    return found


def generators_in(roots: Named) -> Named:
    """The random generators within reach, apart from those of `np.random` and `random`."""
    found = generators.among(walk(roots).items())
    return {path: own for path, own in found.items() if own not in generators.GLOBAL.values()}


def _summary(value: Any, environment: dict[str, str]) -> int | None:
    kind = type(value)
    if kind in _CONTAINERS or issubclass(kind, dict):
        return len(value)
    if kind is str:  # which may name a variable of the environment
        return checksum([value, environment.get(value)])
    if issubclass(kind, (*SCALARS, Tensor, np.ndarray)):
        return checksum([value], most=8 * SAMPLE)
    return None if issubclass(kind, Iterator) and kind not in weakref.ProxyTypes else 0


def outside_models(found: Named) -> Named:
    """Without the modules that have parameters, and all that is in them: they change by training, not by being read."""
    kept: Named = {}
    inside: set[str] = set()
    for path, value in found.items():  # an object comes before its members, whose paths may skip a container
        owners = itertools.accumulate(path.split("."), "{}.{}".format)
        if inside and not inside.isdisjoint(owners):
            continue
        if issubclass(type(value), Module) and next(iter(value.parameters()), None) is not None:
            inside.add(path)
        else:
            kept[path] = value
    return kept


def summarized(found: Named) -> dict[str, int | None]:
    """For each object but a generator, a number that changes with it; None for an iterator, whose state is hidden."""
    environment = dict(os.environ)
    return {path: _summary(value, environment) for path, value in outside_models(found).items()}


def sampled_state(root: Any) -> dict[str, int | None]:
    """All that is within reach, `summarized`."""
    return summarized(walk({"": root}, SAMPLE))

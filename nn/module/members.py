"""What a module holds, under which names, and the way down a model.

Members are ordinary attributes, so reading one costs nothing. Modules and parameters inside plain lists, tuples and
dicts count too, unless an attribute somewhere in the model already holds them. A module's members therefore depend on
the model around it, and a method that recurses gives each child its `Place` through `call_at`.

A module that was made under `import torch` has the layout of `tables.py` instead, and only what it registers counts.
"""

from collections.abc import Callable, Iterable, Iterator, MutableMapping, MutableSet
from contextvars import ContextVar
from typing import Any, NamedTuple

from autodiff import Tensor

from ..parameter import Parameter
from . import tables
from .hooks import Hooked

_CONTAINERS = (list, tuple, dict)
# Most attributes are of these types, or tuples of them, and are passed over quickly.
_SETTINGS = frozenset({int, float, bool, str, type(None)})


class Holder(Hooked):
    """What the traversal knows of a Module."""

    # Whether each buffer is saved, by name.
    _buffer_names: dict[str, bool] = {}  # noqa: RUF012 (replaced, never changed)


def items_in(container: Any, kind: Any, path: str, enclosing: tuple[int, ...] = ()) -> dict[str, Any]:
    """All of one kind in nested lists, tuples and dicts, by their dotted names under `path`."""
    found = {}
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(item, kind):
            found[f"{path}.{key}"] = item
        elif isinstance(item, _CONTAINERS) and id(item) not in enclosing:
            found |= items_in(item, kind, f"{path}.{key}", (*enclosing, id(container)))
    return found


def _candidates(module: Holder, kind: Any) -> dict[str, Any]:
    """All of one kind in a module's attributes. Those in its plain containers have a dot in their names."""
    if "_modules" in vars(module):
        wanted = {Parameter: ["_parameters"], Holder: ["_modules"]}.get(kind, ["_parameters", "_modules"])
        return {name: item for table in wanted for name, item in vars(module)[table].items() if item is not None}
    found = {}
    for name, value in vars(module).items():
        if type(value) in _SETTINGS:
            continue
        if isinstance(value, kind):
            if name not in module._buffer_names:
                found[name] = value
        elif isinstance(value, _CONTAINERS) and not (type(value) is tuple and _SETTINGS.issuperset(map(type, value))):
            found |= items_in(value, kind, name)
    return found


def _note_attributes(module: Holder, held: set[int]) -> None:
    held.add(id(module))
    for value in (_candidates(module, (Holder, Parameter)) if "_modules" in vars(module) else vars(module)).values():
        if isinstance(value, Parameter):
            held.add(id(value))
        elif isinstance(value, Holder) and id(value) not in held:
            _note_attributes(value, held)


def _repeats(module: Holder, prefix: str, ancestors: tuple[int, ...], held: set[int]) -> set[str]:
    """The dotted names of the items in plain containers that the model holds in another way."""
    if id(module) not in held:
        _note_attributes(module, held)
    found = _candidates(module, (Holder, Parameter))
    repeats = {prefix + name for name, item in found.items() if "." in name and id(item) in held}
    for name, item in found.items():
        if isinstance(item, Holder) and id(item) not in ancestors and prefix + name not in repeats:
            repeats |= _repeats(item, f"{prefix}{name}.", (*ancestors, id(item)), held)
    return repeats


class Walk:
    """What the places of one pass over a model have in common."""

    def __init__(self, root: Holder) -> None:
        self._root = root
        self._repeats: set[str] | None = None
        # What `state_dict` has made of each tensor, so that tied members share a copy.
        self.copies: dict[Tensor, Tensor] = {}

    def is_repeat(self, path: str) -> bool:
        """Whether an item of a plain container is left out. Most models have none, and never pay for the search."""
        if self._repeats is None:
            self._repeats = _repeats(self._root, "", (id(self._root),), set())
        return path in self._repeats


class Place(NamedTuple):
    """A module in a model. `prefix` is empty or ends in a dot, and `lineage` has the ids from the root to `module`."""

    module: Any
    prefix: str
    lineage: tuple[int, ...]
    walk: Walk

    def _members(self, kind: type) -> dict[str, Any]:
        found = _candidates(self.module, kind)
        for name, member in [*found.items()]:
            if id(member) in self.lineage or ("." in name and self._is_repeat(name)):
                del found[name]
        return found

    def _is_repeat(self, name: str) -> bool:
        return "_modules" not in vars(self.module) and self.walk.is_repeat(self.prefix + name)

    @property
    def parameters(self) -> dict[str, Any]:
        """The module's own parameters, by name."""
        return self._members(Parameter)

    @property
    def children(self) -> dict[str, Any]:
        """The modules directly under this one, by name. An ancestor is none of them."""
        return self._members(Holder)

    @property
    def buffers(self) -> dict[str, Any]:
        """The module's own buffers, by name."""
        if "_modules" in vars(self.module):
            return {name: value for name, value in self.module._buffers.items() if value is not None}
        names = self.module._buffer_names
        return {name: value for name, value in vars(self.module).items() if name in names and value is not None}

    @property
    def unsaved(self) -> MutableSet[str]:
        """The names of the module's buffers that `state_dict` leaves out."""
        return self.module._non_persistent_buffers_set

    def under(self, name: str, module: Any) -> "Place":
        """The place of a module below this one."""
        return Place(module, f"{self.prefix}{name}.", (*self.lineage, id(module)), self.walk)


_present: ContextVar[Place | None] = ContextVar("place", default=None)


def place_of(module: Holder) -> Place:
    """The place at which `call_at` has put a module; otherwise it is the root of a new walk."""
    place = _present.get()
    return place if place is not None and place.module is module else Place(module, "", (id(module),), Walk(module))


def call_at(place: Place, method: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call a method of the module at `place`, which may be an override that knows nothing of places."""
    token = _present.set(place)
    try:
        return method(*args, **kwargs)
    finally:
        _present.reset(token)


def for_each_child(module: Any, action: Callable[[Any], Any]) -> None:
    """Call `action` on each of `module.children()`, but never on a module that such a call has come through."""
    if "_modules" in vars(module):  # as in PyTorch, such a model must not hold itself
        for child in module.children():
            action(child)
        return
    lineage = place_of(module).lineage
    for child in module.children():
        if id(child) not in lineage:
            call_at(Place(child, "", (*lineage, id(child)), Walk(child)), action, child)


def places(root: Holder) -> list[Place]:
    """Every module under `root`, itself first, once for each path to it. No override has a say."""
    found, stack = [], [place_of(root)]
    while stack:
        found.append(place := stack.pop())
        stack += [place.under(name, child) for name, child in reversed(place.children.items())]
    return found


def distinct(pairs: Iterable[tuple[str, Any]], wanted: bool = True) -> Iterator[tuple[str, Any]]:
    """(name, member) pairs, without those whose member came earlier, if that is `wanted`."""
    seen = set()
    for name, member in pairs:
        if not wanted or id(member) not in seen:
            seen.add(id(member))
            yield name, member


def _is_overridden(module: Any) -> bool:
    return getattr(module.named_modules, "__func__", None) is not named_modules


def _gather(place: Place, path: str, memo: set | None, remove_duplicate: bool, found: list[tuple[str, Place]]) -> None:
    """Add `place` and those below it to `found`. A child that overrides `named_modules` is asked for its part."""
    if memo is not None:
        if place.module in memo:
            return
        if remove_duplicate:
            memo.add(place.module)
    found.append((path, place))
    for name, child in place._members(Holder).items():
        below, name = place.under(name, child), f"{path}.{name}" if path else name
        if _is_overridden(child):
            found += call_at(below, _ask, below, name, memo, remove_duplicate)
        else:
            _gather(below, name, memo, remove_duplicate, found)


def _ask(place: Place, path: str, memo: set | None, remove_duplicate: bool) -> list[tuple[str, Place]]:
    return [
        (name, place if module is place.module else place.under(name.removeprefix(f"{path}."), module))
        for name, module in place.module.named_modules(memo, path, remove_duplicate)
    ]


def named_modules(
    module: Any, memo: set | None = None, prefix: str = "", remove_duplicate: bool = True
) -> Iterator[tuple[str, Any]]:
    """This module and all those under it, with their dotted names, but for the modules in `memo`."""
    if "_modules" in vars(module):
        return tables.named_modules(module, memo, prefix, remove_duplicate)
    found: list[tuple[str, Place]] = []
    _gather(place_of(module), prefix, memo, remove_duplicate, found)
    return distinct([(path, place.module) for path, place in found], remove_duplicate)


def named_tensors(
    module: Any, kind: str, prefix: str, recurse: bool, remove_duplicate: bool
) -> Iterator[tuple[str, Any]]:
    """The "parameters" or "buffers" of the modules that `named_modules` gives, with their dotted names."""
    if "_modules" in vars(module):
        return tables.named_members(
            module, lambda holder: getattr(holder, f"_{kind}").items(), prefix, recurse, remove_duplicate
        )
    top, found = place_of(module), []
    if not recurse:
        found.append((prefix, top))
    elif _is_overridden(module):
        found += _ask(top, prefix, None, remove_duplicate)
    else:
        _gather(top, prefix, None, remove_duplicate, found)
    pairs = [
        (f"{path}.{name}" if path else name, tensor)
        for path, place in found
        for name, tensor in getattr(place, kind).items()
    ]
    return distinct(pairs, remove_duplicate)


class Members(MutableMapping[str, Any]):
    """The "parameters", "buffers" or "children" that a module has as attributes. Changes reach the module."""

    def __init__(self, module: Any, kind: str) -> None:
        self._module, self._kind = module, kind
        self._members: dict[str, Any] = getattr(place_of(module), kind)

    def __getitem__(self, name: str) -> Any:
        return self._members[name]

    def __setitem__(self, name: str, member: Any) -> None:
        self._module._set_member(name, member)
        if self._kind == "buffers" and name not in self._module._buffer_names:
            mark_buffer(self._module, name, True)
        self._members[name] = member

    def __delitem__(self, name: str) -> None:
        del self._members[name]
        delattr(self._module, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return repr(self._members)


def mark_buffer(module: Holder, name: str, persistent: bool) -> None:
    """Note that an attribute is a buffer, and whether it is saved."""
    if module._buffer_names.get(name) != persistent:
        vars(module)["_buffer_names"] = module._buffer_names | {name: persistent}


class UnsavedBuffers(MutableSet[str]):
    """The names of the buffers, among a module's attributes, that `state_dict` leaves out. Changes reach the module."""

    _from_iterable = set

    def __init__(self, module: Holder) -> None:
        self._module = module

    def __contains__(self, name: Any) -> bool:
        return not self._module._buffer_names.get(name, True)

    def __iter__(self) -> Iterator[str]:
        return (name for name, persistent in self._module._buffer_names.items() if not persistent)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def add(self, name: str) -> None:
        mark_buffer(self._module, name, False)

    def discard(self, name: str) -> None:
        if name in self:
            mark_buffer(self._module, name, True)


class View:
    """Like a property, but a module's own table of the same name comes first."""

    def __init__(self, kind: type, *arguments: str) -> None:
        self._kind, self._arguments = kind, arguments

    def __get__(self, module: Holder | None, owner: type | None = None) -> Any:
        return self if module is None else self._kind(module, *self._arguments)

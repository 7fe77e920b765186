"""The one traversal of a module: what it holds, under which names.

Members are ordinary attributes, so reading one costs nothing. Modules and parameters inside plain lists, tuples and
dicts count too, unless an attribute somewhere in the model already holds them.
"""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

from nn.parameter import Parameter

_CONTAINERS = (list, tuple, dict)


class Holder:
    """What the traversal knows of a Module."""

    # Whether each buffer is saved, by name.
    _buffer_names: dict[str, bool] = {}  # noqa: RUF012 (replaced, never changed)


class Place(NamedTuple):
    """A module in a model, with its own members by name. `prefix` is empty or ends in a dot."""

    prefix: str
    module: Any
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, Any]


class Members(MutableMapping[str, Any]):
    """A module's own members of one kind, by name. Assigning and deleting reach the module."""

    def __init__(self, module: Holder, kind: str, register: Callable[[str, Any], None]) -> None:
        self._module, self._register = module, register
        self._members: dict[str, Any] = getattr(places(module)[0], kind)

    def __getitem__(self, name: str) -> Any:
        return self._members[name]

    def __setitem__(self, name: str, member: Any) -> None:
        self._register(name, member)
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


def _inside(container: Any, path: str, enclosing: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(item, Holder | Parameter):
            yield f"{path}.{key}", item
        elif isinstance(item, _CONTAINERS) and id(item) not in enclosing:
            yield from _inside(item, f"{path}.{key}", (*enclosing, id(container)))


def _note_attributes(module: Holder, held: set[int]) -> None:
    held.add(id(module))
    for value in vars(module).values():
        if isinstance(value, Parameter):
            held.add(id(value))
        elif isinstance(value, Holder) and id(value) not in held:
            _note_attributes(value, held)


def places(root: Holder, prefix: str = "") -> list[Place]:
    """Every module under `root`, itself first, once for each path to it. A module that holds its parent ends there."""
    found: list[Place] = []
    held: set[int] = set()

    def visit(module: Holder, prefix: str, ancestors: tuple[int, ...]) -> None:
        if id(module) not in held:
            _note_attributes(module, held)
        place = Place(prefix, module, {}, {}, {})
        found.append(place)
        for name, value in vars(module).items():
            if name in module._buffer_names:
                if value is not None:
                    place.buffers[name] = value
            elif isinstance(value, Parameter):
                place.parameters[name] = value
            elif isinstance(value, Holder):
                if id(value) not in ancestors:
                    place.children[name] = value
            elif isinstance(value, _CONTAINERS):
                for path, item in _inside(value, name):
                    if id(item) not in held:
                        (place.children if isinstance(item, Holder) else place.parameters)[path] = item
        for name, child in place.children.items():
            visit(child, f"{prefix}{name}.", (*ancestors, id(child)))

    visit(root, prefix, (id(root),))
    return found


def distinct(pairs: Any, wanted: bool = True) -> Iterator[tuple[str, Any]]:
    """(name, member) pairs, without those whose member came earlier, if that is `wanted`."""
    seen = set()
    for name, member in pairs:
        if not wanted or id(member) not in seen:
            seen.add(id(member))
            yield name, member

"""What a sampler or a stream carries from one epoch to the next, such as a count, or a list that it shuffles."""

import collections
import copy
import io
import operator
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, dtypes

from ..checksums import checksum
from ..dataset import Dataset, IterableDataset
from . import generators
from .reachable import SAMPLE, attributes, outside_models, parts, summarized, walk
from .replay import cannot_resume

# How many entries of lists and arrays are followed, the shortest first, and how many keys a dict may have. The rest is
# taken for data, which would not belong in a checkpoint.
_MOST_ENTRIES, _MOST_KEYS = 1 << 23, 128
_OF_NONE = checksum([None])


def _plain(value: Any) -> Any:
    """The number, list or array that a value is or wraps; None for anything else.

    A bool is left out: it tends to say that this process has opened or read something.
    """
    if type(value) is Tensor and value.device.type == "cpu" and not value.requires_grad:
        value = value.numpy()
    if type(value) is np.ndarray:
        return value if value.dtype in dtypes.REAL else None
    return value if type(value) in (int, float, list) or issubclass(type(value), np.number) else None


def _size(value: Any) -> int:
    return len(value) if type(value) is list else np.size(value)


def _is_same(value: Any, original: Any) -> bool:
    if isinstance(value, list):
        return len(value) == len(original) and all(map(operator.is_, value, original))
    return checksum([value]) == checksum([original])


def _is_shuffled(value: Any, original: Any) -> bool:
    if isinstance(value, list):
        return sorted(map(id, value)) == sorted(map(id, original))
    return np.array_equal(np.sort(value), np.sort(original))


def _described(value: Any, original: Any) -> dict[str, Any] | None:
    """How to get a value back, given the original; None for a list of other objects than the original's."""
    if not isinstance(value, list):
        return {"value": copy.copy(value)}
    places = {id(entry): place for place, entry in enumerate(original)}
    if all(id(entry) in places for entry in value):
        return {"order": np.array([places[id(entry)] for entry in value], np.int64)}
    if all(type(entry) is int and abs(entry) < 2**63 for entry in value):
        return {"numbers": np.array(value, np.int64)}
    return None


def _rebuilt(change: dict[str, Any], original: Any) -> Any:
    """The reverse of `_described`."""
    if "order" not in change:
        return change["numbers"].tolist() if "numbers" in change else copy.copy(change["value"])
    if change["order"].max(initial=-1) >= len(original):
        raise cannot_resume("sampler or stream")
    return [original[place] for place in change["order"].tolist()]


def _members(holder: Any) -> MutableMapping:
    """A dict's entries; or an object's attributes, with the defaults that its class has for them."""
    if type(holder) is dict:
        return holder
    defaults = ({name: own for name, own in vars(base).items() if type(own) is int} for base in type(holder).__mro__)
    return collections.ChainMap(attributes(holder), *defaults)


class _Variable:
    """An attribute of an object, or an entry of a dict; the object that it was at first, and a copy of that.

    Of one that is not the source's own, only a shuffle is saved: any other change may be the training loop's.
    """

    def __init__(self, holder: Any, name: Any, is_own: bool) -> None:
        self.holder, self.name, self.is_own = holder, name, is_own
        self.first = _members(holder)[name]
        self.original = copy.copy(_plain(self.first))

    def change(self, undone: bool) -> dict[str, Any] | None:
        """What `assign` needs to bring back the present value, or if `undone` the first; None if they are the same."""
        present, original = _members(self.holder).get(self.name), self.original
        value = _plain(present)
        is_comparable = type(value) is type(original) or (np.isscalar(value) and np.isscalar(original))
        if not is_comparable or _size(value) > _MOST_ENTRIES or _is_same(value, original):
            return None
        if not (self.is_own or _is_shuffled(value, original)):
            return None
        change = _described(original if undone else value, original)
        return change and change | {"in_place": not np.isscalar(original) and (undone or present is self.first)}

    def assign(self, change: dict[str, Any]) -> None:
        """Others may hold the same list or array, and must see a change exactly if they saw it before."""
        value = _rebuilt(change, self.original)
        value = ad.tensor(value) if type(self.first) is Tensor else value
        if change["in_place"] and not _is_same(_plain(value), _plain(self.first)):
            self.first[slice(None) if type(value) is list else ...] = value
        _members(self.holder)[self.name] = self.first if change["in_place"] else value


def _holders(source: Any) -> Iterator[tuple[str, Any]]:
    """The source and its parts, and the short dicts among their attributes."""
    for path, part in outside_models(parts({"source": source})).items():
        if isinstance(part, IterableDataset) or not isinstance(part, (Dataset, *generators.KINDS)):
            yield path, part
            for name, value in attributes(part).items():
                if type(value) is dict and len(value) <= _MOST_KEYS:
                    yield f"{path}.{name}", value


class Attributes:
    """The changes, since this object was made, to a source's numbers, lists and arrays, and to the order of others'."""

    def __init__(self, source: Any) -> None:
        places = {
            f"{path}.{name}": (_size(plain), holder, name, True)
            for path, holder in _holders(source)
            for name, value in _members(holder).items()
            if (plain := _plain(value)) is not None
        }
        for path, value in outside_models(walk({"source": source})).items():
            if type(value) is list or (type(value) is np.ndarray and value.ndim == 1 and value.dtype in dtypes.INTEGER):
                places.setdefault(path, (len(value), {path: value}, path, False))
        self.variables, room = {}, _MOST_ENTRIES
        for path, (size, *place) in sorted(places.items(), key=lambda item: item[1][0]):
            if (room := room - size) >= 0:
                self.variables[path] = _Variable(*place)
        self.source, self.at_first = source, summarized(walk({"source": source}, SAMPLE))

    def changes(self, undone: bool = False) -> dict[str, Any]:
        """The values that have changed; or, if `undone`, those that they had at first."""
        return {path: change for path, variable in self.variables.items() if (change := variable.change(undone))}

    def restore(self, changes: dict[str, Any]) -> None:
        """Set the values to what `changes` gave."""
        for path, variable in self.variables.items():
            if path in changes:
                variable.assign(changes[path])

    def are_whole(self) -> bool:
        """Whether `changes` has all that the source carries, apart from what it has opened or cached."""
        saved, reached = tuple(f"{path}." for path in self.changes()), walk({"source": self.source}, SAMPLE)
        for path, now in summarized(reached).items():
            kind, owner = type(reached[path]), path.rpartition(".")[0]
            if f"{path}.".startswith(saved) or issubclass(kind, bool | list | dict | set | io.IOBase):
                continue
            if path in self.at_first:
                has_changed = now is None or self.at_first[path] not in (now, _OF_NONE)
            else:  # a count may begin on first use
                was_there = self.at_first.get(owner, _OF_NONE) != _OF_NONE
                has_changed = kind is int and was_there and bool(attributes(reached.get(owner)))
            if has_changed:
                return False
        return True

"""What a replay does in Python once its kernels have run: it builds the result anew, and repeats the function's stores.

Both are generated functions of the outside tensors, as the guards' check found them, and of the program's results.
"""

import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from autodiff import marks
from autodiff.compiler.attributes import MISSING
from autodiff.compiler.changes import MUTABLE, Change, contents, native_base, read, refill, write
from autodiff.compiler.purity import PLAIN, Unreplayable, is_native, is_trusted
from autodiff.compiler.recorder import Recorder
from autodiff.core import Tensor

_BUILDABLE = {object, types.SimpleNamespace, tuple, frozenset, defaultdict, *MUTABLE}


def _slots(cls: type) -> list[Any]:
    members = [member for base in cls.__mro__ if not is_native(base) for member in vars(base).values()]
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _can_build(value: object) -> bool:
    """Whether an object is no more than its class, its items and its attributes."""
    cls = type(value)
    if not all(base in _BUILDABLE for base in cls.__mro__ if is_native(base)) or hasattr(cls, "__del__"):
        return False
    is_machinery = not isinstance(value, (tuple, dict)) and is_trusted(marks.namespace_of(cls))
    return not (is_machinery or weakref.getweakrefcount(value))


class Stores:
    """Writes the code. `tensors` lists those that it needs, each of which it calls `t` and its position there."""

    def __init__(self, recorder: Recorder, returned: Any) -> None:
        self._recorder, self._guards = recorder, recorder.guards
        self._namespace: dict[str, Any] = {"read": read, "write": write, "refill": refill}
        self._lines: list[str] = []
        self._names: dict[int, str] = {}
        # What `_names` has the ids of.
        self._named: list[object] = []
        self.tensors: list[Tensor] = []
        # The stores of plain values, each with the number of Python steps that come before it.
        self._plain: list[tuple[float, str]] = []
        self._early: list[str] = []
        self._doing = "returns"
        self._returned = self._source(returned)
        changes, counters = self._guards.changes, self._guards.counters.advancing()
        self._doing = "stores"
        for change in changes.made:
            self._guards.where, self._guards.what = change.origin
            count = counters.pop((id(change.holder), change.key), None)
            self._repeat(change, count)
        # A counter that has come back to its value, as `n = (n + 1) % k` may, need not do so from another.
        self._guards.counters.pinned.update(counters)

    def constant(self, value: object) -> str:
        """A name for `value` in the code."""
        self._namespace[name := f"c{len(self._namespace)}"] = value
        return name

    def _name(self, value: object, source: str) -> str:
        self._named.append(value)
        self._lines.append(f"{self._names.setdefault(id(value), f'x{len(self._names)}')} = {source}")
        return self._names[id(value)]

    def _outside(self, value: object) -> str:
        """An expression for an outside object. A container, a record or a model is the one that the check has found."""
        if not self._guards.knows(value) or self._guards.is_constant(value):
            return self.constant(value)
        return f"tensors.objects[{self._guards.hold(value)}]"

    def _source(self, value: Any) -> str:
        """An expression for a value. Each object that the function has made is built once, in a line of its own."""
        if value is MISSING or isinstance(value, PLAIN):
            return self.constant(value)
        if id(value) in self._names:
            return self._names[id(value)]
        if isinstance(value, Tensor):
            return self._tensor(value)
        if self._recorder.watcher.is_outside(value):
            self._guards.adopt(value)
            return self._outside(value)
        cls = type(value)
        if not _can_build(value):
            raise Unreplayable(f"it {self._doing} a {cls.__name__}, which a replay cannot make anew")
        base: Any = next(filter(is_native, cls.__mro__))
        if isinstance(value, tuple | frozenset):
            items = f"({''.join(f'{self._source(item)}, ' for item in base.__iter__(value))})"
            name = self._name(value, items if cls is tuple else self._new(base, cls, items))
        else:
            name = self._name(value, "[]" if cls is list else "{}" if cls is dict else self._new(base, cls))
            self._fill(name, value)
        for slot in _slots(cls):
            if (member := read(value, slot)) is not MISSING:
                self._lines.append(f"write({name}, {self.constant(slot)}, {self._source(member)})")
        if attributes := getattr(value, "__dict__", None):
            table = f"object.__getattribute__({name}, '__dict__')"
            self._lines.append(f"{table}.update({self._pairs([*attributes, *attributes.values()])})")
        return name

    def _tensor(self, tensor: Tensor) -> str:
        # An optimizer's new moments are outside tensors from their first step on, and a parameter would lose its class.
        is_special = self._recorder.is_outside(tensor) or type(tensor) is not Tensor
        if is_special and self._doing == "stores" and not self._guards.knows(tensor):
            raise Unreplayable(f"it changes {self._guards.what}, which is state outside it")
        self._names[id(tensor)] = f"t{len(self.tensors)}"
        self.tensors.append(tensor)
        return self._names[id(tensor)]

    def _new(self, base: type, cls: type, items: str = "") -> str:
        # A class that the function has defined would be another at each call.
        if not (is_native(cls) or self._recorder.watcher.is_outside(cls)):
            raise Unreplayable(f"it {self._doing} a {cls.__name__}, which a replay cannot make anew")
        return f"{self.constant(base.__new__)}({self.constant(cls)}, {items})"

    def _pairs(self, items: list) -> str:
        pairs = zip(items, items[len(items) // 2 :], strict=False)
        return f"{{{', '.join(f'{self._source(key)}: {self._source(value)}' for key, value in pairs)}}}"

    def _list(self, items: Sequence) -> str:
        return f"[{', '.join(map(self._source, items))}]"

    def _fill(self, name: str, value: Any) -> None:
        if isinstance(value, deque):
            self._lines.append(f"{self.constant(deque.__init__)}({name}, (), {value.maxlen})")
        if isinstance(value, defaultdict):
            self._lines.append(f"{self.constant(defaultdict.__init__)}({name}, {self._source(value.default_factory)})")
        if isinstance(value, OrderedDict):
            for key, item in OrderedDict.items(value):
                put = self.constant(OrderedDict.__setitem__)
                self._lines.append(f"{put}({name}, {self._source(key)}, {self._source(item)})")
        elif isinstance(value, dict):
            self._lines.append(f"dict.update({name}, {self._pairs(contents(value))})")
        elif isinstance(value, MUTABLE):
            add = set.update if isinstance(value, set) else native_base(value).extend
            self._lines.append(f"{self.constant(add)}({name}, {self._list(contents(value))})")

    def _repeat(self, change: Change, count: Any) -> None:
        holder, is_plain = self._outside(change.holder), False
        if change.appended:
            line = f"{holder}.extend({self._list(change.new[-change.appended :])})"
        elif change.key is MISSING:
            self._guards.counters.pinned_holders.add(id(change.holder))
            line = f"refill({holder}, {self._list(change.new)})"
        else:
            is_slot = isinstance(change.key, types.MemberDescriptorType)
            key = self.constant(change.key) if is_slot else self._source(change.key)
            is_plain = isinstance(change.new, PLAIN) and (is_slot or isinstance(change.key, PLAIN))
            value = self._source(change.new)
            if count and count.value == change.new:
                value = f"{self.constant(self._guards.counters.advance(count))}(read({holder}, {key}))"
            else:
                self._guards.counters.pinned.add((id(change.holder), change.key))
            line = f"write({holder}, {key}, {value})"
        # Users' code that a replay runs, such as a schedule, must find the value that it would find uncompiled.
        readers = self._recorder.users_steps
        if not readers or change.first > readers[-1][0]:
            self._lines.append(line)
            self._plain += [(change.last, line)] if is_plain else []
        elif is_plain and change.last <= readers[0][0]:
            self._early.append(line)
        else:
            raise Unreplayable(f"it changes {change.origin[1]}, which {readers[-1][1]} may read; change it after that")

    def _function(self, parameters: str, lines: Sequence[str]) -> Callable:
        namespace = dict(self._namespace)
        exec(f"def repeat({parameters}):\n" + "".join(f"    {line}\n" for line in lines), namespace)
        return namespace.pop("repeat")

    def before(self) -> Callable[[Any], None] | None:
        """before(tensors) makes the stores that must come ahead of the program, if there are any."""
        return self._function("tensors", self._early) if self._early else None

    def after(self, tensors: Sequence[str]) -> Callable[[Any, Any], Any]:
        """after(tensors, results) makes the other stores, and gives the result. `tensors` are lines that name those."""
        return self._function("tensors, results", [*tensors, *self._lines, f"return {self._returned}"])

    def on_error(self) -> Callable[[Any, int], None] | None:
        """on_error(tensors, step) stores the plain values that come before the Python step with this number."""
        lines = [f"if step >= {last}: {line}" for last, line in self._plain if last != float("inf")]
        return self._function("tensors, step", lines) if lines else None

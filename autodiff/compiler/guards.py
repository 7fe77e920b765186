"""Guards: what a recording assumed about the world, as one generated function that checks it all.

A place is a Python expression, such as `c3.weight` or `v7['lr']`. Numbers must stay equal, containers keep their
items, records their fields, and other objects stay the same. A tensor may be swapped for one of its kind: an input.
Instances of classes, such as models, are held weakly.
"""

import contextvars
import functools
import inspect
import keyword
import operator
import re
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np

from autodiff import marks
from autodiff.autograd.function import Function
from autodiff.compiler import purity
from autodiff.compiler.attributes import EMPTY_CELL, MISSING, code_of, members, own_table, static_attribute, users_bases
from autodiff.compiler.changes import CELL, MUTABLE, Changes, read
from autodiff.compiler.counters import Counters, Entry
from autodiff.compiler.purity import CONTAINERS, PLAIN, Unreplayable, is_native, is_record
from autodiff.core import Tensor, own_attributes, refresh
from autodiff.devices import strided
from autodiff.kernels import DeviceArray

MOST_GUARDS = 100_000
# The containers whose items the tracer guards one by one, for as long as no native code gets hold of them.
TRACKED_CONTAINERS = (dict, list, deque)
_GATHERS_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR
# What native or trusted code takes from an object of each kind when it is called.
_CALLED_PARTS = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _same(value: object, recorded: object) -> bool:
    # 0.0 equals -0.0, and NaN does not equal itself.
    return type(value) is type(recorded) and (
        repr(value) == repr(recorded) if type(value) is float else value == recorded
    )


def _contents(array: np.ndarray) -> tuple:
    return array.shape, array.dtype, array.tobytes()


def _is_held_weakly(value: object) -> bool:
    is_instance = not isinstance(value, (type, Tensor, np.ndarray, *CONTAINERS)) and not is_native(type(value))
    return is_instance and type(value).__weakrefoffset__ != 0 and not is_record(value)


def _layout(tensor: Tensor) -> tuple:
    """What a recording depends on in a tensor, besides its values."""
    if tensor._storage is not None and not tensor._storage.plain and tensor.layout is strided:
        refresh(tensor)
    data, node = tensor._array, tensor._node
    history = None if node is None else (node.op is None, bool(node.hooks))
    return data.shape, data.strides, data.dtype, isinstance(data, DeviceArray), history, tensor._trace


class Found(list):
    """The tensors that a check has found, with the other `objects` that a replay stores in or hands out."""

    __slots__ = ("objects",)

    def __init__(self, tensors: list[Tensor], objects: tuple) -> None:
        self += tensors
        self.objects = objects


class Guards:
    """Collects places and their values; `build` makes the check.

    `on_object` is called once with each outside object, and `on_use` with what `use` is given.
    """

    def __init__(self, on_object: Callable[[object], None], on_use: Callable[[object, bool], None]) -> None:
        self.on_object, self.on_use = on_object, on_use
        self.lines: list[str] = []
        # For each line of the check, the line of the user's code that it comes from, and what that read.
        self.origins: list[tuple[str, str]] = []
        self.where = self.what = ""
        self.namespace: dict[str, Any] = {"same": _same, "layout": _layout, "contents": _contents, "MISSING": MISSING}
        # The variable that holds each object from outside, by id. `objects` keeps the ids taken.
        self.variables: dict[int, str] = {}
        self.objects: list[object] = []
        self.tensors: list[Tensor] = []
        self.first_lines: dict[int, int] = {}
        self._items: dict[int, list[tuple[str, object]]] = {}
        # The ids of the objects that are guarded by their classes and attributes alone, as records are.
        self.records: set[int] = set()
        # The variables of the arguments and of what they hold.
        self._given: set[str] = set()
        # The ids of the dicts that are some object's attributes.
        self.own_tables: set[int] = set()
        # The keys of those items, for dicts of names.
        self._keys: dict[int, list[str]] = {}
        # For each object that a number is read from, by id, the origin of the first such guard.
        self.number_sources: dict[int, tuple[str, str]] = {}
        # The cells that are guarded, by the name of their variable.
        self.cells: dict[str, list[types.CellType]] = defaultdict(list)
        self._done: set[Hashable] = set()
        self._method_names: dict[tuple[int, int], set[str]] = {}
        # The objects that the check holds weakly, each with the number of its guard.
        self.weakly_held: list[tuple[object, int]] = []
        # Guards are on the state before the call, which `changes` remembers.
        self.changes, self.counters = Changes(), Counters()
        # The objects that the check gives as `Found.objects`, by id.
        self.held: dict[int, object] = {}

    @property
    def origin(self) -> tuple[str, str]:
        """The user's line that is running, and what it has last read."""
        return self.where, self.what

    def constant(self, value: object) -> str:
        """A name for `value` in the check."""
        self.namespace[name := f"c{len(self.namespace)}"] = value
        return name

    def _add(self, line: str) -> None:
        if len(self.lines) > MOST_GUARDS:
            raise Unreplayable(f"it reads over {MOST_GUARDS:,} Python values; keep data in tensors")
        self.lines.append(line)
        self.origins.append(self.origin)

    def require(self, condition: str) -> None:
        """Guard a Python expression."""
        self._add(f"if not ({condition}): return {len(self.lines)}")

    def first_time(self, key: Hashable) -> bool:
        """Whether this is the first call with `key`."""
        size = len(self._done)
        self._done.add(key)
        return len(self._done) > size

    def knows(self, value: object) -> bool:
        """Whether `value` is an object that was reached from outside."""
        return id(value) in self.variables

    def is_constant(self, value: object) -> bool:
        """Whether a known object must be the very same in a replay, and the check keeps it alive."""
        return self.variables[id(value)] in self.namespace

    def is_given(self, tensor: Tensor) -> bool:
        """Whether a known tensor was found in the call's arguments, and not in a model."""
        return self.variables[id(tensor)] in self._given

    def hold(self, value: object) -> int:
        """The position of a known object in `Found.objects`."""
        self.held[id(value)] = value
        return [*self.held].index(id(value))

    def note(self, place: str, value: object) -> None:
        """Guard that `place` holds `value`, or its like."""
        if not self.first_time(place):
            return
        # A constant needs no check that it is itself.
        fixed = place in self.namespace
        if isinstance(value, PLAIN):
            name = self.constant(value)
            self.require(f"(v := {place}) is {name} or same(v, {name})")
        elif self.knows(value):
            if not (fixed and self.variables[id(value)] in self.namespace):
                self.require(f"{place} is {self.variables[id(value)]}")
        else:
            self._note_object(place, value, fixed)
            self.on_object(value)

    def _note_object(self, place: str, value: object, fixed: bool) -> None:
        """Give a variable to an object that is met for the first time, and guard it."""
        is_given = place.startswith(("args[", "kwargs[")) or re.split(r"[._\[]", place)[0] in self._given
        if is_record(value) or (is_given and purity.is_packages_state(value)):
            self.records.add(id(value))
        if isinstance(value, (Tensor, np.ndarray, *CONTAINERS)) or id(value) in self.records:
            variable = self._learn(value, place if fixed else f"v{len(self.lines)}")
            if is_given:
                self._given.add(variable)
            if not fixed:
                self.require(f"type({variable} := {place}) is {self.constant(type(value))}")
            if isinstance(value, Tensor):
                self.tensors.append(value)
                layout = self.constant(_layout(value))
                self.require(f"{self._untouched(variable, value)} or layout({variable}) == {layout}")
        elif isinstance(value, types.MethodType) and not fixed:
            # A bound method is made anew on each read, and would keep its object alive.
            variable = self._learn(value, f"v{len(self.lines)}")
            self._add(f"{variable} = {place}")
            self.note(f"{variable}.__func__", value.__func__)
            self.note(f"{variable}.__self__", value.__self__)
        elif _is_held_weakly(value) and not fixed:
            variable = self._learn(value, f"v{len(self.lines)}")
            self.weakly_held.append((value, len(self.lines)))
            self.require(f"({variable} := {place}) is {self.constant(weakref.ref(value))}()")
        else:
            name = self._learn(value, self.constant(value))
            if not fixed:
                self.require(f"{place} is {name}")

    def _untouched(self, variable: str, tensor: Tensor) -> str:
        """A quick test that implies an equal layout: a parameter or a moment still has the very same array and node."""
        node = tensor._node
        if isinstance(tensor._array, np.generic) or tensor._trace is not None or (node and (node.op or node.hooks)):
            return "False"
        same_array = f"{variable}._array is {self.constant(weakref.ref(tensor._array))}()"
        plain = f"({variable}._storage is None or {variable}._storage.plain)"
        name = self.constant(node)
        same_node = f"{variable}._node is {name}" + (f" and not {name}.hooks" if node else "")
        return f"{same_array} and {plain} and {same_node}"

    def _note_part(self, holder: object, place: str, value: object, entry: Entry | None = None) -> None:
        if type(value) in (int, float):
            self.number_sources.setdefault(id(holder), self.origin)
        if entry and type(value) is int and place not in self._done:
            self.counters.lines[entry].append((len(self.lines), place))
        self.note(place, value)

    def _learn(self, value: object, variable: str) -> str:
        self.objects.append(value)
        self.first_lines[id(value)] = len(self.lines)
        self.variables[id(value)] = variable
        return variable

    def adopt(self, value: object) -> None:
        """Count `value` as outside state, although no place is known for it."""
        if not self.knows(value):
            place = f"{self.constant(weakref.ref(value))}()" if _is_held_weakly(value) else self.constant(value)
            self.note(place, value)

    def pin(self, value: object) -> None:
        """Require the very same object where its like would otherwise serve."""
        variable = self.variables[id(value)]
        is_loose = id(value) in self.records or not _is_held_weakly(value)
        if variable not in self.namespace and is_loose and self.first_time((id(value), "pinned")):
            self.require(f"{variable} {'==' if isinstance(value, types.MethodType) else 'is'} {self.constant(value)}")

    def use(self, value: object, strict: bool = True, pins: bool = True) -> None:
        """Guard what native code can read of an outside object. If `strict`, refuse one that cannot be watched.

        Without `pins`, the code is the library's, to which the values of users' counters mean nothing.
        """
        if not self.knows(value) or not self.first_time((id(value), strict, pins)):
            return
        if pins:
            self.counters.pinned_holders.add(id(value))
        if strict and (reason := purity.why_unreplayable(value)):
            raise Unreplayable(reason)
        self.on_use(value, strict)
        parts = self._parts(value, self.variables[id(value)])
        keys: Any = self._keys.get(id(value)) or [None] * len(parts)
        for (place, part), key in zip(parts, keys, strict=True):
            self._note_part(value, place, part, None if key is None else (id(value), key))
            self.use(part, strict, pins)

    def _parts(self, value: object, variable: str) -> list[tuple[str, object]]:
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                raise Unreplayable("it uses an array of Python objects")
            self.require(f"contents({variable}) == {self.constant(_contents(value))}")
            return []
        if isinstance(value, CONTAINERS):
            if id(value) not in self._items:
                first = self.changes.note_container(value, self.origin)
                self._items[id(value)] = self._unpacked(first, variable)
                if isinstance(first, dict) and len(self._items[id(value)]) == len(first):
                    self._keys[id(value)] = [*first]
                else:
                    self.counters.pinned_holders.add(id(value))
            return self._items[id(value)]
        if isinstance(value, contextvars.ContextVar):
            return [(f"{variable}.get(MISSING)", value.get(MISSING))]
        if isinstance(value, operator.methodcaller):
            return [(self.constant(recipe := value.__reduce__()), recipe)]
        if isinstance(value, types.FunctionType) and purity.is_trusted(value.__globals__):
            # A transform's wrapper hands what it holds to the function that it wraps.
            cells = value.__closure__ if marks.is_transform(value) and hasattr(value, "__wrapped__") else None
            return [(f"{self.constant(c)}.cell_contents", c.cell_contents) for c in cells or () if c != EMPTY_CELL]
        if isinstance(value, type) and issubclass(value, Function):
            names = [name for name in ("forward", "setup_context", "backward", "vjp") if hasattr(value, name)]
        elif purity.is_native_function(value):
            return []
        else:
            names = [name for kind, parts in _CALLED_PARTS.items() if isinstance(value, kind) for name in parts]
        parts = [getattr(value, name) for name in names]
        if variable in self.namespace and isinstance(value, types.MethodType):
            return [(self.constant(part), part) for part in parts]
        return [(f"{variable}.{name}", part) for name, part in zip(names, parts, strict=True)]

    def _unpacked(self, container: Collection, variable: str) -> list[tuple[str, object]]:
        """Put a container's items in variables, which fails unless it has as many as it has now."""
        items, source = list(container), variable
        if isinstance(container, dict) and all(type(key) is str for key in container):
            self.require(f"[*{variable}] == {self.constant(items)}")
            items, source = list(container.values()), f"{variable}.values()"
        elif isinstance(container, dict):
            items, source = [*container, *container.values()], f"*{variable}, *{variable}.values()"
        places = [f"{variable}_{i}" for i in range(len(items))]
        self._add(f"[{', '.join(places)}] = {source}")
        return list(zip(places, items, strict=True))

    def require_items(self, container: list | dict) -> None:
        """Guard that a container keeps the very items that it has."""
        if self.first_time((id(container), "same items")):
            for place, item in self._unpacked(container, self.constant(container)):
                self.require(f"{place} is {self.constant(item)}")

    def note_call(self, function: Callable, args: tuple, kwargs: dict) -> None:
        """Guard the compiled function and its arguments."""
        self.what = "the number of arguments"
        self.require(f"len(args) == {len(args)} and {f'[*kwargs] == {[*kwargs]!r}' if kwargs else 'not kwargs'}")
        given = [(f"args[{i}]", f"argument {i + 1}", value) for i, value in enumerate(args)]
        given += [(f"kwargs[{name!r}]", f"argument {name}", value) for name, value in kwargs.items()]
        # A function's own instructions show what it does with a list or a dict that a parameter names.
        code = getattr(function, "__code__", None) if isinstance(function, types.FunctionType) else None
        is_named = code and not (purity.is_trusted(function.__globals__) or code.co_flags & _GATHERS_ARGUMENTS)
        for place, what, value in (*given, (self.constant(function), "the function", function)):
            self.what = what
            self.note(place, value)
            if not (is_named and type(value) in TRACKED_CONTAINERS):
                self.use(value, strict=value is function)

    def note_function(self, function: types.FunctionType) -> None:
        """Guard what a function that is being called was defined with."""
        if self.first_time((id(function), "called")):
            name = self.constant(function)
            self.require(f"{name}.__code__ is {self.constant(function.__code__)}")
            for key in ("__defaults__", "__kwdefaults__"):
                if value := getattr(function, key):
                    self.note(f"{name}.{key}", value)
                    self.use(value, strict=False)

    def note_cell(self, name: str, cell: types.CellType) -> None:
        """Guard a variable that a function shares with the one that defined it."""
        if self.first_time((id(cell), "cell")):
            self.cells[name].append(cell)
            if (value := self.changes.original(cell, CELL)) is MISSING:
                self.require(f"{self.constant(cell)} == {self.constant(EMPTY_CELL)}")
            else:
                self._note_part(cell, f"{self.constant(cell)}.cell_contents", value, (id(cell), CELL))

    def note_method(self, cls: type, code: types.CodeType) -> set[str]:
        """Guard that a user's class keeps the method that is running, and return its names there.

        Python finds operators and `super()`'s methods unseen.
        """
        if (key := (id(cls), id(code))) not in self._method_names:
            tables = [vars(base) for base in cls.__mro__ if not is_native(base)]
            self._method_names[key] = {name for table in tables for name in table if code_of(table[name]) is code}
            for name in self._method_names[key]:
                self.note_inherited(cls, name)
        return self._method_names[key]

    def note_inherited(self, holder: object, name: str) -> None:
        """Guard what each of the user's classes behind an object or a class has under a name."""
        for base in users_bases(holder):
            self.use(self.note_item(base, name))

    def note_tensor_method(self, name: str) -> None:
        """Guard that tensors keep a method, if they have one of this name."""
        if isinstance(method := vars(Tensor).get(name), types.FunctionType) and self.first_time((id(Tensor), name)):
            self.require(f"{self.constant(Tensor)}.{name} is {self.constant(method)}")

    def note_item(self, holder: type | dict, key: Hashable, pins: bool = True) -> object:
        """Guard one entry of an outside dict or class, or its absence. Returns it, or MISSING.

        Without `pins`, the caller follows what becomes of an integer.
        """
        if pins:
            self.counters.pinned.add((id(holder), key))
        if self.first_time((id(holder), "item", key)):
            table: Mapping = vars(holder) if isinstance(holder, type) else holder
            variable = self.variables.get(id(table)) or self.constant(table)
            if (value := self.changes.original(holder, key)) is MISSING:
                self.require(f"{self.constant(key)} not in {variable}")
            else:
                self._note_part(holder, f"{variable}[{self.constant(key)}]", value, (id(holder), key))
        return read(holder, key)

    def note_own_table(self, holder: object) -> dict | None:
        """Guard that an outside object has a dict of attributes, and return that. Of its entries, none is guarded."""
        if (table := own_table(holder)) is not None:
            self.note(f"{self.variables[id(holder)]}.__dict__", table)
            self.own_tables.add(id(table))
        return table

    def note_attribute(self, holder: object, name: str, pins: bool = True) -> object:
        """Guard an attribute of an outside object, running no code. Returns it, or MISSING if it is computed."""
        value, variable = static_attribute(holder, name), self.variables[id(holder)]
        table = own_table(holder)
        if pins:
            self.counters.pinned.add((id(table), name))
        if self.first_time((id(holder), name)) and not (isinstance(holder, type) and is_native(holder)):
            entry = (id(table), name) if table is not None and name in table else None
            if table is not None and self.changes.original(table, name) is not read(table, name):
                self.note_own_table(holder)  # through which it has been assigned, and guarded
            elif value is MISSING:
                self._note_lookup(holder, name)
            elif name.isidentifier() and not keyword.iskeyword(name):
                self._note_part(holder, f"{variable}.{name}", value, entry)
            else:
                self._note_part(holder, f"getattr({variable}, {name!r})", value, entry)
        return value

    def _note_lookup(self, holder: object, name: str) -> None:
        """Guard that an attribute stays absent, or is computed by the same code."""
        found, variable = inspect.getattr_static(holder, name, MISSING), self.variables[id(holder)]
        if found is not MISSING and isinstance(holder, (Tensor, np.ndarray, *CONTAINERS)):
            return
        if isinstance(found, types.MemberDescriptorType):  # a slot that is empty
            self.require(f"not hasattr({variable}, {name!r})")
        elif hasattr(holder, "__dict__") and not inspect.isdatadescriptor(found):
            self.require(f"({name!r} in {variable}.__dict__) is {name in vars(holder)}")
        # Python code is guarded as it runs.
        if code_of(found) is None:
            self.note_inherited(holder, name)

    def note_own_attributes(self, holder: object, strict: bool) -> None:
        """Guard what `vars` shows of an outside object, and that it gains nothing else."""
        variable = self.variables[id(holder)]
        if isinstance(holder, Tensor):
            self._note_table(own_attributes, holder, strict=False)
        elif isinstance(holder, type):
            if holder in users_bases(holder):
                self._note_table(members, holder, strict=False)
        elif isinstance(holder, types.ModuleType):
            if not (marks.is_library(vars(holder)) or purity.is_trusted(vars(holder))):
                self._note_table(members, holder, strict)
        elif hasattr(holder, "__dict__") and not isinstance(holder, types.MethodType):
            self.note(f"{variable}.__dict__", vars(holder))
            self.use(vars(holder), strict)

    def note_all_attributes(self, holder: object, strict: bool) -> None:
        """Guard every attribute of an outside object, be it its own, a slot or its class's."""
        self.note_own_attributes(holder, strict)
        for base in users_bases(holder):
            self.adopt(base)
            self.note_own_attributes(base, strict)
            for name, member in members(base).items():
                if isinstance(member, types.MemberDescriptorType) and not isinstance(holder, type):
                    self.use(self.note_attribute(holder, name), strict)

    def _note_table(self, listing: Callable[[Any], dict], holder: object, strict: bool) -> None:
        if self.first_time((id(holder), listing, strict)):
            self.note(f"{self.constant(listing)}({self.variables[id(holder)]})", table := listing(holder))
            self.use(table, strict)

    def first_failure(self, found: Any) -> int | None:
        """Given what the check says of the recorded call: a guard that fails, or that now finds another object."""
        if type(found) is int:
            return found
        pairs = zip([*self.tensors, *self.held.values()], [*found, *getattr(found, "objects", ())], strict=True)
        return next((self.first_lines[id(old)] for old, new in pairs if new is not old), None)

    def build(self) -> Callable[[tuple, dict], list[Tensor] | int]:
        """check(args, kwargs) gives the tensors now in the places of `tensors`, or the number of a guard that fails."""
        # Containers that were distinct must stay so, or a change to one would show in the other.
        changeable = [x for x in self.objects if isinstance(x, MUTABLE) or id(x) in self.records]
        ids = [f"id({self.variables[id(x)]})" for x in changeable]
        self.counters.loosen(self.lines, self.origins)
        if len(ids) > 1 and self.first_time(("apart", len(ids))):
            self.lines.append(f"if len({{{', '.join(ids)}}}) < {len(ids)}: return {len(self.lines)}")
            self.origins.append((self.where, "which of its containers are one and the same"))
        inputs = ", ".join(self.variables[id(tensor)] for tensor in self.tensors)
        objects = "".join(f"{self.variables[key]}, " for key in self.held)
        found = f"{self.constant(Found)}([{inputs}], ({objects}))" if objects else f"[{inputs}]"
        body = "".join(f"        {line}\n" for line in [*self.lines, f"return {found}"])
        # A place that is gone fails its guard, whose number follows from the line.
        failure = "    except Exception as error:\n        return error.__traceback__.tb_lineno - 3\n"
        source = f"def check(args, kwargs):\n    try:\n{body}{failure}"
        namespace = dict(self.namespace)
        exec(source, namespace)
        return namespace.pop("check")

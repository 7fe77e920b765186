"""Modules that hold other modules, or parameters, in order or by name."""

import operator
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

from autodiff import Tensor
from autodiff.conventions import pytorch
from autodiff.devices import Device

from ..module import Module
from ..module.text import described
from ..parameter import Parameter

__all__ = ["DataParallel", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    """Its items are its attributes of one kind, in the order of assignment."""

    _kind: type = Module

    # Under `import torch`, a container of parameters takes any value, so it lists the names of its items.
    _item_keys: dict[str, None] | None = None

    def __init__(self) -> None:
        super().__init__()
        if self._kind is Parameter and "_modules" in vars(self):
            self._item_keys = {}

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        (self._item_keys or {}).pop(name, None)

    def _items(self) -> dict[str, Any]:
        """The items by name, in a dict that the caller must not change."""
        kind = self._kind
        if self._item_keys is not None:
            return {name: getattr(self, name) for name in self._item_keys}
        if "_modules" in self.__dict__:
            return self._modules if kind is Module else self._parameters
        return {name: item for name, item in vars(self).items() if isinstance(item, kind)}

    def _item(self, name: str) -> Any:
        return self.__dict__.get("_modules", self.__dict__)[name] if self._kind is Module else getattr(self, name)

    def _checked(self, item: Any) -> Any:
        if self._kind is Parameter and isinstance(item, Tensor) and not isinstance(item, Parameter):
            return Parameter(item)
        if not (
            isinstance(item, self._kind) or ("_modules" in vars(self) and (item is None or self._item_keys is not None))
        ):
            raise TypeError(f"{type(self).__name__} holds {self._kind.__name__} objects, not {item!r}")
        return item

    def _set_member(self, name: str, value: Any) -> None:
        # Anything else in the place of an item would drop out of the container unnoticed.
        replaces_item = isinstance(vars(self).get(name), self._kind) and value is not None
        super()._set_member(name, self._checked(value) if replaces_item else value)

    def _put(self, name: str, item: Any) -> None:
        if self._item_keys is None:
            (self.add_module if self._kind is Module else self.register_parameter)(name, self._checked(item))
        else:
            setattr(self, name, self._checked(item))
            self._item_keys[name] = None

    def __len__(self) -> int:
        return len(self._items())


class _List(_Container):
    def __init__(self, modules: Iterable[Any] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self.extend(modules)

    # The length, while the items are known to be named "0", "1" and so on, in order: then nothing needs a scan.
    _numbered: int | None = 0

    def _set_member(self, name: str, value: Any) -> None:
        count, comes_last = self._numbered, name not in vars(self)
        was_item = isinstance(vars(self).get(name), self._kind)
        super()._set_member(name, value)
        if count is not None and was_item != isinstance(vars(self).get(name), self._kind):
            vars(self)["_numbered"] = count + 1 if comes_last and name == str(count) else None

    def __delattr__(self, name: str) -> None:
        vars(self)["_numbered"] = None
        super().__delattr__(name)

    def __len__(self) -> int:
        return len(self._item_names())

    def _item_names(self) -> Collection[int | str]:
        if self._numbered is not None and "_modules" not in self.__dict__:
            return range(self._numbered)
        return self._items() if self._item_keys is None else self._item_keys

    def _refill(self, items: Iterable[Any]) -> None:
        checked = [self._checked(item) for item in items]
        for name in [*self._items()]:
            delattr(self, name)
        if "_modules" in vars(self):
            for i, item in enumerate(checked):
                self._put(str(i), item)
        else:
            vars(self).update({str(i): item for i, item in enumerate(checked)}, _numbered=len(checked))

    def _name_at(self, index: int) -> str:
        names, index = self._item_names(), operator.index(index)
        if not -len(names) <= index < len(names):
            raise IndexError(f"index {index} is out of range for a {type(self).__name__} of length {len(names)}")
        return str((names if isinstance(names, range) else [*names])[index])

    def __iter__(self) -> Iterator[Any]:
        if "_modules" in self.__dict__:
            return iter(self._items().values())
        kind = self._kind
        return iter([item for item in vars(self).values() if isinstance(item, kind)])

    def __getitem__(self, index: int | slice) -> Any:
        if type(index) is int and 0 <= index < (self._numbered or 0):
            return self.__dict__[str(index)]
        if not isinstance(index, slice):
            return self._item(self._name_at(index))
        # The classes that `compile` and parametrizations make, and pickle in ways of their own, suit this object alone.
        own = next(kind for kind in type(self).__mro__ if "__reduce_ex__" not in vars(kind))
        plain = self._library_class()
        changed = {name for name in ("__init__", "__iter__", "forward") if getattr(own, name) != getattr(plain, name)}
        # A subclass that only builds its items, from arguments of its own, could not be given a slice of them.
        kind: Any = plain if changed == {"__init__"} else own
        return kind._of(list(self._items().items())[index])

    def _library_class(self) -> Any:
        return next(kind for kind in (Sequential, ModuleList, ParameterList) if isinstance(self, kind))

    @classmethod
    def _of(cls, pairs: list[tuple[str, Any]]) -> Self:
        return cls([item for _, item in pairs])

    def __setitem__(self, index: int, item: Any) -> None:
        setattr(self, self._name_at(index), self._checked(item))

    def __delitem__(self, index: int | slice) -> None:
        items = list(self._items().values())
        del items[index]
        self._refill(items)

    def __add__(self, other: Iterable[Any]) -> Any:
        return self._library_class()._of([(str(i), item) for i, item in enumerate([*self, *other])])

    def __iadd__(self, items: Iterable[Any]) -> Self:
        self.extend(items)
        return self

    def _put_last(self, item: Any) -> None:
        number = _List.__len__(self)
        while str(number) in vars(self).get("_modules", vars(self)):
            number += 1
        self._put(str(number), item)

    def extend(self, items: Iterable[Any]) -> Self:
        """Add items at the end."""
        for item in [self._checked(item) for item in items]:
            self.append(item)
        return self

    def append(self, module: Any) -> Self:
        """Add an item at the end."""
        self._put_last(module)
        return self

    def insert(self, index: int, module: Any) -> Self:
        """Add an item before position `index`; the items are numbered again."""
        items = list(self._items().values())
        self._refill([*items[:index], module, *items[index:]])
        return self

    def pop(self, index: int = -1) -> Any:
        """Remove and return an item."""
        item = self[index]
        del self[index]
        return item


class ModuleList(_List):
    """A list of modules."""

    def extend(self, items: Iterable[Any]) -> Self:
        """Add modules at the end. As in PyTorch, and unlike in the other lists, `append` is not called."""
        for item in [self._checked(item) for item in items]:
            self._put_last(item)
        return self

    def __repr__(self) -> str:
        return described(self, joins_repeats="_modules" in vars(self))


class ParameterList(_List):
    """A list of parameters; tensors become parameters."""

    _kind = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__(values)

    def append(self, value: Any) -> Self:
        """Add an item at the end."""
        return super().append(value)


def run_sequence(layers: Iterable[Any], input: Any) -> Any:
    """The output of layers that each take that of the one before."""
    for layer in layers:
        input = layer(input)
    return input


class Sequential(_List):
    """Modules applied in turn: `Sequential(a, b)`, or `Sequential({"first": a, "second": b})`."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            for module in modules:
                self._put_last(module)

    @classmethod
    def _of(cls, pairs: list[tuple[str, Any]]) -> Self:
        return cls(OrderedDict(pairs))

    def __mul__(self, times: int) -> "Sequential":
        return Sequential(*[*self] * times)

    __rmul__ = __mul__

    def forward(self, input: Any) -> Any:
        return run_sequence(self, input)


class _Dict(_Container):
    def __init__(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self.update(modules)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __contains__(self, key: str) -> bool:
        if "_modules" in self.__dict__:
            return key in (self._items() if self._item_keys is None else self._item_keys)
        return isinstance(vars(self).get(key), self._kind)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._item(key)

    def __setitem__(self, key: str, item: Any) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        delattr(self, key)

    def keys(self) -> Iterable[str]:
        """The names, in order."""
        return self._items().keys()

    def values(self) -> Iterable[Any]:
        """The items, in order."""
        return self._items().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        """(name, item) pairs, in order."""
        return self._items().items()

    def get(self, key: str, default: Any = None) -> Any:
        """The item named `key`, or `default`."""
        return self._item(key) if key in self else default

    def update(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Add or replace items."""
        for key, item in dict(items.items() if isinstance(items, _Dict) else items).items():
            self[key] = item

    def pop(self, key: str) -> Any:
        """Remove and return an item."""
        item = self[key]
        del self[key]
        return item

    def clear(self) -> None:
        """Remove every item."""
        for key in [*self._items()]:
            delattr(self, key)


class ModuleDict(_Dict):
    """Modules by name."""


class ParameterDict(_Dict):
    """Parameters by name; tensors become parameters."""

    _kind = Parameter

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        super().__init__(parameters)

    def update(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Add or replace items."""
        is_sorted = pytorch.sorted_parameter_dicts and isinstance(items, Mapping) and not isinstance(items, OrderedDict)
        super().update(sorted(dict(items).items()) if is_sorted else items)

    def setdefault(self, key: str, default: Any = None) -> Any:
        """The item named `key`, which becomes `default` if there is none."""
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[str, Any]:
        """Remove and return the last name and item."""
        key = dict(self.items()).popitem()[0]
        return key, self.pop(key)

    def copy(self) -> "ParameterDict":
        """Another container of the same parameters."""
        return ParameterDict(self.items())

    def __reversed__(self) -> Iterator[str]:
        return reversed([*self])

    def __or__(self, other: "ParameterDict") -> "ParameterDict":
        return ParameterDict([*self.items(), *other.items()])


class DataParallel(Module):
    """Calls `module`, as PyTorch's does without a GPU. The `state_dict` keys start with "module."."""

    def __init__(
        self, module: Module, device_ids: Iterable[Device] | None = None, output_device: Device = None, dim: int = 0
    ) -> None:
        super().__init__()
        self.module, self.device_ids, self.dim = module, list[int](), dim

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

"""Saving and loading, as safetensors. Nothing is ever unpickled.

Each array is stored under its dotted path, so a flat dict of tensors is a plain file that other libraries read. The
nesting, and every other value, is JSON in the file's metadata.
"""

import collections
import contextlib
import functools
import json
import os
import zlib
from typing import Any, BinaryIO

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor, wrap
from autodiff.devices import Device, placed, resolved
from autodiff.parameter import Buffer, Parameter
from autodiff.serialization import shards, tensor_files
from autodiff.serialization.drafts import replacing

FORMAT_VERSION = 2
_METADATA_KEY = "tapegrad"
# Far enough below Python's recursion limit that a file loads from any depth of calls.
_MAX_DEPTH = 100
_MAPPINGS = {"OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_DEFAULT_FACTORIES = {kind.__name__: kind for kind in (dict, list, int, float)}
File = str | os.PathLike | BinaryIO


def _refusal(what: str, path: str, advice: str) -> TypeError:
    return TypeError(f"save: cannot store the {what}{path and f' at {path!r}'}; {advice}")


class _Encoded:
    """An object as `tree`, which is JSON in which each dict names a type, and the `arrays` that it refers to."""

    def __init__(self, obj: Any) -> None:
        self.arrays: dict[str, Any] = {}
        self._first_keys: dict[int, str] = {}
        self.tree = self._encode(obj, "", 0)

    def _encode(self, value: Any, path: str, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(f"save: the object contains itself, or is nested more than {_MAX_DEPTH} deep")
        if isinstance(value, np.str_):
            return {"numpy_string": str(value)}
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return self._encode_array(value, path)
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, complex):
            return {"number": [value.real, value.imag]}
        prefix = path and f"{path}."
        if isinstance(value, dict):
            return self._encode_dict(value, prefix, depth + 1)
        if isinstance(value, list | tuple):
            items = [self._encode(item, f"{prefix}{i}", depth + 1) for i, item in enumerate(value)]
            if isinstance(value, list):
                return items
            fields = getattr(value, "_fields", None)
            return {"tuple": items} | ({} if fields is None else {"class": type(value).__name__, "fields": fields})
        if hasattr(value, "state_dict"):
            raise _refusal(type(value).__name__, path, "save its state_dict() instead")
        advice = "a file holds only dicts, lists, tuples, numbers, strings, arrays and tensors"
        raise _refusal(type(value).__name__, path, advice)

    def _encode_dict(self, value: dict, prefix: str, depth: int) -> dict[str, Any]:
        pairs = []
        for key, item in value.items():
            if isinstance(key, list | dict):  # a subclass with a hash, which it would lose
                raise _refusal(f"key of type {type(key).__name__}", prefix[:-1], "use a tuple")
            pairs.append([self._encode(key, f"{prefix}key", depth), self._encode(item, f"{prefix}{key}", depth)])
        node: dict[str, Any] = {"dict": pairs}
        if type(value) in _MAPPINGS.values():
            node["class"] = type(value).__name__
            if hasattr(value, "_metadata"):  # a state_dict's, with the version of each module
                node["metadata"] = self._encode(value._metadata, f"{prefix}_metadata", depth)
        for name, factory in _DEFAULT_FACTORIES.items():
            if isinstance(value, collections.defaultdict) and value.default_factory is factory:
                node["default"] = name
        return node

    def _encode_array(self, value: Any, path: str) -> dict[str, Any]:
        if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
            raise _refusal(type(value).__name__, path, "it would come back as a plain array, so store it as such")
        # The file's header is UTF-8, which the name of a file from another system need not be.
        key = path.encode(errors="backslashreplace").decode() or "tensor"
        while key in self.arrays or key == "__metadata__":
            key += "'"
        kind = "tensor" if isinstance(value, Tensor) else "array" if isinstance(value, np.ndarray) else "scalar"
        node: dict[str, Any] = {kind: key}
        array = value._values("save") if isinstance(value, Tensor) else value
        array = np.asarray(array) if isinstance(array, np.generic | np.memmap) else array
        dtype = array.dtype
        if dtype.type in (np.str_, np.bytes_, np.datetime64, np.timedelta64, np.complex128):  # which safetensors lacks
            node["dtype"] = dtype.str
            array = tensor_files.as_bytes(array)
        elif tensor_files.dtype_name(dtype) is None:
            raise _refusal(f"array of {dtype}", path, "convert it with astype() or tolist()")
        self.arrays[key] = array
        if kind != "scalar" and (first := self._first_keys.setdefault(id(value), key)) != key:
            node["same_as"] = first
        if isinstance(value, Tensor):
            node["requires_grad"] = value.requires_grad
            if isinstance(value, Buffer):
                node |= {"class": "Buffer", "persistent": bool(value.persistent)}
            elif isinstance(value, Parameter):
                node["class"] = "Parameter"
        return node


class _Decoder:
    """Builds an object from its tree, and takes each array out of `arrays` as it does."""

    def __init__(self, arrays: dict[str, np.ndarray], device: Any) -> None:
        self.arrays, self._device = arrays, device
        self._decoded: dict[str, Any] = {}

    def decode(self, node: Any) -> Any:
        match node:
            case list():
                return [self.decode(item) for item in node]
            case {"dict": pairs}:
                return self._mapping(node, {self.decode(key): self.decode(item) for key, item in pairs})
            case {"tuple": items, "class": name, "fields": fields}:
                return _named_tuple(name, tuple(fields))(*self.decode(items))
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"number": parts}:
                return complex(*parts)
            case {"numpy_string": text}:
                return np.str_(text)
            case {"tensor": key} | {"array": key} | {"scalar": key}:
                if key not in self.arrays:
                    raise ValueError(f"it lacks the tensor {key!r}; if it is one shard, load the .index.json beside it")
                array = self.arrays.pop(key)
                self._decoded[key] = self._decoded[node["same_as"]] if "same_as" in node else self._array(node, array)
                return self._decoded[key]
            case dict():
                raise ValueError(f"it holds a value of the unknown type {list(node)}")
        return node

    def _mapping(self, node: dict[str, Any], items: dict) -> dict:
        if "default" in node:
            return collections.defaultdict(_DEFAULT_FACTORIES[node["default"]], items)
        mapping: Any = _MAPPINGS[node["class"]](items) if "class" in node else items
        if "metadata" in node:
            mapping._metadata = self.decode(node["metadata"])
        return mapping

    def _array(self, node: dict[str, Any], array: np.ndarray) -> Any:
        if "dtype" in node:
            array = array.view(node["dtype"])[..., 0]
        elif node.get("complex") and array.dtype not in dtypes.COMPLEX:  # format 1 has pairs of float64
            array = array.view(np.complex128)[..., 0]
        if "tensor" not in node:
            return array if "array" in node else array[()]
        tensor = wrap(placed(array, self._device))
        if node.get("class") == "Buffer":
            tensor = Buffer(tensor, persistent=node["persistent"])
        elif node.get("class") == "Parameter":
            tensor = Parameter(tensor, requires_grad=False)
        elif "class" in node:
            raise ValueError(f"it holds a tensor of the unknown class {node['class']}")
        return tensor.requires_grad_(node["requires_grad"])


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A class like the saved one, which a file may not import."""
    return collections.namedtuple(name if name.isidentifier() else "Fields", fields, rename=True)


def checksum(obj: Any) -> int:
    """The CRC-32 of all that `save` stores of `obj`: its nesting, keys, types, shapes and values."""
    encoded = _Encoded(obj)
    layouts = [(tensor_files.dtype_name(array.dtype), array.shape) for array in encoded.arrays.values()]
    total = zlib.crc32(json.dumps([encoded.tree, layouts]).encode())
    for array in encoded.arrays.values():
        for chunk in tensor_files.chunks(array):
            total = zlib.crc32(chunk.view(np.uint8).data, total)
    return total


def writing(f: File) -> contextlib.AbstractContextManager[BinaryIO]:
    """`replacing` for a path, and an open file as it is."""
    if isinstance(f, str | os.PathLike):
        return replacing(f)
    if not hasattr(f, "write"):
        raise TypeError(f"save: expected a path or a binary file to write to, got a {type(f).__name__}")
    return contextlib.nullcontext(f)


def save(obj: Any, f: File) -> None:
    """Write nested dicts, lists, tuples, numbers, strings, arrays and tensors to a path or a binary file.

    What would not load back equal raises. A file already at the path stays whole until the new one is.
    """
    with writing(f) as file:
        encoded = _Encoded(obj)
        tree = json.dumps({"version": FORMAT_VERSION, "tree": encoded.tree})
        tensor_files.write(file, encoded.arrays, {"format": "pt", _METADATA_KEY: tree})


def _read(f: File) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    if not isinstance(f, str | os.PathLike):
        return tensor_files.read(f)
    if shards.is_index(f):
        return shards.read(f)
    with open(f, "rb") as file:
        return tensor_files.read(file)


def load(f: File, map_location: Device = None, *, weights_only: bool | None = None) -> Any:
    """What `save` wrote, or the dict of tensors in any other safetensors file; float8 becomes float32.

    For weights in several files, give the path of their index, such as model.safetensors.index.json.
    A file names no device: its tensors arrive on `map_location`, by default the CPU.
    """
    device = resolved(map_location)
    try:
        arrays, metadata = _read(f)
    except ValueError as error:
        raise ValueError(f"load: {f} {error}") from None
    if _METADATA_KEY not in metadata:
        return {key: wrap(placed(array, device)) for key, array in arrays.items()}
    try:
        stored = json.loads(metadata[_METADATA_KEY])
        if stored["version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {stored['version']}, from a newer tapegrad; upgrade to read it")
        obj = _Decoder(arrays, device).decode(stored["tree"])
        if arrays:
            raise ValueError(f"its metadata has no place for the tensors {list(arrays)[:5]}")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"load: {f} is damaged, or cannot be read: {type(error).__name__}: {error}") from None
    return obj

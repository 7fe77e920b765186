"""Lets einops take our tensors. It finds a back end among the subclasses of its own, so ours waits until it loads."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from autodiff.core import Tensor
from autodiff.ops import namespace as ops

_HOME = "einops._backends"
# A class that nothing refers to would drop out of its base's `__subclasses__()`.
_defined: list[type] = []


class _Backend:
    framework_name = "autodiff"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.is_floating_point()

    def reduce(self, x: Tensor, operation: str, axes: Sequence[int]) -> Tensor:
        if operation != "prod":
            return getattr(x, {"min": "amin", "max": "amax"}.get(operation, operation))(axes)
        for axis in sorted(axes, reverse=True):
            x = x.prod(axis)
        return x

    def add_axes(self, x: Tensor, n_axes: int, pos2len: dict[int, int]) -> Tensor:
        spread = x[tuple(None if axis in pos2len else slice(None) for axis in range(n_axes))]
        return spread.expand([pos2len.get(axis, -1) for axis in range(n_axes)])

    transpose, tile, add_axis, stack_on_zeroth_dimension, concat, einsum = map(
        staticmethod, (ops.permute, ops.tile, ops.unsqueeze, ops.stack, ops.cat, ops.einsum)
    )
    arange, from_numpy = staticmethod(ops.arange), staticmethod(ops.from_numpy)
    to_numpy = staticmethod(Tensor.numpy)


def _define(backends: Any) -> None:
    _defined.append(type("TapegradBackend", (_Backend, backends.AbstractBackend), {}))


class _Loader:
    """Runs a module with its usual loader, and then defines the back end."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        _define(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name != _HOME or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


if _HOME in sys.modules:
    _define(sys.modules[_HOME])
else:
    sys.meta_path.insert(0, _Finder())

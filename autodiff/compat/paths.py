"""Import paths that are not those of files.

A user may well have an optim.py or an nn.py, so our packages always load as `autodiff.nn` and `autodiff.optim`, from
the folders beside this one. Where `import nn` does find ours, `nn` and `nn.*` become second names of those modules.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_HERE = os.path.dirname(__file__)
_ROOT = os.path.dirname(os.path.dirname(_HERE))
# The folder that holds each package which is not where its name says.
_FOLDERS = {"autodiff.nn": _ROOT, "autodiff.optim": _ROOT, "autodiff.utils": _HERE}


def _is_ours(package: str) -> bool:
    """Whether what has been imported as `nn` or as `optim` is our package."""
    folders = getattr(sys.modules.get(package), "__path__", ())
    return os.path.realpath(os.path.join(_ROOT, package)) in map(os.path.realpath, folders)


class _Alias:
    """A loader that runs no file: it gives another name to the module `target`."""

    def __init__(self, target: str) -> None:
        self.target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever it then finds in `sys.modules`.
        sys.modules[module.__name__] = importlib.import_module(self.target)
        if self.target == f"autodiff.{module.__name__}":
            # Name all that is loaded. A later import of `nn.functional.linear` would overwrite `F.linear` with it.
            package = module.__name__.partition(".")[0]
            for name, loaded in sys.modules.copy().items():
                if f"{name}.".startswith(f"autodiff.{package}."):
                    sys.modules[name.removeprefix("autodiff.")] = loaded


def _alias(name: str, target: str) -> ModuleSpec | None:
    if (found := importlib.util.find_spec(target)) is None:
        return None
    spec = ModuleSpec(name, _Alias(target), origin=found.origin)  # type: ignore[arg-type]
    spec.submodule_search_locations = found.submodule_search_locations
    return spec


class _Finder:
    """It comes first in `sys.meta_path`, and answers only for this library's names."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _FOLDERS:
            return PathFinder.find_spec(name, [_FOLDERS[name]])
        package = name.partition(".")[0]
        parent, _, leaf = name.rpartition(".")
        if package in ("nn", "optim") and parent and _is_ours(package):
            return _alias(name, f"autodiff.{name}")
        # A package that has itself as an attribute, for the sake of PyTorch's `distributions.normal` and the like.
        if package == "autodiff" and parent and vars(module := sys.modules[parent]).get(leaf) is module:
            return _alias(name, parent)
        return None


sys.meta_path.insert(0, _Finder())

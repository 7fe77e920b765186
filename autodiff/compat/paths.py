"""Import paths that are not those of files.

A user may well have an optim.py or an nn.py, so our packages always load as `autodiff.nn` and `autodiff.optim`, from
the folders beside this one. Where `import nn` does find ours, `nn` and `nn.*` become second names of those modules.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from autodiff.compat import moved

_HERE = os.path.dirname(__file__)
ROOT = os.path.dirname(os.path.dirname(_HERE))
# The folder that holds each package which is not where its name says.
_FOLDERS = {"autodiff.nn": ROOT, "autodiff.optim": ROOT, "autodiff.utils": _HERE}


def _is_ours(package: str) -> bool:
    """Whether what has been imported as `nn` or as `optim` is our package."""
    folders = getattr(sys.modules.get(package), "__path__", ())
    return os.path.realpath(os.path.join(ROOT, package)) in map(os.path.realpath, folders)


class _Alias:
    """A loader that runs no file. It gives another name to the module `target`, or makes an empty module."""

    def __init__(self, target: str | None) -> None:
        self.target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def get_code(self, name: str) -> Any:
        """What `python -m` runs."""
        return importlib.util.find_spec(self.target).loader.get_code(self.target)  # type: ignore[arg-type, union-attr]

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever it then finds in `sys.modules`.
        name, package = module.__name__, module.__name__.partition(".")[0]
        named = {name: importlib.import_module(self.target) if self.target else module}
        if self.target == f"autodiff.{name}":
            # Name all that is loaded. A later import of `nn.functional.linear` would overwrite `F.linear` with it.
            ours = [real for real in list(sys.modules) if f"{real}.".startswith(f"autodiff.{package}.")]
            named |= {real.removeprefix("autodiff."): sys.modules[real] for real in ours}
        moved.forward_old_names(named)
        sys.modules.update(named)


def second_name(name: str, found: ModuleSpec | None) -> ModuleSpec:
    """A spec that imports the module `found` as `name`, or an empty module if that is None."""
    spec = ModuleSpec(name, _Alias(found and found.name))  # type: ignore[arg-type]
    spec.origin = found.origin if found else None
    # What stands in for a moved module may have been a package.
    spec.submodule_search_locations = found.submodule_search_locations if found else []
    return spec


class _Finder:
    """It comes first in `sys.meta_path`, and answers only for this library's names."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name in _FOLDERS:
            return PathFinder.find_spec(name, [_FOLDERS[name]])
        package, (parent, _, leaf) = name.partition(".")[0], name.rpartition(".")
        if not parent or not (package == "autodiff" or (package in ("nn", "optim") and _is_ours(package))):
            return None
        if package != "autodiff":
            found = importlib.util.find_spec(f"autodiff.{name}")
        else:  # A package may have itself as an attribute, for PyTorch's `distributions.normal` and the like.
            module = sys.modules[parent]
            found = module.__spec__ if vars(module).get(leaf) is module else None
        if found is None and (name not in moved.HOMES or PathFinder.find_spec(name, path)):
            return None
        return second_name(name, found)


sys.meta_path.insert(0, _Finder())
moved.forward_old_names(sys.modules)

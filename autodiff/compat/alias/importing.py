"""What `import torch.X` finds.

`torch` itself is a copy of `autodiff`'s names. Below it, `torch.X` is the very module `autodiff.X` wherever that
exists, and otherwise an empty module. A name that a module lacks is then looked for in three tables: `inner_paths`,
`answers` and `placeholders`. So a real feature always hides a row of its name.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

from autodiff.compat import paths
from autodiff.compat.alias import answers, inner_paths, listings, placeholders

# Every path below `torch` that a table mentions, with the packages above it.
_LISTED = {
    path.rsplit(".", up)[0]
    for path in (*inner_paths.HOMES, *inner_paths.RENAMED, *answers.ANSWERS, *placeholders.NAMES)
    for up in range(path.count(".") + 1)
} - {""}
_MISSING: Any = object()


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _our_spec(path: str) -> ModuleSpec | None:
    """The spec of `autodiff.<path>`, if there is such a module and it stands for `torch.<path>`."""
    if path.partition(".")[0] in inner_paths.UNRELATED:
        return None
    try:
        return importlib.util.find_spec(f"autodiff.{path}")
    except (ModuleNotFoundError, ValueError):
        return None


def _ours(path: str) -> ModuleType:
    return importlib.import_module(_join("autodiff", path))


@functools.lru_cache(maxsize=16)
def _loaded_below(package: str, modules_loaded: int) -> list[ModuleType]:
    """Libraries ask for missing names in loops, so the search is repeated only when more modules have loaded."""
    return [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]


def _homes(path: str) -> Iterator[ModuleType]:
    for home in inner_paths.HOMES.get(path, ()):
        if home.endswith(".*"):
            yield from _loaded_below(_ours(home[:-2]).__name__, len(sys.modules))
        else:
            yield _ours(home)


def _from_tables(path: str, name: str) -> Any:
    if renamed := inner_paths.RENAMED.get(path, {}).get(name):
        module, _, attribute = renamed.partition(":")
        return getattr(_ours(module), attribute) if attribute else _ours(module)
    if name in answers.ANSWERS.get(path, ()):
        return answers.ANSWERS[path][name]
    if name == "__all__":
        if path and inner_paths.HOMES.get(path):
            return listings.shared_names(next(_homes(path)))
        return listings.shared_names(sys.modules[_join("torch", path)], submodules=path in ("nn", "nn.utils", "optim"))
    if not name.startswith("__") and (path or name not in inner_paths.UNRELATED):
        for home in _homes(path):
            if (value := getattr(home, name, _MISSING)) is not _MISSING:
                return value
    if name in placeholders.NAMES.get(path, "").split():
        return placeholders.placeholder(_join("torch", path), name)
    # PyTorch loads most of its modules at once, and programs rely on that.
    child = _join(path, name)
    if not name.startswith("_") and (not path or child in _LISTED) and _our_spec(child):
        return importlib.import_module(f"torch.{child}")
    return _MISSING


def _complete(path: str, module: Any) -> None:
    """Make a module `torch.<path>`: let it fall back on the tables, and give it the modules that they list below it."""
    sys.modules[_join("torch", path)] = module
    namespace = vars(module)
    if isinstance(module, ModuleType):
        namespace["__getattr__"] = functools.partial(_attribute, path, namespace, namespace.get("__getattr__"))
    else:  # a group of settings, such as `backends.cudnn`
        namespace.update(answers.ANSWERS.get(path, {}) | namespace)
    for child in sorted(child for child in _LISTED if child.rpartition(".")[0] == path):
        leaf = child.rpartition(".")[2]
        if isinstance(namespace.get(leaf), SimpleNamespace):
            _complete(child, namespace[leaf])
        elif not _our_spec(child):
            # They are made now, as a later import would overwrite a function of the same name, such as `weight_norm`.
            empty = importlib.util.module_from_spec(ModuleSpec(f"torch.{child}", None, is_package=True))
            if file := inner_paths.LAYER_FILES.get(child):  # programs look through its `vars` for classes
                layers = _ours(f"nn.layers.{file}")
                vars(empty).update({name: getattr(layers, name) for name in listings.shared_names(layers)})
            _complete(child, empty)
            namespace.setdefault(leaf, empty)
        elif f"autodiff.{child}" in sys.modules and f"torch.{child}" not in sys.modules:
            _complete(child, sys.modules[f"autodiff.{child}"])
            namespace.setdefault(leaf, sys.modules[f"autodiff.{child}"])


def _attribute(path: str, namespace: dict[str, Any], own: Any, name: str) -> Any:
    if own is not None:
        try:
            return own(name)
        except AttributeError:
            pass
    if (value := _from_tables(path, name)) is _MISSING:
        if not name.startswith("__") and placeholders.is_taken_for_granted(sys._getframe(1)):
            return placeholders.placeholder(_join("torch", path), name)
        raise AttributeError(f"module {_join('torch', path)!r} has no attribute {name!r} {placeholders.ADVICE}")
    namespace[name] = value
    return value


class _Completing:
    """A loader that runs one of our modules with its usual loader, and then completes it."""

    def __init__(self, path: str, loader: Any) -> None:
        self.path, self.loader = path, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        _complete(self.path, sys.modules[module.__name__])


class _Lacking:
    """The loader of a module that we lack. It has only placeholders."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _complete(module.__name__.partition(".")[2], module)


class _Distribution(importlib.metadata.Distribution):
    """What `importlib.metadata` is told about `torch`. Libraries ask it for the version."""

    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {answers.VERSION}\n"
        return {"METADATA": metadata, "top_level.txt": "torch\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return os.path.join(paths.ROOT, path)


class _Finder:
    """It comes first in `sys.meta_path`, and so hides any PyTorch that is installed."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        package, _, below = name.partition(".")
        if name in ("nn", "optim"):
            # The program knows nothing of ours, which would win over its own folder if that has no `__init__.py`.
            return PathFinder.find_spec(
                name, [p for p in sys.path if os.path.realpath(p) != os.path.realpath(paths.ROOT)]
            )
        if name == "torch":  # someone has removed it from `sys.modules`
            return _torch().__spec__
        if name == "functorch":  # PyTorch installs it, as the older name of `torch.func`
            return paths.second_name(name, _our_spec("func"))
        if package == "torch" and (found := _our_spec(below)):
            return paths.second_name(name, found)
        if package == "torch" and placeholders.is_import_taken_for_granted():
            return ModuleSpec(name, _Lacking(), is_package=True)  # type: ignore[arg-type]
        if package == "autodiff" and below in _LISTED and below.partition(".")[0] not in inner_paths.UNRELATED:
            others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
            if (spec := next(filter(None, others), None)) and spec.loader:
                spec.loader = _Completing(below, spec.loader)  # type: ignore[assignment]
            return spec
        return None

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        return [_Distribution()] if getattr(context, "name", None) in (None, "torch") else []


class _Again:
    """The loader of `torch`, which is made only once."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _torch()

    def exec_module(self, module: ModuleType) -> None:
        pass


@functools.cache
def _torch() -> ModuleType:
    autodiff = sys.modules["autodiff"]
    torch = ModuleType("torch", autodiff.__doc__)
    # With our file, it also has the marks that tell `compile` whose code it is.
    torch.__spec__ = ModuleSpec("torch", _Again(), origin=autodiff.__file__, is_package=True)  # type: ignore[arg-type]
    torch.__file__, torch.__path__, torch.__package__ = autodiff.__file__, [], "torch"
    vars(torch)["torch"] = torch  # PyTorch imports itself, and some programs have come to write `torch.torch`
    hidden = inner_paths.UNRELATED | inner_paths.RENAMED[""].keys()
    vars(torch).update({k: v for k, v in vars(autodiff).items() if not k.startswith("__") and k not in hidden})
    vars(torch).update(__version__=answers.VERSION, __dir__=lambda: sorted({*dir(autodiff)} - hidden | {*vars(torch)}))
    return torch


def is_installed() -> bool:
    """Whether `install` has run."""
    return any(isinstance(finder, _Finder) for finder in sys.meta_path)


def install() -> ModuleType:
    """Make `torch` and the modules below it, and return it."""
    for package in ("nn", "optim", "utils.data"):
        _ours(package)
    torch = _torch()
    sys.meta_path.insert(0, _Finder())
    _complete("", torch)
    return torch

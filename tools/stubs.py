"""Write the .pyi files that show editors what exists only at run time. `--check` fails if one is stale.

Tensor's methods are attached by the modules that declare the ops, and an op's decorators change what it accepts, so no
`def` in the source has the signature that a user calls. The stubs take signatures and docstrings from the live objects.
A .pyi hides the .py beside it from mypy, so only modules that define no function or class get one.
"""

import ast
import importlib
import inspect
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing
from signatures import cases_of, overloads
from stub_text import HEADER, Stub, body, on_disk, statements

from autodiff.core.tensor import Tensor
from autodiff.distributions.constraint_registry import ConstraintRegistry
from autodiff.distributions.transforms import Transform

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("autodiff", "nn", "optim")
# Modules that exist only as stubs.
METHODS, DERIVED = "autodiff.core.tensor_methods", "autodiff.derived"
# The modules that get a stub, each with those of its submodules that are reached through it, besides lazy ones.
# Some need a stub only because pyright takes an installed package's `from a import b` for private, without `as b`.
NAMESPACES = {
    "autodiff": (
        "amp",
        "autograd",
        "backends",
        "cpu",
        "cuda",
        "errors",
        "linalg",
        "numpy",
        "random",
        "signal",
        "sparse",
        "special",
    ),
    "autodiff.autograd": ("forward_ad", "function", "functional", "graph"),
    "autodiff.distributions": ("constraint_registry", "constraints", "transforms", "utils"),
    "autodiff.fft": (),
    "autodiff.linalg": (),
    "autodiff.special": (),
    "autodiff.utils": ("checkpoint", "data"),
    "nn.functional": (),
    "nn.models": (),
    "optim": ("descent", "lr_scheduler", "optimizer"),
    "optim.lr_scheduler": (),
}
# PyTorch's import paths, which autodiff/compat/paths.py answers at run time, each with the module that it stands for.
SUBMODULES = {
    "nn": "attention functional init metrics models ops parallel parameter plots search",
    "nn.data": "datasets",
    "nn.data.transforms": "functional",
    "nn.utils": "parametrizations parametrize prune rnn",
    "optim": "lr_scheduler optimizer swa_utils",
}
PATHS = {
    f"autodiff/{package.replace('.', '/')}/{leaf}.pyi": f"{package}.{leaf}".removesuffix(".__init__")
    for package, leaves in SUBMODULES.items()
    for leaf in ("__init__", *leaves.split())
} | {
    "autodiff/utils/checkpoint.pyi": "autodiff.compat.utils.checkpoint",
    "autodiff/utils/data.pyi": "nn.data",
}
UNDERSCORED = ("__version__", "_LRScheduler")
# What the modules with stubs import for their own use.
HELPERS = ("lazy_names",)
# jedi ignores `__all__`, and in the source takes these for another module's variable, or for a module.
MISREAD = ("mode", "linear")
DEFINITION = ast.FunctionDef | ast.ClassDef


def is_ours(file: str) -> bool:
    return any(Path(file).is_relative_to(ROOT / package) for package in PACKAGES)


def methods_stub() -> str:
    """The base class that type checkers give Tensor: all that was attached after its `class` statement."""
    attached = {
        name: value
        for name, value in sorted(vars(Tensor).items())
        if inspect.isfunction(getter := value.fget if isinstance(value, property) else value)
        and not getter.__code__.co_qualname.startswith("Tensor.")
    }
    stub = Stub(attached)
    members = [
        stub.attribute(name, value)
        if isinstance(value, property)
        else stub.function(name, overloads(value, Tensor, name), value.__doc__)
        for name, value in attached.items()
    ]
    doc = "The methods that the ops attach to Tensor. This module exists for type checkers only."
    return stub.text(doc, "class TensorMethods:\n" + textwrap.indent("".join(members), "    "))


def public_members(path: str) -> dict[str, Any]:
    """What a user reaches through a module, whatever else has been imported."""
    module = importlib.import_module(path)
    listed = {name: getattr(module, name) for name in dir(module) if name[0] != "_" or name in UNDERSCORED}
    submodules = {*NAMESPACES[path], *getattr(module, "_LAZY", ())}
    return {
        name: value
        for name, value in listed.items()
        if name not in HELPERS and (name in submodules or value is module or not inspect.ismodule(value))
    }


def has_definition(value: Any, name: str) -> bool:
    """Whether a `def` or `class` statement gives `value` this name, and not a factory or an assignment."""
    if not value.__module__.startswith("autodiff"):
        return True
    return any(isinstance(node, DEFINITION) and node.name == name for node in statements(value.__module__))


def is_as_written(value: Any, name: str) -> bool:
    """Whether the definition of `value` tells an editor the truth. The standard library's decorators are typed."""
    if inspect.isclass(value):
        return True
    is_wrapped = hasattr(value, "__wrapped__") and is_ours(value.__code__.co_filename)
    return not is_wrapped and not cases_of(value, name)


def namespace_stub(path: str, derived: dict[str, tuple[Any, types.ModuleType]]) -> str:
    """The stub of a module. The members that have no definition are added to `derived`, each with that module."""
    module, members = importlib.import_module(path), public_members(path)
    if any(isinstance(node, DEFINITION) for node in statements(module.__name__)):
        raise ValueError(f"{path} defines a function or a class, which its stub would hide from mypy")
    stub, values, functions = Stub(members), [], []
    for name, value in members.items():
        if value is module:  # one of PyTorch's inner paths, such as `distributions.normal`
            values.append(f"{name}: {stub.annotation(types.ModuleType)}\n")
        elif inspect.ismodule(value):
            parent = on_disk(value.__name__).rpartition(".")[0]
            stub.imports.add(f"from {parent} " * bool(parent) + f"import {name} as {name}")
        elif not callable(value) or isinstance(value, ConstraintRegistry | Transform):
            values.append(f"{name}: {stub.annotation(np.dtype if isinstance(value, np.dtype) else type(value))}\n")
        elif inspect.isclass(value) and value.__name__ != name:
            values.append(f"{name} = {stub.annotation(value)}\n")
        elif name in MISREAD or not has_definition(value, name):
            if derived.setdefault(name, (value, module))[0] is not value:
                raise ValueError(f"{path}.{name} would share its name in {DERIVED} with another function")
            stub.imports.add(f"from {DERIVED} import {name} as {name}")
        elif is_as_written(value, name):
            stub.imports.add(f"from {on_disk(value.__module__)} import {name} as {name}")
        else:
            functions.append(stub.function(name, overloads(value, module, name), value.__doc__))
    return stub.text(module.__doc__, "".join(values + functions))


def derived_stub(derived: dict[str, tuple[Any, types.ModuleType]]) -> str:
    """These stand apart because jedi prefers the source's docstring to a stub's, and an assignment has none."""
    stub, definitions = Stub(derived), []
    for name, (value, module) in sorted(derived.items()):
        if inspect.isclass(value):  # such as FloatTensor, whose metaclass makes tensors
            (signature,) = overloads(type(value).__call__, Tensor, "__init__")
            constructor = stub.function("__init__", [signature.replace(return_annotation=None)], None)
            definitions.append(f"class {name}({stub.annotation(Tensor)}):{body(value.__doc__)}    {constructor}")
        else:
            definitions.append(stub.function(name, overloads(value, module, name), value.__doc__))
    doc = "Public functions without a `def` of their own name. This module exists for type checkers only."
    return stub.text(doc, "".join(definitions))


def by_place(text: str, file: str) -> str:
    """A stub with relative imports of `nn` and `optim`, which a user's nn.py or optim.py cannot answer."""
    folders = Path(file).parent.parts
    if folders[0] != "autodiff":
        return re.sub(rf"^from {'[.]'.join(folders)}\b[.]?", "from .", text, flags=re.M)
    pattern = r"^(?:import (?:nn|optim) as \w+|from (?:nn|optim)[\w.]* import \*)\n"
    if not (lines := re.findall(pattern, text, flags=re.M)):
        return text
    # Editors follow a relative import out of the package. mypy refuses to, and alone takes `MYPY` for true.
    dots = "." * (len(folders) + 1)
    relative = [f"from {dots}" + (line.removeprefix("from ") if line[0] == "f" else f" {line}") for line in lines]
    # jedi reads both branches, and keeps the first `*` that it meets, but the last binding of a name.
    test, *branches = ("not MYPY", relative, lines) if "*" in lines[0] else ("MYPY", lines, relative)
    first, second = (textwrap.indent("".join(branch), "    ") for branch in branches)
    return re.sub(pattern, "", text, flags=re.M) + f"\nMYPY = False\nif {test}:\n{first}else:\n{second}del MYPY\n"


def formatted(text: str, file: str) -> str:
    # Ruff knows our modules by their files, and a stub-only one may not have been written yet.
    ours = f"lint.isort.known-first-party={list(PACKAGES)}"
    for command in (["check", "--select", "I", "--fix-only", "--config", ours], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", file]
        text = subprocess.run(ruff, input=text, stdout=subprocess.PIPE, encoding="utf-8", cwd=ROOT, check=True).stdout
    return text


def stubs() -> dict[str, str]:
    """The text of each stub, by its path from the repository's root."""
    for path in NAMESPACES:
        public_members(path)  # loads every lazy module, some of which attach methods
    derived: dict[str, tuple[Any, types.ModuleType]] = {}
    texts = {}
    for path in NAMESPACES:
        ending = "/__init__.pyi" if hasattr(importlib.import_module(path), "__path__") else ".pyi"
        texts[path.replace(".", "/") + ending] = namespace_stub(path, derived)
    for path, text in ((METHODS, methods_stub()), (DERIVED, derived_stub(derived))):
        texts[f"{path.replace('.', '/')}.pyi"] = text
    texts |= {file: f"{HEADER}from {module} import *\n" for file, module in PATHS.items()}
    return {file: formatted(by_place(text, file), file) for file, text in texts.items()}


def main() -> None:
    for file, text in stubs().items():
        if (ROOT / file).exists() and (ROOT / file).read_text("utf-8") == text:
            continue
        if "--check" in sys.argv:
            sys.exit(f"{file} is stale: run `make stubs`")
        (ROOT / file).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / file).write_text(text, "utf-8")


if __name__ == "__main__":
    main()

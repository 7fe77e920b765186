"""Between the names of PyTorch's classes and functions, as files give them, and ours."""

import functools
import importlib
import sys
from typing import Any

from autodiff.conventions import pytorch
from autodiff.serialization.sources import LoadError

# The storage classes that name a dtype in files. Newer dtypes have none, and are given beside an untyped storage.
STORAGES = {
    "bool": "BoolStorage", "uint8": "ByteStorage", "int8": "CharStorage", "int16": "ShortStorage",
    "int32": "IntStorage", "int64": "LongStorage", "bfloat16": "BFloat16Storage", "float16": "HalfStorage",
    "float32": "FloatStorage", "float64": "DoubleStorage", "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}  # fmt: skip
# What begins the format that PyTorch wrote before version 1.6, as two pickles.
MAGIC_NUMBER, LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
# The namespaces in which PyTorch has what we have, after "torch" or "autodiff".
_SHARED = [".nn.functional", "", ".nn", ".nn.init", ".nn.utils", ".nn.utils.rnn", ".optim", ".optim.lr_scheduler"]
_SHARED += [".utils.data", ".distributions"]


def is_pytorchs(module: str) -> bool:
    """Whether a module's name is that of PyTorch, or of a part of it."""
    return module.partition(".")[0] == "torch"


def ours(module: str, name: str) -> Any:
    """Our counterpart of something in one of PyTorch's modules, or None. It may lie in a package above that module."""
    module = "torch.nn.functional" if module == "torch._C._nn" else module
    if name == "_VariableFunctionsClass":  # a function such as `torch.relu` is pickled as an attribute of this
        return sys.modules["autodiff"]
    name = "Linear" if name == "NonDynamicallyQuantizableLinear" else name
    parts = ["autodiff", *module.split(".")[1:]]
    if not all(part.isidentifier() and not part.startswith("__") for part in parts):
        return None
    if pytorch.own_files:  # the alias knows more of PyTorch's inner paths
        parts[0] = "torch"
    while parts:
        try:
            return functools.reduce(getattr, name.split("."), importlib.import_module(".".join(parts)))
        except (ImportError, AttributeError):
            parts.pop()
    return None


def pytorchs(value: Any) -> tuple[str, str] | None:
    """The module and the name under which PyTorch has its counterpart of one of our public classes or functions."""
    if not (getattr(value, "__module__", None) or "").startswith("autodiff."):
        return None
    name = getattr(value, "__qualname__", "")
    for path in _SHARED:
        if vars(sys.modules.get(f"autodiff{path}", sys)).get(name) is value:
            return f"torch{path}", name
    return None


def check_not_on_pytorch(value: Any) -> None:
    """Raise for a class that derives from one of the real PyTorch, which could not hold our tensors."""
    real = getattr(sys.modules.get("torch.nn"), "Module", None)
    if isinstance(value, type) and real is not None and is_pytorchs(real.__module__) and issubclass(value, real):
        raise LoadError(
            f"holds a {value.__module__}.{value.__qualname__}, which is built on the real PyTorch. Run the program "
            "with `python -m autodiff`, or call ad.as_torch() before anything imports torch"
        )

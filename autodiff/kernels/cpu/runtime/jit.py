"""Compile kernels on first use, and keep the machine code on disk.

Numba's cache misses edits to imported helpers, ignores flags and cannot hold closures. So each entry point is a small
generated module, in a folder named by the hash of every kernel source and the target; Numba caches it from there.
"""

import atexit
import functools
import hashlib
import os
import pickle
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache

from autodiff.kernels.cores import undisturbed
from autodiff.kernels.cpu.simd.pointers import pointer_to
from autodiff.kernels.cpu.simd.target import TARGET

_OPTIONS = {"error_model": "numpy", "_nrt": False, "boundscheck": False, "no_cpython_wrapper": True}


def kernel(function: Callable) -> Any:
    """Mark a function for `Plan.launch` or `routine`. It must not allocate or raise."""
    return numba.njit(inline="always", **_OPTIONS)(function)


def helper(function: Callable) -> Any:
    """Mark a function that kernels call. Each is a compilation of its own: prefer `lanewise` for arithmetic."""
    return numba.njit(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


@helper
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The range of `count` items that falls to one of `parts`."""
    return count * part // parts, count * (part + 1) // parts


def entry_point(*parameters: str, gives_int: bool = False) -> Callable:
    """The decorator in generated modules. A parameter is "int" or the dtype that a pointer points to."""
    result = types.int64 if gives_int else types.void
    signature = result(*(types.int64 if kind == "int" else pointer_to(kind) for kind in parameters))
    load_or_compile = numba.cfunc(signature, cache=True, **_OPTIONS)

    def decorate(function: Callable) -> Any:
        try:
            return load_or_compile(function)
        except (EOFError, pickle.UnpicklingError):
            # A crash can leave a cache file cut short, which would otherwise fail every later run.
            FunctionCache(function).flush()
            _announce()
            return load_or_compile(function)

    return decorate


@functools.cache
def _folder() -> Path:
    here = Path(__file__).parents[1]
    sources = sorted([*here.rglob("*.py"), *here.parent.glob("*.py"), here.parent / "reference/dropout.py"])
    target = (sys.version, numba.__version__, TARGET.triple, TARGET.cpu, TARGET.features, numba.config.OPT)
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + repr(target).encode()).hexdigest()
    shared = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tapegrad")
    folder = Path(os.environ.get("TAPEGRAD_CACHE") or shared, digest[:16]).absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder, process = Path(tempfile.mkdtemp(prefix="tapegrad-")), os.getpid()
        atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == process else None)
    return folder


@functools.cache
def _announce() -> None:
    print(f"tapegrad: compiling kernels for this CPU; later runs load them from {_folder()}", file=sys.stderr)


@functools.cache
def build(name: str, source: str) -> int:
    """The address of the function `entry` that `source` defines under `@entry_point`."""
    source = f"import numpy as np\nfrom {__name__} import entry_point\n{source}"
    name = f"tapegrad_{name}_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    with undisturbed():
        if name not in sys.modules or not hasattr(sys.modules[name], "entry"):
            path = _folder() / f"{name}.py"
            if not path.exists() or path.read_bytes() != source.encode():
                _announce()
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft = path.with_suffix(f".{uuid.uuid4().hex}")
                draft.write_bytes(source.encode())
                draft.replace(path)
            sys.modules[name] = ModuleType(name)
            exec(compile(source, path, "exec"), vars(sys.modules[name]))
        return sys.modules[name].entry.address


def import_line(named: Any, alias: str) -> str:
    """Source that imports a module-level function or class as `alias`."""
    return f"from {named.__module__} import {named.__name__} as {alias}\n"


def routine(function: Any, *parameters: Any, constants: tuple = (), preamble: str = "", gives_int: bool = False) -> int:
    """The address of a kernel function, for `call`: compiled once, however many kernels use it.

    A parameter is `int`, or the dtype that a pointer points to. `constants` are compiled in, as the last arguments.
    They may name what the source `preamble` defines.
    """
    kinds = ", ".join(repr("int" if kind is int else str(kind)) for kind in parameters)
    names = ", ".join(f"x{i}" for i in range(len(parameters)))
    given = ", ".join([names, *map(str, constants)])
    entry = f"@entry_point({kinds}, {gives_int=})\ndef entry({names}):\n    return body({given})\n"
    return build(function.__name__, preamble + import_line(function, "body") + entry)

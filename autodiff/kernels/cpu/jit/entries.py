"""Entry points: a kernel with the types of its arguments, compiled on first use or loaded from the cache.

A kind describes an argument: "int", "float", the name of the dtype that a pointer points to, or (class, *kinds) for a
tuple. Anything else, such as None, a number or a lanewise function, is itself the argument, and is compiled in.
"""

import contextlib
import functools
import gc
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite
import numpy as np
from llvmlite import ir

from autodiff.kernels.cores import undisturbed
from autodiff.kernels.cpu.jit import back_end, scalars
from autodiff.kernels.cpu.jit.cache import Cache
from autodiff.kernels.cpu.jit.fingerprints import fingerprint
from autodiff.kernels.cpu.simd.codegen import INT64, Lanes, call_llvm
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, cell
from autodiff.kernels.cpu.simd.target import TARGET
from autodiff.kernels.strided import ABSOLUTE


def helper(function: Callable) -> Any:
    """Mark a function that kernels call, for Numba to compile. Prefer `lanewise` for arithmetic on vectors."""

    def emit(builder: Builder, *args: Any) -> Any:
        from autodiff.kernels.cpu.jit.front_end import emit_call

        return emit_call(builder, function, args)

    vars(function).update(emit=emit, is_helper=True)
    return function


def kernel(function: Callable) -> Any:
    """Mark a function for `Plan.launch` or `routine`. It must not allocate or raise."""
    return helper(function)


@functools.cache
def routine(function: Callable, *parameters: Any, constants: tuple = (), gives_int: bool = False) -> int:
    """The address of a kernel function, for `call`: compiled once, however many kernels use it.

    A parameter is `int`, or the dtype that a pointer points to. `constants` are compiled in, as the last arguments.
    """
    kinds = tuple(["int" if kind is int else np.dtype(kind).name for kind in parameters])
    return _address(_emit_routine, function, kinds, constants, gives_int)


def _emit_routine(module: ir.Module, function: Any, kinds: tuple, constants: tuple, gives_int: bool) -> None:
    builder = _start(module, INT64 if gives_int else ir.VoidType(), [kind != "int" for kind in kinds])
    pairs = zip(builder.function.args, kinds, strict=True)
    args = [Int(builder, arg) if kind == "int" else Address(builder, arg, kind) for arg, kind in pairs]
    result = function.emit(builder, *args, *constants)
    builder.ret(result.value) if gives_int else builder.ret_void()


def launcher(function: Callable, kinds: tuple) -> int:
    """The address of `(words, operands, part, parts)`, which calls a kernel on the arguments that `words` spell.

    A number is one word. A pointer is two: a slot in the Python tuple of arrays at `operands`, and an offset in bytes.
    """
    return _address(_emit_launcher, function, kinds)


def _emit_launcher(module: ir.Module, function: Any, kinds: tuple) -> None:
    builder = _start(module, ir.VoidType(), [True, True, False, False])
    words, operands = (Address(builder, arg, np.int64) for arg in builder.function.args[:2])
    used = iter(range(sys.maxsize))

    def decode(kind: Any) -> Any:
        if isinstance(kind, tuple):
            return tuple.__new__(kind[0], [decode(item) for item in kind[1:]])
        if not isinstance(kind, str):
            return kind
        word = words[next(used)]
        if kind in ("int", "float"):
            return word if kind == "int" else builder.bitcast(word.value, ir.DoubleType())
        # Both layouts are ABI: a tuple's items follow its header, and an array's data pointer follows the object's.
        # Reading them here saves a microsecond for each array over asking from Python.
        array = operands[(word == ABSOLUTE).pick(0, word) + tuple.__basicsize__ // 8]
        data = Address(builder, array.value, np.int64)[object.__basicsize__ // 8]
        return Address(builder, ((word == ABSOLUTE).pick(0, data) + words[next(used)]).value, kind)

    function.emit(builder, *(Int(builder, arg) for arg in builder.function.args[2:]), *map(decode, kinds))
    builder.ret_void()


def _start(module: ir.Module, result: ir.Type, are_pointers: list[bool]) -> Builder:
    signature = ir.FunctionType(result, [INT64.as_pointer() if pointer else INT64 for pointer in are_pointers])
    return Builder(ir.Function(module, signature, module.name).append_basic_block())


@functools.cache
def current_cache() -> Cache:
    """The cache for all that every kernel depends on: the compiler, here and in libraries, and the CPU."""
    specs: list = [importlib.util.find_spec(f"{__package__}.{name}") for name in ("front_end", "back_end")]
    ends = [spec.loader.get_data(spec.origin) for spec in specs]
    tables = scalars.SCALAR_FUNCTIONS, scalars.NARROW_POINTER_OPERATORS, scalars.VECTOR_OPERATORS
    versions = sys.implementation.cache_tag, importlib.metadata.version("numba"), llvmlite.__version__
    cpu = TARGET.triple, TARGET.cpu, TARGET.features
    return Cache(fingerprint((*ends, tables, Lanes, Address, cell, call_llvm, versions, cpu)))


_loaded: dict[str, int] = {}


@functools.cache
def _address(emit: Callable, function: Callable, *specialisation: Any) -> int:
    symbol = f"tapegrad_{function.__name__.strip('_')}_{fingerprint((emit, function, specialisation))[:24]}"
    with undisturbed():
        if symbol not in _loaded:
            if (code := current_cache().read(symbol)) is None:
                current_cache().announce()
                with _no_garbage_collection():
                    emit(module := ir.Module(symbol), function, *specialisation)
                    callees = vars(module).get("sources", {}).values()
                    code = back_end.object_code(back_end.optimised(str(module), *callees))
                current_cache().write(symbol, code)
            _loaded[symbol] = back_end.load(code, symbol)
        return _loaded[symbol]


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A compilation makes many small objects, and collections of the whole heap would take a fifth of its time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()

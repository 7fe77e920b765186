"""Running a model so that its code sees sizes: through `shape`, public functions, and built-ins such as `len`."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from autodiff import marks
from autodiff.conventions import pytorch
from autodiff.core import Tensor, using
from autodiff.onnx import status
from autodiff.onnx.builtin_names import HIDING, Counted, symbolic_tracer
from autodiff.onnx.files import as_array
from autodiff.onnx.functions import DRAWS, TAKEN, broadcast_shape, with_tensors
from autodiff.onnx.lines import call_model
from autodiff.onnx.sizes import has_sizes
from autodiff.onnx.tracer import Tracer
from autodiff.ops import overriding
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.index.writes import undoing_writes
from autodiff.ops.tensors.properties import size_of
from autodiff.overrides import TorchFunctionMode
from autodiff.random import draws, fork_rng
from autodiff.trees import leaves

# What a trace puts in place is seen by every thread, so traces take turns.
_turn = threading.Lock()
_OPERATORS = "add sub mul truediv floordiv mod pow and or xor eq ne lt le gt ge".split()  # noqa: SIM905
# Beside those of ops/pointwise, these take a size as they would a tensor without axes.
_TAKE_TENSORS = {"fill_", *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i"))}
_HOT_PACKAGES = tuple(f"autodiff.{name}" for name in ("kernels", "core", "onnx", "ops.routes", "graph", "compiler"))


def _home(function: Callable) -> str:
    return getattr(inspect.unwrap(function), "__module__", None) or ""


def _takes_tensors(function: Callable) -> bool:
    name = function.__name__
    out_of_place = getattr(Tensor, name.removesuffix("_"), function)
    return name in _TAKE_TENSORS or any(".ops.pointwise" in _home(f) for f in (function, out_of_place))


class _Functions(TorchFunctionMode):
    """Hands the calls that `functions.py` lists to it. Unlike other modes, it stays on inside the rest."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        tracer, kwargs, plain = self.tracer, kwargs or {}, overriding.plain_copies.get(func)
        if plain is None or types or tracer.is_paused or not tracer.is_symbolic:
            with overriding.changed(modes=(*overriding.state.modes, *[self] * (not types and plain is not None))):
                return (func if types or plain is None else plain)(*args, **kwargs)
        name = func.__name__
        with overriding.changed(modes=(*overriding.state.modes, self)), tracer.translating(name):
            if _home(func) == draws.__name__ and name not in DRAWS:
                advice = f"Of the random functions, only {', '.join(DRAWS)} have one"
                raise tracer.refuse(f"{name} has no ONNX form", advice)
            if name in TAKEN and (named := _with_own_keywords(kwargs, TAKEN[name])) is not None:
                result = TAKEN[name](tracer, _as_called(plain, func), *args, **named)
                if result is not NotImplemented:
                    return result
            if (has_sizes(args) or has_sizes(kwargs)) and _takes_tensors(func):
                args, kwargs = with_tensors(tracer, (args, kwargs))
            return plain(*args, **kwargs)


class Draws(TorchFunctionMode):
    """Keeps what the functions in `DRAWS` give, so that a check can hand the file the same numbers."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.__name__ in DRAWS and _home(func) == draws.__name__:
            self.arrays.append(as_array(result))
        return result


def _as_called(plain: Callable, func: Callable) -> Callable:
    """A plain copy, with the name and the signature of its public function."""
    return functools.wraps(func)(lambda *args, **kwargs: plain(*args, **kwargs))


def _with_own_keywords(kwargs: dict, taker: Callable) -> dict | None:
    """Keywords under the names that `functions.py` knows, or None if the library's function must deal with them."""
    named = {
        {"axis": "dim", "keepdims": "keepdim", "split_size": "split_size_or_sections"}.get(k, k): v
        for k, v in kwargs.items()
    }
    if named.pop("out", None) is not None:
        return None
    known = inspect.signature(taker).parameters if named else {}
    return named if named.keys() <= known.keys() or any(p.kind is p.VAR_KEYWORD for p in known.values()) else None


def _namespaces(model: Any) -> Iterable[dict[str, Any]]:
    """The globals of the modules in the packages that define a model's classes, and of the library's ops and layers."""
    model = getattr(model, "__self__", model)
    owners = {cls for part in getattr(model, "modules", lambda: [model])() for cls in type(part).__mro__}
    found: list[Any] = [*map(marks.namespace_of, owners), getattr(inspect.unwrap(model), "__globals__", {})]
    packages = {_package_of(space) for space in found}
    loaded = [vars(module) for module in list(sys.modules.values()) if inspect.ismodule(module)]
    found += [space for space in loaded if marks.is_library(space) or _package_of(space) in packages]
    return {id(space): space for space in found if _may_hide_in(space)}.values()


def _package_of(space: Mapping[str, Any]) -> str:
    return str(space.get("__name__")).partition(".")[0]


def _may_hide_in(space: Mapping[str, Any]) -> bool:
    if marks.is_library(space):
        return not space["__name__"].startswith(_HOT_PACKAGES)
    return bool(space) and _package_of(space) not in sys.stdlib_module_names - {"__main__"}


@contextlib.contextmanager
def _showing_sizes(model: Any, tracer: Tracer) -> Iterator[None]:
    own = vars(Tensor)["shape"]

    def shape(tensor: Tensor) -> tuple:
        if symbolic_tracer() is None or not has_sizes(found := tracer.shape_of(tensor)):
            return own.fget(tensor)
        return size_of(found) if pytorch.own_types else found

    with contextlib.ExitStack() as undoing:
        undoing.callback(setattr, Tensor, "shape", own)
        undoing.callback(setattr, status.running, "tracer", None)
        status.running.tracer, Tensor.shape = tracer, property(shape)  # type: ignore[method-assign, assignment]
        for space in _namespaces(model):
            for name in HIDING.keys() - space.keys():
                undoing.callback(space.pop, name, None)
                space[name] = HIDING[name]
            if space.get("check_broadcast") is check_broadcast:
                undoing.callback(space.update, check_broadcast=check_broadcast)
                space["check_broadcast"] = broadcast_shape
        yield


def results_of(result: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in what a model returns, each with the keys that lead to it."""
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping | type):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, Mapping):
        for key, branch in result.items():
            yield from results_of(branch, f"{name}.{key}" if name else str(key))
    elif isinstance(result, Tensor | int | float):
        yield name, result
    elif result is not None:
        branches = result if isinstance(result, list | tuple | Counted) else leaves(result)
        if branches is not result and len(branches) == 1 and branches[0] is result:
            raise TypeError(
                f"onnx.export: the model returns a {type(result).__name__}{name and f' as {name}'}, and a file returns "
                "only tensors. Return those that it holds, or turn it off, as use_cache=False does for a cache"
            )
        for branch in branches[:]:  # which pins the length of a `Counted`
            yield from results_of(branch, name)


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """A block in which a model runs without gradients, and whose writes and random draws are undone."""
    with using(grad=False), fork_rng(), undoing_writes():
        yield


def trace(model: Any, args: tuple, kwargs: dict, tracer: Tracer) -> list[tuple[str, Any]]:
    """Run the model, and give the value of each of its results, with the keys that lead to it."""
    graph = tracer.graph
    with _turn, leaving_no_trace(), tracer, _Functions(tracer), _showing_sizes(model, tracer):
        try:
            result = call_model(model, args, kwargs)
        finally:
            if graph.scope.refusals and not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                raise graph.scope.refusals[0]
        if graph.turn is not None:  # a loop was left unfinished
            graph.turn.loop.pin()
            graph.turn = None
        return [
            (
                name,
                graph.current(tracer.value_of(x))
                if isinstance(x, Tensor)
                else graph.current(graph.value(x, _dtype_of(x))),
            )
            for name, x in results_of(result)
        ]


def _dtype_of(number: Any) -> str:
    return "bool" if isinstance(number, bool) else "int64" if isinstance(number, int) else "float32"

"""The steps of an export: trace the model, check the graph, and write it."""

import contextlib
import importlib.util
import itertools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from autodiff import dtypes
from autodiff.core import Tensor
from autodiff.onnx import checking
from autodiff.onnx.axes import Input, axes_of, lengths_of, resized, with_inputs
from autodiff.onnx.files import ONNXProgram, as_array, program_of
from autodiff.onnx.graph import Graph, Value
from autodiff.onnx.loops import FEWEST_TURNS
from autodiff.onnx.sizes import key_of
from autodiff.onnx.tracer import Tracer
from autodiff.onnx.tracing import Draws, leaving_no_trace, results_of, trace

OPSETS = range(11, onnx.defs.onnx_opset_version() + 1)


class Request(NamedTuple):
    """What to export. `arguments` are the model's (args, kwargs)."""

    model: Any
    arguments: tuple[tuple, dict]
    inputs: list[Input]
    output_names: Sequence[str]
    dynamic_axes: Mapping[str, Any]
    opset: int
    # Whether the weights are listed among the file's inputs, and whether it holds their values.
    lists_weights: bool
    holds_weights: bool

    def results(self, tensors: Sequence[Tensor]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """What the model itself gives for other inputs, and the random numbers that it has drawn."""
        args, kwargs = with_inputs(self.arguments, [x.clone() for x in tensors])
        with leaving_no_trace(), Draws() as draws:
            return [as_array(x) for _, x in results_of(self.model(*args, **kwargs))], draws.arrays


class _Traced(NamedTuple):
    graph: Graph
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    weight_names: dict[int, str]
    draws: list[Value]


def _output_names(given: Sequence[str], keys: Sequence[str], taken: Sequence[str]) -> list[str]:
    if len(given) > len(keys):
        raise ValueError(f"onnx.export: got {len(given)} output_names for {len(keys)} tensors")
    stems = [key if key and key not in taken else "output" for key in keys]
    numbered = [stem if stems.count(stem) == 1 else f"{stem}_{stems[:i].count(stem)}" for i, stem in enumerate(stems)]
    names = [*given, *numbered[len(given) :]]
    if repeated := {name for name in (*taken, *names) if [*taken, *names].count(name) > 1}:
        raise ValueError(f"onnx.export: each input and output needs a name of its own, unlike {sorted(repeated)}")
    return names


def _weights_of(model: Any) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(*(getattr(model, name, list)() for name in ("named_parameters", "named_buffers")))


@contextlib.contextmanager
def _traced(request: Request, tensors: Sequence[Tensor]) -> Iterator[_Traced]:
    tracer, inputs = Tracer(graph := Graph(request.opset)), {}
    named: dict[str, Any] = {}
    try:
        for (name, _, axes, _), tensor in zip(request.inputs, tensors, strict=True):
            shape = [named.get(axes[i].name) if i in axes else n for i, n in enumerate(tensor.shape)]
            inputs[name] = value = Value(graph, tensor._array.dtype, shape)
            value.reads_inputs = True
            tracer.bind(tensor, value)
            named |= {dim.name: value.shape[axis] for axis, dim in axes.items()}
        weight_names = {}
        for name, weight in _weights_of(request.model):
            if weight._array.dtype not in dtypes.COMPLEX:
                weight_names[tracer.weight(weight, is_fixed=not request.lists_weights).number] = name
        args, kwargs = with_inputs(request.arguments, tensors)
        results = trace(request.model, args, kwargs, tracer)
        if not results:
            raise ValueError("onnx.export: the model returns no tensor")
        names = _output_names(request.output_names, [key for key, _ in results], [*inputs])
        outputs = {name: x for name, (_, x) in zip(names, results, strict=True)}
        yield _Traced(graph, inputs, outputs, weight_names, tracer.draws)
    finally:
        graph.scope.close()


def _at_least(request: Request, least: int) -> list[Tensor]:
    """The example, with its dynamic axes made so long, as far as the model takes that."""
    lengths = lengths_of(request.inputs)
    short = [dim for dim, n in lengths.items() if n < least <= (dim.max or least)]
    for dims in [short, *([dim] for dim in short if len(short) > 1)] if short else ():
        with contextlib.suppress(Exception):
            request.results(tensors := resized(request.inputs, lengths | dict.fromkeys(dims, least)))
            return tensors
    return resized(request.inputs, lengths)


@contextlib.contextmanager
def _traced_in_general(request: Request) -> Iterator[_Traced]:
    """A trace at lengths from 2, since code often treats 1 apart.

    It is made again if a loop needs more turns, or if the model has imported a module, whose `len` would pin sizes.
    """
    tensors, modules = _at_least(request, 2), len(sys.modules)
    with _traced(request, tensors) as traced:
        is_short = any(loop.count.example < FEWEST_TURNS for loop in traced.graph.loops)
        if not is_short and not (traced.graph.scope.assumptions and len(sys.modules) > modules):
            yield traced
            return
    with _traced(request, _at_least(request, FEWEST_TURNS + 1 if is_short else 2)) as traced:
        yield traced


def _axis_names(request: Request, traced: _Traced) -> dict[Any, str]:
    if unknown := request.dynamic_axes.keys() - {*traced.inputs, *traced.outputs}:
        raise ValueError(
            f"onnx.export: dynamic_axes names {sorted(unknown)}, but the inputs are {[*traced.inputs]} and the outputs "
            f"{[*traced.outputs]}"
        )
    names: dict[Any, str] = {
        key_of(traced.inputs[x.name].shape[axis]): dim.name for x in request.inputs for axis, dim in x.axes.items()
    }
    for name, value in traced.outputs.items():
        given = axes_of(request.dynamic_axes.get(name), name, value.ndim)
        names |= {(name, axis): dim.name for axis, dim in given.items() if type(value.shape[axis]) is not int}
    return names


def exported(request: Request, verify: bool | None) -> ONNXProgram:
    """The program for a model, checked in ONNX Runtime if `verify`, or by default if that is installed."""
    if request.opset not in OPSETS:
        raise ValueError(f"onnx.export: opset_version must be from {OPSETS[0]} to {OPSETS[-1]}, got {request.opset}")
    if any(getattr(part, "has_uninitialized_params", bool)() for part in getattr(request.model, "modules", list)()):
        raise ValueError("onnx.export: the model has lazy layers without weights. Call it once first")
    if verify is None and not (verify := importlib.util.find_spec("onnxruntime") is not None):
        warnings.warn("onnx.export: the file is not checked, since onnxruntime is not installed", stacklevel=3)
    with _traced_in_general(request) as traced:
        graph, outputs, axis_names = traced.graph, traced.outputs, _axis_names(request, traced)
        for assumption in [*graph.scope.assumptions.values()]:
            graph.truth(assumption)  # which pins a loop, if it reads a value of one turn
        assumptions = [*graph.scope.assumptions.values()]

        def program(results: dict[str, Value], is_checked: bool = True) -> ONNXProgram:
            inputs = traced.inputs | checking.by_draw(traced.draws if is_checked else ())
            return program_of(graph, inputs, results, traced.weight_names, axis_names)

        def truths(count: int) -> dict[str, Value]:
            return {"(assumptions)": checking.truths_of(graph, assumptions[:count])} if count else {}

        if verify:
            floats = [x.dtype.itemsize for x in graph.values.values() if x.is_float and x.shape]
            check = checking.Check(request.results, request.inputs, [*outputs], min(floats, default=4))
            whole = program(outputs | truths(len(assumptions)))
            loops = [*dict.fromkeys(loop.line for loop in graph.loops)]
            assumptions = check.settle(whole, lambda count: program(truths(count)), assumptions, loops)
        elif fixed := [x for x in assumptions if x.comparison == "eq" and type(x.right) is int]:
            lines = "\n  ".join(dict.fromkeys(map(checking.described, fixed)))
            warnings.warn(f"onnx.export: the file may refuse other sizes, since\n  {lines}", stacklevel=3)
        first = next(iter(outputs))
        final = outputs | {first: checking.guarded(graph, outputs[first], assumptions)}
        if verify and assumptions:
            check.at_example(program(final))
        keys = {x.name: x.keys for x in request.inputs}
        return program(final, is_checked=False).detached(request.holds_weights, keys)

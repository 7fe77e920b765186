"""From the graph to ONNX's own structures, and from those to files."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from autodiff.core import Tensor, wrap
from autodiff.kernels import get_num_threads
from autodiff.lazy import optional_module
from autodiff.onnx.axes import keyed_inputs
from autodiff.onnx.graph import Graph, Node, Value, element_type
from autodiff.onnx.loops import Body
from autodiff.onnx.sizes import key_of
from autodiff.serialization.drafts import replacing

# Protocol buffers hold 2 GiB, of which this leaves some for the nodes.
LARGEST_INSIDE = 2**31 - 2**26
# Smaller tensors stay inside the file, where shape inference can read them.
_SMALLEST_OUTSIDE = 1024
# A runtime can map a tensor that starts at a multiple of this into memory, on any system.
_ALIGNMENT = 1 << 16


class ONNXProgram:
    """An exported model. Call it as the model, or with its inputs in order or by name, to run it in ONNX Runtime."""

    def __init__(self, skeleton: onnx.ModelProto, weights: dict[str, Any], keys: Mapping[str, tuple] = {}) -> None:
        # The weights stay arrays, since together they may not fit in one protocol buffer.
        self._skeleton, self._weights = skeleton, weights
        # By an input's name, the parameter and the dicts' keys under which the model takes it.
        self._keys = keys
        self._session: Any = None

    @property
    def is_large(self) -> bool:
        """Whether the weights need a file of their own."""
        return sum(array.nbytes for array in self._weights.values()) > LARGEST_INSIDE

    @property
    def model_proto(self) -> onnx.ModelProto:
        """The model with its weights, as the `onnx` package holds one."""
        return self._with(numpy_helper.from_array(array, name) for name, array in self._weights.items())

    def detached(self, with_listed: bool, keys: Mapping[str, tuple]) -> "ONNXProgram":
        """A copy that later changes to the model leave alone, with or without the weights that are inputs too."""
        left_out = set() if with_listed else {x.name for x in self._skeleton.graph.input}
        return ONNXProgram(
            self._skeleton, {name: np.array(x) for name, x in self._weights.items() if name not in left_out}, keys
        )

    def _with(self, weights: Iterable[onnx.TensorProto]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._skeleton)
        for weight in weights:
            model.graph.initializer.append(weight)
        return model

    def _beside(self, file: IO[bytes], location: str) -> onnx.ModelProto:
        """Write the large weights to a file, and give the model that finds them there."""
        weights = []
        for name, array in self._weights.items():
            weights.append(weight := numpy_helper.from_array(array, name))
            if array.nbytes >= _SMALLEST_OUTSIDE:
                file.write(bytes(-file.tell() % (_ALIGNMENT if array.nbytes > 16 * _ALIGNMENT else 64)))
                onnx.external_data_helper.set_external_data(weight, location, file.tell(), array.nbytes)
                file.write(weight.raw_data)
                weight.ClearField("raw_data")
                weights[-1] = onnx.TensorProto.FromString(weight.SerializeToString())  # which frees the bytes
        return self._with(weights)

    def save(self, destination: str | os.PathLike | IO[bytes], *, external_data: bool | None = None) -> None:
        """Write the model. With `external_data`, or by default from 2 GiB, its weights go to `destination`.data."""
        if self.is_large and external_data is False:
            raise ValueError("onnx.export: weights of 2 GiB or more need external_data=True")
        if not isinstance(destination, str | os.PathLike):
            if self.is_large:
                raise ValueError("onnx.export: weights of 2 GiB or more need a file of their own, so pass a path")
            destination.write(self.model_proto.SerializeToString())
            return
        with replacing(destination) as file:
            if external_data or self.is_large:
                data = Path(f"{os.fspath(destination)}.data")
                with replacing(data) as weights:
                    file.write(self._beside(weights, data.name).SerializeToString())
                    file.flush()
            else:
                file.write(self.model_proto.SerializeToString())

    def optimize(self) -> None:
        """Does nothing: `export` has folded the constants, and dropped what is unused or repeated."""

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The outputs that ONNX Runtime gives for an array for each input's name."""
        if self._session is None:
            runtime = optional_module("onnxruntime", "onnx", "running an ONNX file needs ONNX Runtime")
            options = runtime.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 4, get_num_threads()
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                self.save(path := Path(folder, "model.onnx")) if self.is_large else None
                source = path if self.is_large else self.model_proto.SerializeToString()
                self._session = runtime.InferenceSession(source, options, ["CPUExecutionProvider"])
        return self._session.run(None, feeds)

    def __str__(self) -> str:
        return onnx.printer.to_text(self._skeleton)

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        given, feeds = [*keyed_inputs((args, kwargs))], {}
        names = [x.name for x in self._skeleton.graph.input if x.name not in self._weights]
        if len(given) != len(names):
            raise TypeError(f"this ONNX model takes {len(names)} tensors, {names}, but got {len(given)}")
        for keys, x in given:
            free = [name for name in names if name not in feeds]
            fitting = [name for name in free if keys == (name,)]
            fitting += [name for name in free if not keys or self._keys.get(name, ())[-len(keys) :] == keys]
            if not fitting:
                raise TypeError(f"this ONNX model has no place for {'.'.join(map(str, keys))!r} among {free}")
            feeds[fitting[0]] = as_array(x)
        return [*map(wrap, self.run(feeds))]


def as_array(x: Any) -> np.ndarray:
    """A tensor or a number as an array in C order."""
    return np.array(x.detach().numpy(force=True) if isinstance(x, Tensor) else x, order="C")


def _needed(nodes: Sequence[Node], inputs: Iterable[Value], outputs: Iterable[Value]) -> tuple[list[Node], set[int]]:
    """The nodes that the outputs depend on, in order, and the numbers of the values that they read and do not make."""
    given, wanted, needed = {x.number for x in inputs}, {x.number for x in outputs}, []
    for node in reversed(nodes):
        if made := {x.number for x in node.outputs} & wanted - given:
            wanted -= made
            wanted.update(x.number for x in node.inputs if x)
            if body := node.attributes.get("body"):
                wanted |= _needed(body.nodes, body.inputs, body.outputs)[1]
            needed.append(node)
    return needed[::-1], wanted - given


def _protos(nodes: Sequence[Node], named: Callable[[Value], str], prefix: str = "") -> list[onnx.NodeProto]:
    protos = []
    for i, (kind, sources, made, attributes, label) in enumerate(nodes):
        ends = [named(x) if x else "" for x in sources], [*map(named, made)]
        if kind == "Loop":
            attributes = {"body": _body_proto(attributes["body"], named, f"loop_{i}/")}
        protos.append(helper.make_node(kind, *ends, f"{prefix}{label or kind} ({i})", **attributes))
    return protos


def _body_proto(body: Body, outer_name: Callable[[Value], str], prefix: str) -> onnx.GraphProto:
    nodes = _needed(body.nodes, body.inputs, body.outputs)[0]
    own = {x.number for x in (*body.inputs, *(y for node in nodes for y in node.outputs))}

    def named(x: Value) -> str:
        return f"{prefix}{x.number}" if x.number in own else outer_name(x)

    def described(name: str, x: Value) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(
            name, element_type(x.dtype), [n if type(n) is int else None for n in x.shape]
        )

    # ONNX hands a flag through each turn, and wants a name of its own for each output.
    going, goes_on = (helper.make_tensor_value_info(prefix + name, onnx.TensorProto.BOOL, []) for name in ("in", "out"))
    index, *state = [described(named(x), x) for x in body.inputs]
    results = [goes_on, *(described(f"{prefix}result_{i}", x) for i, x in enumerate(body.outputs))]
    sources = zip([going.name, *map(named, body.outputs)], results, strict=True)
    copies = [helper.make_node("Identity", [source], [result.name]) for source, result in sources]
    return helper.make_graph(_protos(nodes, named, prefix) + copies, prefix, [index, going, *state], results)


def program_of(
    graph: Graph,
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    weight_names: Mapping[int, str],
    axis_names: Mapping[Any, str],
) -> ONNXProgram:
    """The part of a graph that leads to `outputs`.

    `weight_names` go by a value's number, and `axis_names` by a size's key or by (output, axis).
    """
    names = {x.number: name for name, x in inputs.items()}
    for name, x in (outputs := dict(outputs)).items():
        if x.node is None or x.number in names:
            outputs[name] = x = graph.node("Identity", x, label=name)
        names[x.number] = name
    nodes, taken, weights = _needed(graph.nodes, inputs.values(), outputs.values())[0], set(names.values()), {}

    def named(x: Value) -> str:
        if x.number not in names:
            stem = weight_names.get(x.number) or f"{x.node.kind if x.node else 'constant'}_{len(names)}"
            names[x.number] = next(name for n in itertools.count() if (name := stem + "_" * n) not in taken)
            taken.add(names[x.number])
            if x.node is None:
                weights[names[x.number]] = x
        return names[x.number]

    def described(name: str, x: Value) -> onnx.ValueInfoProto:
        lengths: Sequence[Any] = [
            axis_names.get((name, axis)) or (n if type(n) is int else axis_names.get(key_of(n), f"{name}_{axis}"))
            for axis, n in enumerate(x.shape)
        ]
        return helper.make_tensor_value_info(name, element_type(x.dtype), lengths)

    protos = _protos(nodes, named)
    listed = {name: x for name, x in weights.items() if x.array is None}
    given, results = [[described(*pair) for pair in side.items()] for side in ({**inputs, **listed}, outputs)]
    opsets = [helper.make_opsetid("", graph.opset)]
    skeleton = helper.make_model(
        helper.make_graph(protos, "main_graph", given, results),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="tapegrad",
    )
    return ONNXProgram(skeleton, {name: x.default if x.array is None else x.array for name, x in weights.items()})

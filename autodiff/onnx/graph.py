"""The ONNX graph as it is built: values with their dtypes and shapes, and the nodes that make them."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from autodiff import dtypes
from autodiff.onnx.sizes import (
    Assumption,
    Scope,
    Size,
    Unknown,
    combined,
    is_from_data,
    is_natural,
    is_size,
    key_of,
    same,
)

BOOL, INT64, FLOAT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
# Constants up to this size are copied, and shown to shape inference.
_SMALL_ELEMENTS = 64
# How many elements these give depends on their inputs' values.
_DATA_DEPENDENT = {"NonZero", "Unique", "NonMaxSuppression"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "gt": "Greater", "le": "LessOrEqual", "ge": "GreaterOrEqual"}


class NoForm(Exception):
    """ONNX cannot express this call of an op. The message, if any, says what about it."""


class Node(NamedTuple):
    kind: str
    inputs: list[Any]
    outputs: list["Value"]
    attributes: dict[str, Any]
    label: str


class Turn(NamedTuple):
    """One turn of a `Loop`."""

    loop: Any
    number: int


class Value:
    """A tensor in the graph: an input, a constant `array`, or an output of `node`. Operators add nodes."""

    __array_ufunc__ = None
    array: np.ndarray | None = None
    node: Node | None = None
    # For a weight that is an input too, what it is unless it is given.
    default: np.ndarray | None = None
    # Whether it depends on the values of the graph's inputs, and not only on their shapes.
    reads_inputs = False
    # If a node made it while a loop over a dynamic length was running, when that was.
    turn: Turn | None = None
    shape: tuple

    def __init__(self, graph: "Graph", dtype: np.dtype, shape: Sequence[Any], from_data: bool = False) -> None:
        """A length of None becomes a size of its own."""
        self.graph, self.dtype, self.number = graph, dtype, next(graph.numbers)
        self.shape = tuple(
            graph.scope.unknown("axis", (self.number, axis), None, from_data, True) if n is None else n
            for axis, n in enumerate(shape)
        )
        graph.values[self.number] = self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype not in dtypes.EXACT

    @property
    def scalar(self) -> Any:
        """The number, if this is a constant without axes, or else None."""
        return self.array.item() if self.array is not None and not self.shape else None

    def _is_made_by(self, kind: str) -> bool:
        """Whether the next node may skip the one that made this value."""
        return self.node is not None and self.node.kind == kind and self.turn == self.graph.turn

    def op(self, kind: str, *others: Any, **attributes: Any) -> Any:
        """The node `kind`, of this value and `others`. Numbers take this value's dtype."""
        return self.graph.node(kind, self, *[self.like(x) if _is_number(x) else x for x in others], **attributes)

    def like(self, x: Any) -> "Value":
        """A number, a size, an array or a value as a value of this one's dtype."""
        return self.graph.value(x, self.dtype)

    def to(self, dtype: Any) -> "Value":
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self
        if self.array is not None:
            return self.graph.constant(self.array, dtype)
        return self.op("Cast", to=element_type(dtype))

    def reshape(self, *shape: Any) -> "Value":
        """The value in another shape. One length may be None, for whatever is left."""
        if same(shape, self.shape):
            return self
        if self.array is not None and all(type(n) is int for n in shape):
            return self.graph.constant(self.array.reshape(shape))
        source = self.node.inputs[0] if self.node and self._is_made_by("Reshape") else self
        # A constant target lets runtimes fuse more. In one, 0 copies a length and -1 is what is left.
        short = [0 if is_size(n) and same(source.shape[i : i + 1], [n]) else n for i, n in enumerate(shape)]
        unknown = [n for n in short if type(n) is not int]
        may_be_empty = any(map(is_from_data, shape)) or any(same(n, 0) for n in shape)
        if len(unknown) <= 1 and not may_be_empty:
            return source.op("Reshape", [n if type(n) is int else -1 for n in short], shape=shape)
        options = {"allowzero": 1} if self.graph.opset >= 14 and not any(n is None for n in shape) else {}
        return source.op("Reshape", [-1 if n is None else n for n in shape], shape=shape, **options)

    def flat(self) -> "Value":
        return self.reshape(math.prod(self.shape))

    def permute(self, *order: int) -> "Value":
        if order == tuple(range(self.ndim)):
            return self
        if self.array is not None:
            return self.graph.constant(self.array.transpose(order))
        if self.node and self._is_made_by("Transpose"):
            return self.node.inputs[0].permute(*[self.node.attributes["perm"][i] for i in order])
        return self.op("Transpose", perm=order)

    def moved(self, source: int, destination: int) -> "Value":
        """The value with one axis moved."""
        order = list(range(self.ndim))
        order.insert(destination % self.ndim, order.pop(source))
        return self.permute(*order)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op("Unsqueeze", axes=axes) if axes else self

    def expand(self, *shape: Any) -> "Value":
        if same(shape, self.shape):
            return self
        had = (1,) * (len(shape) - self.ndim) + self.shape
        return self.op("Expand", [1 if same(n, m) else n for n, m in zip(shape, had, strict=True)], shape=shape)

    def slice(self, axis: int, start: Any = None, stop: Any = None, step: int = 1) -> "Value":
        """Python's slice along one axis."""
        shape, end = list(self.shape), np.iinfo(np.int64).max
        if start is None and stop is None and step == 1:
            return self
        if not any(map(is_size, (shape[axis], start, stop))):
            shape[axis] = len(range(shape[axis])[start:stop:step])
        elif step == 1 and all(n is None or is_natural(n) or type(n) is int for n in (start, stop)):
            shape[axis] = _length_between(start, stop, shape[axis])
        elif not (start is None and stop is None and step == -1):
            shape[axis] = None
        first, last = (0, end) if step > 0 else (end, -end)
        bounds = [first if start is None else start], [last if stop is None else stop]
        from_data = any(map(is_from_data, (start, stop)))
        return self.op("Slice", *bounds, [axis], [step], shape=shape, from_data=from_data)

    def at(self, axis: int, index: Any) -> "Value":
        """The slices that an int, a size or a value of indices names."""
        return self.op("Gather", self.graph.value(index, INT64), axis=axis)

    def reduce(self, kind: str, axes: Sequence[int], keepdim: bool = False) -> "Value":
        return self.op(f"Reduce{kind}", axes=[i % self.ndim for i in axes], keepdims=int(keepdim)) if axes else self

    def compare(self, kind: str, other: Any) -> "Value":
        """The comparison that `operator` calls `kind`."""
        if kind == "ne":
            return ~self.compare("eq", other)
        if self.dtype == BOOL and kind != "eq":
            return self.to(INT64).compare(kind, other)
        if self.graph.opset < 12 and kind in ("le", "ge"):
            return self.compare(f"{kind[0]}t", other) | self.compare("eq", other)
        return self.op(_COMPARISONS[kind], self.like(other))

    def __neg__(self) -> "Value":
        return self.op("Neg")

    def __abs__(self) -> "Value":
        return self if self.dtype == BOOL else self.op("Abs")

    def __invert__(self) -> "Value":
        return self.op("Not" if self.dtype == BOOL else "BitwiseNot")

    __hash__ = object.__hash__
    __add__: Any
    __radd__: Any
    __sub__: Any
    __rsub__: Any
    __mul__: Any
    __rmul__: Any
    __truediv__: Any
    __rtruediv__: Any
    __and__: Any
    __or__: Any
    __xor__: Any
    __lt__: Any
    __le__: Any
    __gt__: Any
    __ge__: Any
    __eq__: Any
    __ne__: Any


def _define_operator(name: str, kind: str, for_bools: str, neutral: int | None = None) -> None:
    def apply(x: Value, y: Value) -> Value:
        return x if neutral is not None and y.scalar == neutral else x.op(for_bools if x.dtype == BOOL else kind, y)

    setattr(Value, f"__{name}__", lambda x, y: apply(x, x.like(y)))
    setattr(Value, f"__r{name}__", lambda x, y: apply(x.like(y), x))


_define_operator("add", "Add", "Or", 0)
_define_operator("sub", "Sub", "Xor", 0)
_define_operator("mul", "Mul", "And", 1)
_define_operator("truediv", "Div", "Div", 1)
for _kind in ("And", "Or", "Xor"):
    _define_operator(_kind.lower(), f"Bitwise{_kind}", _kind)
for _kind in (*_COMPARISONS, "ne"):
    setattr(Value, f"__{_kind}__", lambda x, y, kind=_kind: x.compare(kind, y))


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float | np.generic)


def _length_between(start: Any, stop: Any, length: Any) -> Any:
    """The length of a slice, where a bound that is a size is not negative."""
    first, last = (
        default if n is None else combined("min", n, length) if is_natural(n) else combined("max", n + length, 0)
        for n, default in ((start, 0), (stop, length))
    )
    return combined("max", last - first, 0)


def _bits_are_equal(x: np.ndarray, y: np.ndarray) -> bool:
    bits = f"u{x.itemsize}" if x.itemsize <= 8 else f"V{x.itemsize}"
    return np.array_equal(x.view(bits), y.view(bits))


def element_type(dtype: np.dtype) -> int:
    """ONNX's number for a dtype."""
    if dtype in dtypes.COMPLEX:
        raise NoForm("on complex numbers")
    return helper.np_dtype_to_tensor_dtype(dtype)


def where(condition: Value, x: Any, y: Any, dtype: Any = None) -> Value:
    """`x` where the condition holds, and else `y`. If both are numbers, they need a `dtype`."""
    dtype = next((z.dtype for z in (x, y) if type(z) is Value), dtype)
    x, y = (condition.graph.value(z, dtype) for z in (x, y))
    if x.dtype == BOOL:  # ONNX Runtime has no Where for these
        return (condition & x) | (~condition & y)
    if x.dtype in dtypes.INTEGER and x.dtype.itemsize < 4:
        return where(condition, x.to(INT64), y.to(INT64)).to(dtype)
    return condition.op("Where", x, y)


def remainder(x: Value, y: Any) -> Value:
    """Python's `%`."""
    if not x.is_float:
        return x.op("Mod", y)
    rest = x.op("Mod", y, fmod=1)
    return where((rest != 0) & ((rest < 0) ^ (x.like(y) < 0)), rest + y, rest)


def floor_divide(x: Value, y: Any) -> Value:
    """Python's `//`."""
    quotient = (x - remainder(x, y)) / y
    return quotient.op("Round") if x.is_float else quotient


def concatenate(values: Sequence[Value], axis: int) -> Value:
    """Values joined along an axis."""
    if len(values) == 1:
        return values[0]
    shape = [next((n for n in lengths if type(n) is int), lengths[0]) for lengths in zip(*(x.shape for x in values))]  # noqa: B905
    shape[axis] = sum(x.shape[axis] for x in values)
    return values[0].op("Concat", *values[1:], axis=axis, shape=shape)


# How the graph computes each kind of `Unknown` from its operands.
_ARITHMETIC: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv")},
    **{name: operator.methodcaller("op", name.title()) for name in ("floor", "ceil", "round")},
    "floordiv": floor_divide,
    "mod": remainder,
    "pow": lambda x, y: x.op("Pow", y),
    # ONNX Runtime's Min and Max compare only the low halves of some 64-bit integers.
    "min": lambda x, y: where(x < y, x, y),
    "max": lambda x, y: where(x > y, x, y),
}


class Graph:
    """Makes values. A node that repeats an earlier one is not added again."""

    def __init__(self, opset: int) -> None:
        self.opset, self.scope, self.numbers = opset, Scope(), itertools.count()
        self.values: dict[int, Value] = {}
        self.nodes: list[Node] = []
        self.loops: list[Any] = []
        self.turn: Turn | None = None
        self._known: dict[Any, Any] = {}

    def constant(self, data: Any, dtype: Any = None) -> Value:
        """A constant, which is an earlier one if that is equal. A large array is not copied."""
        with np.errstate(all="ignore"):
            array = np.asarray(data) if dtype is None else np.asarray(data).astype(dtype, copy=False)
        sample = array.flat[:: max(array.size // _SMALL_ELEMENTS, 1)]
        alike = self._known.setdefault((array.dtype, array.shape, sample.tobytes()), [])
        for value in alike:
            if sample.size == array.size or _bits_are_equal(value.array, array):
                return value
        alike.append(value := Value(self, array.dtype, array.shape))
        value.array = array.copy() if array.size <= _SMALL_ELEMENTS else array
        return value

    def value(self, x: Any, dtype: Any) -> Value:
        """A value, a size, a number or an array as a value of `dtype`."""
        if type(x) is Value:
            return x.to(dtype)
        return self._computed(x).to(dtype) if is_size(x) else self.constant(x, dtype)

    def vector(self, numbers: Sequence[Any]) -> Value:
        """Ints and sizes as an int64 vector."""
        parts = []
        for is_known, group in itertools.groupby(numbers, lambda n: not is_size(n)):
            run = list(group)
            parts += [self.constant(run, INT64)] if is_known else [self.value(n, INT64).unsqueeze(0) for n in run]
        return concatenate(parts, 0) if parts else self.constant([], INT64)

    def arange(self, length: Any) -> Value:
        """0, 1, ... as an int64 vector."""
        return self.constant(0, INT64).op("Range", length, 1, shape=[length])

    def item(self, value: Value, position: int, example: Any) -> Size:
        """One element of a value, as a size."""
        number = example if isinstance(example, float) else int(example)
        return self.scope.unknown("item", (value.number, position), number, value.reads_inputs, False)

    def truth(self, assumption: Assumption) -> Value:
        """Whether an assumption holds, as a value of shape (1,)."""
        comparison, left, right, *_ = assumption
        dtype = FLOAT64 if isinstance(left, float) or isinstance(right, float) else INT64
        return self.value(left, dtype).compare(comparison, right).unsqueeze(0)

    def counter(self, loop: Any, number: int) -> Size:
        """The number of a loop's current turn, as a size."""
        size = self.scope.unknown("turn", (loop, number), number, False, True)
        self._known[size.unknowns[0]] = self.constant(number, INT64).op("Identity", label=f"loop {len(self.loops)}")
        return size

    def current(self, x: Any) -> Any:
        """A value as a new node is to read it, which matters for one that was made in a loop."""
        return x.turn.loop.afterwards(x) if x and x.turn and x.turn.loop.is_over else x

    def _computed(self, size: Size) -> Value:
        terms = []
        for factors, count in size.terms.items():
            values = [*map(self._unknown, factors)] or [self.constant(1, INT64)]
            terms.append(functools.reduce(operator.mul, values) * count)
        return functools.reduce(operator.add, terms)

    def _unknown(self, x: Unknown) -> Value:
        if x not in self._known:
            dtype = FLOAT64 if type(x.example) is float else INT64
            if x.kind == "axis":
                found = self.values[x.operands[0]].op("Shape").at(0, x.operands[1])
            elif x.kind == "item":
                found = self.values[x.operands[0]].flat().at(0, x.operands[1])
            else:
                inner = FLOAT64 if any(isinstance(n, float) for n in x.operands) else dtype
                found = _ARITHMETIC[x.kind](*[self.value(n, inner) for n in x.operands])
            self._known[x] = found.to(dtype)
        return self._known[x]

    def node(
        self,
        kind: str,
        *given: Any,
        outputs: int = 1,
        shape: Sequence[Any] | None = None,
        from_data: bool = False,
        label: str = "",
        **attributes: Any,
    ) -> Any:
        """Add a node, and give its output, or a list of several. An input may be None, or a list of ints and sizes.

        ONNX infers the outputs' shapes, unless `shape` gives theirs. `axes` is an input in the opsets that want one.
        """
        schema = _schema(kind, self.opset)
        if "axes" in attributes and "axes" not in schema.attributes:
            given = (*given, list(attributes.pop("axes")))
        if missing := attributes.keys() - schema.attributes.keys():
            raise NoForm(f"in opset {self.opset}, whose {kind} has no {missing.pop()}: pass a higher opset_version")
        inputs = [self.current(self.vector(x) if isinstance(x, list) else x) for x in given]
        while inputs[-1] is None:  # ONNX Runtime fuses no batch norm with a convolution whose bias is blank
            inputs.pop()
        key = (kind, outputs, label, repr(attributes), *[x and x.number for x in inputs])
        if key not in self._known:
            from_data = (
                from_data or kind in _DATA_DEPENDENT or any(is_from_data(n) for x in inputs if x for n in x.shape)
            )
            types = self._inferred(schema, inputs, outputs, attributes)
            made = [Value(self, dtype, found if shape is None else shape, from_data) for dtype, found in types]
            self.nodes.append(Node(kind, inputs, made, attributes, label))
            for value in made:
                value.node, value.turn = self.nodes[-1], self.turn
                value.reads_inputs = any(
                    any(map(is_from_data, x.shape)) if kind == "Shape" else x.reads_inputs for x in inputs if x
                )
            self._known[key] = made
        return self._known[key][0] if outputs == 1 else self._known[key]

    def _inferred(self, schema: Any, inputs: list, count: int, attributes: dict) -> list[tuple[np.dtype, list]]:
        """The dtype and the shape of each output, with None for a length that ONNX cannot tell."""
        names, types, data = [f"x{i}" if x else "" for i, x in enumerate(inputs)], {}, {}
        sizes: dict[Any, Any] = {}
        for name, x in zip(names, inputs, strict=True):
            if x:
                lengths = [n if type(n) is int else str(hash(key_of(n))) for n in x.shape]
                sizes |= dict(zip(lengths, x.shape, strict=True))
                types[name] = helper.make_tensor_type_proto(element_type(x.dtype), lengths)
                if x.array is not None and x.array.size <= _SMALL_ELEMENTS:
                    data[name] = numpy_helper.from_array(x.array)
        node = helper.make_node(schema.name, names, [f"y{i}" for i in range(count)], **attributes)
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema, node, types | {"": onnx.TypeProto()}, data, opset_imports=[helper.make_opsetid("", self.opset)]
            )
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise NoForm(f"that opset {self.opset} allows ({schema.name}: {error})") from None
        return [
            (
                helper.tensor_dtype_to_np_dtype(tensor.elem_type),
                [n.dim_value if n.HasField("dim_value") else sizes.get(n.dim_param) for n in tensor.shape.dim],
            )
            for tensor in (found[name].tensor_type for name in node.output)
        ]


@functools.cache
def _schema(kind: str, opset: int) -> Any:
    if not onnx.defs.has(kind, opset):
        raise NoForm(f"in opset {opset}, which has no {kind}: pass a higher opset_version")
    return onnx.defs.get_schema(kind, opset)

"""The handler that adds each op to the graph as the model runs on the example.

Values belong to storages. A view's value follows from its storage's by its recipe, so a write gives the storage a new
value, and every alias sees it.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import Op, Tensor, refresh, storage_of, wrap
from autodiff.core.storage import steps_of
from autodiff.onnx.forms import FORMS, formula_form, written
from autodiff.onnx.graph import Graph, NoForm, Value
from autodiff.onnx.sizes import Size, example_of, has_sizes, is_from_data, is_size, same
from autodiff.ops.effects import Inlining

# These array ops check values or move them in memory.
_HARMLESS = {"a check", "checking indices", "reorder"}
# An op on constants is done now, unless that would add more elements than this to the file.
_FOLDED_GROWTH = 1 << 12


class Tracer(Inlining):
    """Knows the value in `graph` of each tensor that the model has met."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.refuse = graph, graph.scope.refuse
        # While paused, ops only run. While not `symbolic`, they are added, but shapes are the example's.
        self.is_paused, self.is_symbolic = False, True
        # By an op's name, the options that its form gets in place of those that the op ran with.
        self.meanings: dict[str, dict] = {}
        # The random numbers that the model has drawn, in order.
        self.draws: list[Value] = []
        # These tables go by id. They hold their objects, so that no id is used again.
        self._storages: dict[int, tuple[Any, Value]] = {}
        self._arrays: dict[int, tuple[Any, Tensor]] = {}
        self._options: dict[int, tuple[dict, dict]] = {}
        self._views: dict[tuple[int, int], tuple[Any, Value]] = {}
        # The constants that lie in each storage, whose memory a write would change.
        self._borrowed: dict[int, list[Value]] = {}

    @contextlib.contextmanager
    def changed(self, **fields: Any) -> Iterator[None]:
        """A block in which attributes have other values."""
        before = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        try:
            yield
        finally:
            vars(self).update(before)

    def paused(self) -> contextlib.AbstractContextManager:
        """A block in which ops run as they do outside the export."""
        return self.changed(is_paused=True, is_symbolic=False)

    def bind(self, tensor: Tensor, value: Value) -> Tensor:
        """Make `value` that of a tensor that is no view, and return the tensor."""
        self._storages[id(storage_of(tensor))] = tensor._storage, self._fitted(value, tensor._array)
        if value.array is None:
            self._arrays[id(kernels.owner(tensor._array))] = tensor._array, tensor
        return tensor

    def weight(self, tensor: Tensor, is_fixed: bool) -> Value:
        """The value of a model's parameter or buffer. Unless it `is_fixed`, whoever runs the file may replace it."""
        if is_fixed or tensor._recipe is not None or self.is_traced(tensor):
            return self.value_of(tensor)
        value = Value(self.graph, tensor._array.dtype, tensor._array.shape)
        value.default, value.reads_inputs = kernels.to_host(tensor._array), True
        return self.value_of(self.bind(tensor, value))

    def _fitted(self, value: Value, array: Any) -> Value:
        """Learn the example's lengths from an array, and make sure that the value stands for it."""
        for axis, length in enumerate(array.shape[: value.ndim]):
            n = value.shape[axis]
            if is_size(n) and n.example is None:
                is_one = same(n, Size(n.scope, {(n.unknowns[0],): 1}))
                own = n if is_one else n.scope.unknown("axis", (value.number, axis), None, is_from_data(n), True)
                own.unknowns[0].example = length
                value.shape = (*value.shape[:axis], own, *value.shape[axis + 1 :])
        if example_of(value.shape) != array.shape:
            raise NoForm(f"for this case: it would give the shape {value.shape} and not {array.shape}")
        return value.to(array.dtype)

    def is_traced(self, tensor: Any) -> bool:
        """Whether this is a tensor whose values the file computes."""
        if not isinstance(tensor, Tensor):
            return False
        tensor = tensor._innermost()
        known = self._storages.get(id(tensor._storage))
        if known is None:
            return id(kernels.owner(tensor._array)) in self._arrays
        return known[1].array is None or (tensor._recipe is not None and self.value_of(tensor).array is None)

    def shape_of(self, tensor: Tensor) -> tuple:
        """A tensor's shape, with a size for each length that may vary."""
        return self.value_of(tensor).shape if tensor._trace is None and self.is_traced(tensor) else tensor._array.shape

    def value_of(self, tensor: Tensor) -> Value:
        """A tensor's value as it is now. One that is new to the trace is a constant."""
        refresh(tensor)
        return self._viewed(self._root(tensor), tensor._recipe, tensor._storage)

    def _root(self, tensor: Tensor) -> Value:
        storage = storage_of(tensor)
        if id(storage) not in self._storages:
            array, twin = self._arrays.get(id(kernels.owner(storage.array)), (None, None))
            if twin is None:
                value = self._constant(storage.array, storage)
            elif array is storage.array:  # as a `Function` makes of what its forward returns
                value = self.value_of(twin)
            else:
                raise self.refuse("a tensor shares the memory of another by a way that the export cannot follow")
            self._storages[id(storage)] = storage, value
        return self._storages[id(storage)][1]

    def _constant(self, array: Any, storage: Any) -> Value:
        value = self.graph.constant(kernels.to_host(array))
        self._borrowed.setdefault(id(storage), []).append(value)
        return value

    def _viewed(self, root: Value, recipe: Any, storage: Any) -> Value:
        if recipe is None:
            return root
        if (key := (root.number, id(recipe))) not in self._views:
            earlier, op, params = recipe
            source, options = self._viewed(root, earlier, storage), self._options_of(params)
            view = None if source.array is None or has_sizes(options) else op.forward(source.array, **params)
            if view is not None and _may_fold(op, [source], [view]):
                self._views[key] = recipe, self._constant(view, storage)
            else:
                with self.translating(op.name):
                    self._views[key] = recipe, _form_of(op)(source, **options)
        return self._views[key][1]

    def _options_of(self, params: dict) -> dict:
        return self._options.get(id(params), (None, params))[1]

    @contextlib.contextmanager
    def translating(self, name: str) -> Iterator[None]:
        """A block in which `NoForm` becomes an error that names the op and the user's line."""
        try:
            yield
        except NoForm as error:
            raise self.refuse(f"{name} has no ONNX form {error}".strip()) from None

    def apply(self, op: Any, inputs: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        plain = example_of(params)
        if self.is_paused:
            return proceed(op, inputs, plain)
        if op.made_of_ops:
            return proceed(op, inputs, params)
        options = params | self.meanings.get(op.name, {})
        values = [self.value_of(x) if isinstance(x, Tensor) else x for x in inputs]
        values = [self.graph.constant(x) if isinstance(x, np.ndarray | np.generic) else x for x in values]
        is_constant = not has_sizes(options) and all(x is None or x.array is not None for x in values)
        if op.writes:
            return self._write(op, inputs, values, is_constant, proceed)
        with self.paused():
            result = proceed(op, inputs, plain)
        results = [x for x in (result if type(result) is tuple else [result]) if x is not None]
        if op.view and result._storage is inputs[0]._storage:
            self._options[id(plain)] = plain, options
            with self.translating(op.name):
                self._fitted(self.value_of(result), result._array)
            return result
        if is_constant and _may_fold(op, values, [x._array for x in results]):
            return result
        with self.translating(op.name):
            try:
                found = _form_of(op)(*values, **options)
                found = [x for x in (found if type(found) is tuple else [found]) if x is not None]
                for tensor, value in zip(results, found, strict=True):
                    self.bind(tensor, value)
                return result
            except NoForm:
                if getattr(op, "composite", None) is None:
                    raise
        with self.changed(is_symbolic=True, meanings={}):
            return op.composite(*inputs, **params)

    def _write(self, op: Op, inputs: Sequence[Any], values: list, is_constant: bool, proceed: Callable) -> Any:
        target = inputs[0]
        root, storage = self._root(target), storage_of(target)
        for value in self._borrowed.pop(id(storage), ()):
            value.array = np.array(value.array)
        with self.paused():
            result = proceed(op, inputs, {})
        if is_constant and root.array is not None:
            new = self.graph.constant(np.array(kernels.to_host(storage.array)))
        else:
            sources, recipe = [], target._recipe
            while recipe is not None:
                sources.append(self._viewed(root, recipe := recipe[0], storage))
            steps = [(view.name, self._options_of(params)) for view, params in steps_of(target._recipe) or ()]
            with self.translating(op.name):
                new = written(values[0], values[1], values[2:], list(zip(sources, steps[::-1], strict=True)))
            self._arrays[id(kernels.owner(storage.array))] = storage.array, _whole(target)
        self._storages[id(storage)] = storage, new
        return result

    def compute(self, op: Op, arrays: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        is_unseen = not self.is_paused and op.name not in _HARMLESS
        if is_unseen and any(x is not None and id(kernels.owner(x)) in self._arrays for x in arrays):
            raise self.refuse(f"{op.name} has no ONNX form")
        return proceed(op, arrays, params)

    def backward(self, sweep: Any, proceed: Callable[[Any], None]) -> None:
        raise self.refuse("a backward pass has no ONNX form", "Forward mode, as in jvp, has one")

    def on_values(self, tensor: Tensor, asker: str) -> None:
        if not self.is_paused and asker != "repr" and self.is_traced(tensor):
            raise self.refuse(
                f"{asker} has no ONNX form, as it reads a tensor's values in Python",
                "The file would hold the example's values for every input",
            )


def _whole(view: Tensor) -> Tensor:
    """A tensor for all of a view's storage."""
    whole = wrap(storage_of(view).array)
    whole._storage = view._storage
    return whole


def _has_form(op: Any) -> bool:
    return op.elementwise or (op.built_in and op.name in FORMS)


def _form_of(op: Any) -> Callable[..., Any]:
    if not _has_form(op):
        raise NoForm
    return FORMS[op.name] if op.built_in and op.name in FORMS else formula_form(op)


def _may_fold(op: Op, values: Sequence[Value | None], results: Sequence[Any]) -> bool:
    """Whether the results of an op on constants should be stored, and not computed by the file."""
    growth = sum(x.size for x in results) - sum(math.prod(x.shape) for x in values if x is not None)
    return growth <= _FOLDED_GROWTH or op.name not in ("expand", "repeated")

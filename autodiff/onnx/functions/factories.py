"""Reading a tensor's sizes and numbers, and making tensors of them."""

import math
from collections.abc import Callable
from typing import Any

from autodiff import dtypes
from autodiff.core import Tensor
from autodiff.onnx.functions.table import as_lengths, as_numbers, made, takes
from autodiff.onnx.graph import BOOL, FLOAT64, INT64
from autodiff.onnx.sizes import combined, example_of, has_sizes, is_size, pinned, same
from autodiff.onnx.tracer import Tracer
from autodiff.ops.tensors.properties import size_of
from autodiff.trees import leaves

DRAWS = ("rand", "randn", "rand_like", "randn_like")


@takes("size")
def _size(tracer: Tracer, plain: Callable, x: Tensor, dim: int | None = None) -> Any:
    return NotImplemented if not has_sizes(x.shape) else size_of(tuple(x.shape)) if dim is None else x.shape[dim]


@takes("numel")
def _numel(tracer: Tracer, plain: Callable, input: Tensor) -> Any:
    return math.prod(input.shape)


@takes("__len__")
def _len(tracer: Tracer, plain: Callable, x: Tensor) -> Any:
    return pinned(x.shape[0]) if x.ndim else NotImplemented


@takes("item", "tolist")
def _items(tracer: Tracer, plain: Callable, x: Tensor) -> Any:
    if not tracer.is_traced(x) or x._trace is not None:
        return NotImplemented
    value = tracer.value_of(x)
    with tracer.paused():
        found = plain(x)
    pinned(value.shape)
    sizes = [tracer.graph.item(value, i, n) for i, n in enumerate(leaves(found))]
    numbers = iter([bool(size) for size in sizes] if value.dtype == BOOL else sizes)

    def nested(part: Any) -> Any:
        return [*map(nested, part)] if isinstance(part, list) else next(numbers)

    return nested(found)


@takes("__bool__", "__int__", "__float__")
def _converted(tracer: Tracer, plain: Callable, x: Tensor) -> Any:
    if not tracer.is_traced(x) or x._trace is not None or math.prod(x._array.shape) != 1:
        return NotImplemented
    return {"__bool__": bool, "__int__": int, "__float__": float}[plain.__name__](x.item())


@takes("zeros", "ones")
def _filled(tracer: Tracer, plain: Callable, *lengths: Any, size: Any = None, **options: Any) -> Any:
    if not has_sizes(shape := as_lengths(lengths, size)):
        return NotImplemented
    number = tracer.graph.constant(plain.__name__ == "ones", dtypes.as_dtype(options.get("dtype")))
    return made(tracer, number.expand(*shape), plain, shape, **options)


@takes(*DRAWS)
def _draw(tracer: Tracer, plain: Callable, *args: Any, **options: Any) -> Any:
    is_like = plain.__name__.endswith("_like")
    shape = (args[0] if args else options["input"]).shape if is_like else as_lengths(args, options.get("size"))
    with tracer.paused():
        result = plain(*example_of(args), **example_of(options))
    kind = "RandomNormalLike" if "randn" in plain.__name__ else "RandomUniformLike"
    # A label of its own keeps it from being taken for an earlier draw.
    value = tracer.graph.constant(0, result._array.dtype).expand(*shape).op(kind, label=f"draw {len(tracer.draws)}")
    value.reads_inputs = True
    tracer.draws.append(value)
    return tracer.bind(result, value)


@takes("zeros_like", "ones_like", "empty_like", "full_like")
def _filled_like(tracer: Tracer, plain: Callable, input: Any, fill_value: Any = None, **options: Any) -> Any:
    if not isinstance(input, Tensor) or not has_sizes((input.shape, as_numbers(fill_value))):
        return NotImplemented
    number = plain.__name__ == "ones_like" if fill_value is None else as_numbers(fill_value)
    with tracer.paused():
        result = plain(input, *([] if fill_value is None else [example_of(number)]), **options)
    return tracer.bind(result, tracer.graph.value(number, result._array.dtype).expand(*input.shape))


@takes("full")
def _full(tracer: Tracer, plain: Callable, size: Any, fill_value: Any, **options: Any) -> Any:
    shape, number = as_lengths((size,)), as_numbers(fill_value)
    if not has_sizes((shape, number)):
        return NotImplemented
    with tracer.paused():
        result = plain(example_of(shape), example_of(fill_value), **options)
    return tracer.bind(result, tracer.graph.value(number, result._array.dtype).expand(*shape))


@takes("arange")
def _arange(tracer: Tracer, plain: Callable, start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Any:
    start, end, step = bounds = as_numbers((0, start, step) if end is None else (start, end, step))
    if not has_sizes(bounds):
        return NotImplemented
    is_whole = all(isinstance(n, int) for n in bounds)
    count = end - start if is_whole and same(step, 1) else math.ceil((end - start) / step)
    steps = tracer.graph.arange(count).to(INT64 if is_whole else FLOAT64)
    return made(tracer, steps * step + start, plain, *bounds, **options)


@takes("linspace")
def _linspace(tracer: Tracer, plain: Callable, start: Any, end: Any, steps: Any, **options: Any) -> Any:
    start, end, steps = bounds = as_numbers((start, end, steps))
    if not has_sizes(bounds):
        return NotImplemented
    value = tracer.graph.arange(steps).to(FLOAT64) * ((end - start) / combined("max", steps - 1, 1)) + start
    return made(tracer, value, plain, *bounds, **options)


@takes("eye")
def _eye(tracer: Tracer, plain: Callable, n: Any, m: Any = None, **options: Any) -> Any:
    if not has_sizes((n, m)):
        return NotImplemented
    rows, columns = (tracer.graph.arange(length) for length in (n, n if m is None else m))
    return made(tracer, rows.unsqueeze(1) == columns, plain, n, m, **options)


@takes("tensor", "as_tensor")
def _tensor(tracer: Tracer, plain: Callable, data: Any, *args: Any, **options: Any) -> Any:
    if isinstance(data, Tensor):
        if plain.__name__ == "as_tensor" or not tracer.is_traced(data):
            return NotImplemented
        return made(tracer, tracer.value_of(data), plain, data.detach(), *args, **options)
    items = leaves(data)
    if not any(is_size(x) or tracer.is_traced(x) for x in items):
        return NotImplemented
    with tracer.paused():
        result = plain(example_of(data), *args, **options)
    graph, dtype = tracer.graph, result._array.dtype
    parts = [graph.value(tracer.value_of(x) if isinstance(x, Tensor) else x, dtype).flat() for x in items]
    return tracer.bind(result, parts[0].op("Concat", *parts[1:], axis=0).reshape(*result._array.shape))

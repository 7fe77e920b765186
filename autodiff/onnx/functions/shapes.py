"""Reshaping, repeating, padding and splitting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from autodiff.core import Tensor, as_operand
from autodiff.onnx.builtin_names import Counted
from autodiff.onnx.forms.indexing import padded
from autodiff.onnx.functions.table import as_lengths, as_numbers, made, meaning, takes
from autodiff.onnx.sizes import example_of, has_sizes, is_size, pinned, same
from autodiff.onnx.tracer import Tracer
from autodiff.ops.shape.views import along
from autodiff.ops.tensors.creation import arange
from autodiff.trees import leaves


def _reshaped(tracer: Tracer, plain: Callable, x: Tensor, shape: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    return meaning(tracer, {"reshape": {"shape": tuple(shape), "is_exact": True}}, plain, x, *args, **kwargs)


@takes("reshape", "view")
def _reshape(tracer: Tracer, plain: Callable, input: Any, *given: Any, shape: Any = None, size: Any = None) -> Any:
    wanted, x = as_lengths(given, shape, size), as_operand(input)
    if not all(isinstance(n, int) for n in wanted):
        return NotImplemented
    known = math.prod(n for n in wanted if not same(n, -1))
    rest = math.prod(x.shape) // known if example_of(known) else -1
    return _reshaped(tracer, plain, x, [rest if same(n, -1) else n for n in wanted], wanted)


@takes("unsqueeze")
def _unsqueeze(tracer: Tracer, plain: Callable, input: Any, dim: int) -> Any:
    shape, at = (x := as_operand(input)).shape, dim % (x.ndim + 1)
    return _reshaped(tracer, plain, x, (*shape[:at], 1, *shape[at:]), dim)


@takes("squeeze")
def _squeeze(tracer: Tracer, plain: Callable, input: Any, dim: Any = None, *more: int) -> Any:
    x = as_operand(input)
    named = range(x.ndim) if dim is None else [i % (x.ndim or 1) for i in leaves((dim, more))]
    return _reshaped(tracer, plain, x, [n for i, n in enumerate(x.shape) if i not in named or n != 1], dim, *more)


@takes("expand")
def _expand(tracer: Tracer, plain: Callable, x: Tensor, *given: Any, size: Any = None) -> Any:
    wanted = as_lengths(given, size)
    had = ((1,) * len(wanted) + tuple(x.shape))[-len(wanted) or len(x.shape) :]
    # A length that repeats nothing for the example is the tensor's own.
    shape = tuple(m if same(n, -1) or (type(m) is int and m != 1) else n for m, n in zip(had, wanted, strict=True))
    return meaning(tracer, {"expand": {"shape": shape, "is_exact": True}}, plain, x, wanted)


@takes("repeat")
def _repeat(tracer: Tracer, plain: Callable, x: Tensor, *given: Any, repeats: Any = None) -> Any:
    counts = as_lengths(given, repeats)
    if len(counts) < x.ndim or not has_sizes((counts, x.shape)):
        return NotImplemented
    value = tracer.value_of(x).unsqueeze(*range(len(counts) - x.ndim))
    shape = [n * count for n, count in zip(value.shape, counts, strict=True)]
    return made(tracer, value.op("Tile", list(counts), shape=shape), plain, x, counts)


@takes("repeat_interleave")
def _repeat_interleave(
    tracer: Tracer, plain: Callable, input: Tensor, repeats: Any = None, dim: int | None = None, **options: Any
) -> Any:
    if not is_size(repeats) and not tracer.is_traced(repeats):
        return NotImplemented
    x, dim = (input.flatten(), 0) if dim is None else (input, dim)
    if is_size(repeats):
        return x.index_select(dim, arange(x.shape[dim] * repeats) // repeats)
    ends = repeats.reshape(-1).expand(x.shape[dim]).cumsum(0)
    return x.index_select(dim, (arange(ends[-1])[:, None] >= ends).sum(1))


@takes("pad")
def _pad(tracer: Tracer, plain: Callable, input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if not has_sizes(given := as_lengths((pad,))):
        return NotImplemented
    widths = list(zip(given[::2], given[1::2], strict=False))[::-1]
    found = padded(tracer.value_of(input), widths=widths, value=as_numbers(value) or 0, mode=mode)
    return made(tracer, found, plain, input, given, mode, value)


@takes("roll")
def _roll(tracer: Tracer, plain: Callable, input: Tensor, shifts: Any, dims: Any = None) -> Any:
    if dims is None or not has_sizes(shifts):
        return NotImplemented
    totals = [0] * input.ndim
    for shift, dim in zip(leaves(shifts), leaves(dims), strict=True):
        totals[dim] += shift
    return meaning(tracer, {"roll": {"shifts": tuple(totals)}}, plain, input, shifts, dims)


@takes("tril", "triu")
def _triangle(tracer: Tracer, plain: Callable, input: Tensor, diagonal: Any = 0) -> Any:
    if input.ndim < 2 or not has_sizes((input.shape[-2:], diagonal)):
        return NotImplemented
    above = arange(input.shape[-1], device=input.device) - arange(input.shape[-2], device=input.device)[:, None]
    return input.masked_fill(above > diagonal if plain.__name__ == "tril" else above < diagonal, False)


@takes("split")
def _split(tracer: Tracer, plain: Callable, tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> Any:
    cuts, total = as_numbers(split_size_or_sections), tensor.shape[dim]
    if not has_sizes((cuts, total)):
        return NotImplemented
    if same(cuts, 1):
        return Counted(total, lambda i: tensor[along(dim, slice(i, i + 1))])
    with tracer.paused():
        count = len(plain(tensor, example_of(cuts), dim))
    if not isinstance(cuts, list):
        pinned(-(-total // cuts))
        cuts = [cuts] * count
    starts = [sum(cuts[:i]) for i in range(count)]
    return tuple(tensor[along(dim, slice(*ends))] for ends in zip(starts, [*starts[1:], None], strict=True))


@takes("cat", "stack")
def _join(tracer: Tracer, plain: Callable, tensors: Any, dim: int = 0) -> Any:
    return plain([*iter(tensors)], dim) if isinstance(tensors, Counted) else NotImplemented


@takes("narrow")
def _narrow(tracer: Tracer, plain: Callable, input: Tensor, dim: int, start: Any, length: Any) -> Any:
    start, length = as_numbers((start, length))
    if not has_sizes((start, length, input.shape[dim])):
        return NotImplemented
    first = start + input.shape[dim] if example_of(start) < 0 else start
    return input[along(dim, slice(first, first + length))]


@takes("unbind")
def _unbind(tracer: Tracer, plain: Callable, input: Tensor, dim: int = 0) -> Any:
    if not input.ndim or not is_size(length := input.shape[dim]):
        return NotImplemented
    return Counted(length, lambda i: input[along(dim, i)])

"""Running a function of one sample on a whole batch at once: `vmap`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from autodiff import marks
from autodiff.core import Level, Primitive, Tensor, Trace, each_output, mode, using, with_history
from autodiff.core.tensor import traced
from autodiff.ops.aliasing import release_captured
from autodiff.ops.index.writes import write
from autodiff.ops.shape.joining import cat, stack
from autodiff.ops.shape.view_primitives import batch_all, with_rank
from autodiff.random import get_rng_state, set_rng_state
from autodiff.transforms.boundary import as_argument, is_numeric, like_inputs, to_tensor
from autodiff.trees.parameters import leaves, paired, refill

__all__ = ["vmap"]


class ValuesDiffer(RuntimeError):
    """Python has asked for the values of a tensor that has other ones for each sample."""


class Batch(Level):
    """vmap: each tensor wraps one with a leading axis of `size` samples."""

    def __init__(self, size: int, randomness: str = "error") -> None:
        self.size, self.randomness, self.captured = size, randomness, []

    def draws_apart(self) -> bool:
        if self.randomness == "error":
            raise RuntimeError(
                'vmap: the function draws random numbers; pass randomness="different" for new draws in each sample, '
                'or randomness="same" to share them'
            )
        return self.randomness == "different"

    def lift(self, value: Tensor, extra: Any = True) -> Tensor:
        return traced(self, value, True, value._array.shape[1:])

    def process(self, op: Primitive, inputs: Sequence[Any], params: dict) -> Any:
        if op.batching is None and op.composite is not None:
            return op.composite(*inputs, **params)
        values, marks = self.split(inputs)
        batched = [*map(bool, marks)]
        if op.batching == "broadcast" and len(values) == 1:
            out = op.call(*values, **params)
        elif op.batching == "broadcast":
            rank = max([x._array.ndim for x in inputs if x is not None])
            for i, x in enumerate(values):
                if batched[i] and x._array.ndim <= rank:
                    values[i] = with_rank(x, rank)
            out = op.call(*values, **params)
        elif op.batching == "expand":
            out = op.call(*(values if all(batched) else batch_all(batched, values)), **params)
        elif callable(op.batching):
            out = op.batching(batched, *values, **params)
        else:
            pairs = list(zip(values, batched, strict=True))
            samples = [op(*(x[i] if flag else x for x, flag in pairs), **params) for i in range(self.size)]
            out = each_output(lambda *items: stack(items), *samples)
        return each_output(self.lift, out) if type(out) is tuple else self.lift(out)

    def reveal(self, trace: Trace, asker: str) -> Tensor:
        raise ValuesDiffer(
            f"{asker} needs one set of values, but under vmap this tensor has {self.size}; "
            "use ad.where in place of branches and boolean indices, and return what you want to keep"
        )

    def detach(self, trace: Trace) -> Tensor:
        return self.lift(trace.value.detach())

    def with_history(self, new: Tensor, old: Tensor) -> Tensor:
        values, marks = self.unwrap([new, old])
        return self.lift(with_history(*batch_all([mark is not None for mark in marks], values)))


def vmap(
    func: Callable, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: int | None = None
) -> Callable:
    """The function that applies `func` to each slice along `in_dims`, and stacks the results along `out_dims`.

    Each is an axis, None (not mapped), or a tree of those in the form of the arguments or of the result. Keyword
    arguments are not mapped. Random draws raise, unless `randomness` is "different" or "same" for the samples.
    `chunk_size` limits how many samples are in memory at once. Writes to a mapped tensor reach it when `func` returns.
    """
    if randomness not in ("error", "different", "same"):
        raise ValueError(f'vmap: randomness must be "error", "different" or "same", not {randomness!r}')
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"vmap: chunk_size must be at least 1, got {chunk_size}")

    @marks.transform
    @functools.wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        given, dims = leaves(args), paired(in_dims, args, "vmap: in_dims", broadcast=True)
        batches = {i: _batch_first(x, dims[i]) for i, x in enumerate(given) if dims[i] is not None and x is not None}
        sizes = {len(batch) for batch in batches.values()}
        if len(sizes) != 1:
            raise ValueError(f"vmap: there must be mapped axes, all of one length, but got lengths {sorted(sizes)}")
        (size,) = sizes

        def call(level: Batch, pieces: dict[int, Tensor]) -> Any:
            samples = [as_argument(level.lift(pieces[i]), x) if i in pieces else x for i, x in enumerate(given)]
            out = func(*refill(args, samples), **kwargs)
            places = paired(out_dims, out, "vmap: out_dims", broadcast=True)
            stacks = [_stacked(level, y, dim) for y, dim in zip(leaves(out), places, strict=True)]
            for i, piece in pieces.items():
                _write_back(level, samples[i], piece, (x for j, x in enumerate(given) if j != i))
            return refill(out, stacks)

        def run(pieces: dict[int, Tensor], count: int) -> Any:
            with Batch(count, randomness) as level:
                try:
                    result = call(level, pieces)
                finally:
                    escaped = release_captured(level)
            if escaped:
                raise RuntimeError(
                    "vmap: the function wrote each sample's values into one tensor that outlives it, which keeps its "
                    "old values; return them instead, or map over that tensor"
                )
            return result

        if chunk_size is None or chunk_size >= size:
            result = run(batches, size)
        else:
            chunks, state = [], get_rng_state()
            for start in range(0, size, chunk_size):
                if randomness == "same":
                    set_rng_state(state)
                pieces = {i: batch[start : start + chunk_size] for i, batch in batches.items()}
                chunks.append(run(pieces, min(chunk_size, size - start)))
            result = _joined(chunks, out_dims)
        return like_inputs(result, args)

    return mapped


def _batch_first(x: Any, dim: int) -> Tensor:
    shape = getattr(x, "shape", ())
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"vmap: a {type(x).__name__} of shape {shape} has no dim {dim}; give it None in in_dims")
    return to_tensor(x).movedim(dim, 0) if dim else to_tensor(x)


def _write_back(level: Batch, sample: Tensor, batch: Tensor, others: Iterable[Any]) -> None:
    """Let the caller see what the function has written to an argument."""
    base = sample if sample._base is None else sample._base
    if base._version:
        memory = batch._innermost()._array
        if any(isinstance(x, Tensor) and np.shares_memory(x._innermost()._array, memory) for x in others):
            raise RuntimeError("vmap: the function writes an argument that overlaps another one; pass a clone() of it")
        (value,), _ = level.unwrap([base])
        # After a write under no_grad, as of an update to parameters, the history is still the caller's.
        with using(grad=mode.grad and (batch._node is None or value._node is not batch._node)):
            write(batch, value, "vmap")


def _stacked(level: Batch, y: Any, dim: int | None) -> Any:
    (value,), (batched,) = level.unwrap([y])
    if dim is None and batched:
        raise ValueError("vmap: out_dims is None for a result that differs from sample to sample")
    if dim is None or y is None:
        return value
    if not is_numeric(y):
        raise TypeError(f"vmap: cannot stack a {type(y).__name__}; give it None in out_dims")
    if not batched:
        value = to_tensor(value)
        value = value.expand(level.size, *value.shape).clone()
    return value.movedim(0, dim) if dim else value


def _joined(chunks: list[Any], out_dims: Any) -> Any:
    dims = paired(out_dims, chunks[0], "vmap: out_dims", broadcast=True)
    columns = zip(dims, zip(*map(leaves, chunks), strict=True), strict=True)
    return refill(chunks[0], [ys[0] if dim is None or ys[0] is None else cat(ys, dim) for dim, ys in columns])

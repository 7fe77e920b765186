"""One generated kernel for every reduction: formulas give its terms, and finish its totals."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.kernels.arrays import Array
from autodiff.kernels.buffers import dense_strides
from autodiff.kernels.cuda import source, tuning
from autodiff.kernels.cuda.loops import named
from autodiff.kernels.cuda.plans import Plan, blocks_for, planner
from autodiff.kernels.formula import COPY, Formula
from autodiff.kernels.strided import Buffer, leading_order, merge_axes, reduced_shape

FLOAT64, INT64 = np.dtype(np.float64), np.dtype(np.int64)
_JOINS = {"sum": "a + b", "max": "a > b || a != a ? a : b", "min": "a < b || a != a ? a : b"}
_WARP, _SECTOR_BYTES = 32, 32

# A block has `across` results, each with `along` threads for its terms. Neighbouring threads read neighbours.
_REDUCE = """
const auto join = [](Wide a, Wide b) -> Wide {{ return {join}; }};
const int along = {threads} / across, distance = KEEPS_LAST ? across : 1;
const int place = KEEPS_LAST ? threadIdx.x / across : threadIdx.x % along;
const Index k = Index(blockIdx.x) * across + (KEEPS_LAST ? threadIdx.x % across : threadIdx.x / along);
{kept_offsets}
Wide totals[{sums}][WIDTH];
UNROLLED for (int s = 0; s < {sums}; s++) UNROLLED for (int w = 0; w < WIDTH; w++) totals[s][w] = {start};
if (k < results) {{
    _Pragma("unroll 4")
    for (Index r = Index(blockIdx.y) * along + place; r < terms; r += Index(gridDim.y) * along) {{
        {term_offsets}
        {loads}
        UNROLLED for (int lane = 0; lane < {lanes}; lane++) {terms}
    }}
}}
__shared__ Wide shared[{sums}][WIDTH][{threads}];
for (int half = along / 2; half; half /= 2) {{
    UNROLLED for (int s = 0; s < {sums}; s++) UNROLLED for (int w = 0; w < WIDTH; w++)
        if (place >= half && place < 2 * half) shared[s][w][threadIdx.x] = totals[s][w];
    __syncthreads();
    UNROLLED for (int s = 0; s < {sums}; s++) UNROLLED for (int w = 0; w < WIDTH; w++)
        if (place < half) totals[s][w] = join(totals[s][w], shared[s][w][threadIdx.x + half * distance]);
}}
if (k < results && place == 0) {{
    typedef Wide T;
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) {finish}
}}
"""


@functools.cache
def _unchanged(count: int) -> Formula:
    return Formula(lambda *values: values, count)


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _shape_of_work(results: int, terms: int, keeps_last: bool, load_bytes: int, may_split: bool) -> tuple[int, int]:
    """How many results a block has, and among how many blocks the terms of each are split."""
    threads = tuning.THREADS
    across = max(min(_power_of_two(results), _WARP) if keeps_last else 1, threads // _power_of_two(terms))
    loads = terms * across // threads
    splits = min(tuning.REDUCTION_BLOCKS // blocks_for(results, across), loads // tuning.LEAST_LOADS)
    if may_split and splits > 3:
        return across, splits
    # With few blocks, each takes fewer results, and so has more threads for their terms.
    while keeps_last and across * load_bytes > _SECTOR_BYTES and threads // across < terms and results < across * 128:
        across //= 2
    return across, 1


def add_reduction(
    plan: Plan,
    kind: str,
    terms: Formula,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    finish: Formula | None = None,
    extras: Sequence[Buffer] = (),
    may_split: bool = True,
    dtype: np.dtype | None = None,
) -> None:
    """Add `outputs = finish(*totals, *extras)`, where each total is the "sum", "max" or "min" of one of `terms`.

    The inputs broadcast together. The outputs have their shape, with length 1 along the axes that are reduced, and
    the extras broadcast to that. Terms are computed in `dtype` (default: the first input's), and the rest in 64 bits.
    """
    shape, kept_shape = np.broadcast_shapes(*(x.shape for x in inputs)), outputs[0].shape
    if 0 in kept_shape:
        return
    dtype, sums = inputs[0].dtype if dtype is None else dtype, len(terms.results)
    wide = dtypes.ACCUMULATOR[dtype]
    finish = finish or _unchanged(sums)
    inputs = [x.broadcast(shape) for x in inputs]
    order = [axis for axis in leading_order(inputs) if shape[axis] != 1]
    kept, reduced = ([axis for axis in order if (kept_shape[axis] > 1) == keeps] for keeps in (True, False))
    keeps_last = bool(order) and order[-1] in kept

    def merged(operands: dict[str, Buffer], axes: list[int]) -> dict[str, Buffer]:
        parts = merge_axes([x.permute(*axes) for x in operands.values()], range(len(axes)))
        return dict(zip(operands, parts, strict=True))

    read = named("in", inputs)
    others = named("extra", [x.broadcast(kept_shape) for x in extras]) | named("out", outputs)
    by_result, by_term = merged(read | others, kept), merged(read, reduced)
    outer, inner = (by_term, by_result) if keeps_last else (by_result, by_term)
    joined = [
        x.view(outer[name].shape + inner[name].shape, outer[name].strides + inner[name].strides)
        if kept and reduced
        else inner[name]
        for name, x in read.items()
    ]
    lanes = source.lanes_for(joined)
    width = lanes if keeps_last else 1
    results, count = math.prod(kept_shape) // width, math.prod(shape[axis] for axis in reduced) * width // lanes
    across, splits = _shape_of_work(results, count, keeps_last, lanes * inputs[0].dtype.itemsize, may_split)
    if splits > 1:
        # Each block leaves its own totals, for a second launch to join.
        ones = [axis for axis in range(len(shape)) if axis not in kept]
        strides = (results * width, *dense_strides(kept_shape, ones + kept))
        partial = [plan.scratch((splits * results * width,), wide) for _ in range(sums)]
        others = named("out", [x.view(kept_shape, strides[1:]) for x in partial])
        by_result = merged(read | others, kept)

    kept_offsets, numbers = source.offsets("k", by_result, width)
    term_offsets, more = source.offsets("r", by_term, lanes // width)
    loads = [source.loading(name, f"{name}_k + {name}_r", x, lanes) for name, x in zip(read, joined, strict=True)]
    places = {name: f"{name}[{name}_k + lane * {name}_lane + Index(blockIdx.y) * split_step]" for name in others}
    total = [f"totals[{s}][lane % WIDTH]" for s in range(sums)]
    lowest, highest = ("-INFINITE", "INFINITE") if wide == FLOAT64 else ("least", "greatest")
    body = _REDUCE.format(
        join=_JOINS[kind],
        start={"sum": 0, "max": lowest, "min": highest}[kind],
        threads=tuning.THREADS,
        sums=sums,
        lanes=lanes,
        kept_offsets=kept_offsets,
        term_offsets=term_offsets,
        loads="\n".join(load for load, _ in loads),
        terms=source.statements(terms, [value for _, value in loads], [f"{x} = join({x}, {{}});" for x in total]),
        finish=source.statements(
            _unchanged(sums) if splits > 1 else finish,
            total + [place for name, place in places.items() if name.startswith("extra")],
            [f"{place} = {{}};" for name, place in places.items() if name.startswith("out")],
        ),
    )
    numbers |= more | {f"{name}_lane": by_result[name].strides[-1] for name in others}
    numbers |= {"across": across, "results": results, "terms": count, "split_step": results * width}
    limits = np.iinfo(np.int64)
    fixed: dict[str, Any] = {"T": dtype, "Wide": wide, "KEEPS_LAST": keeps_last, "WIDTH": str(width)}
    if kind != "sum" and wide != FLOAT64:
        fixed |= {"least": np.int64(limits.min * (wide == INT64)), "greatest": np.int64(limits.max | -(wide != INT64))}
    plan.launch("reduce", body, (blocks_for(results, across), splits), **fixed, **read, **others, **numbers)
    if splits > 1:
        stacked = [x.view((splits, *kept_shape), strides) for x in partial]
        outputs = [x.view((1, *x.shape), (0, *x.strides)) for x in outputs]
        add_reduction(plan, kind, _unchanged(sums), stacked, outputs, finish, extras, may_split=False)


def add_column_sums(plan: Plan, rows: Buffer) -> Buffer:
    """An output with the sum of the rows of a matrix."""
    sums = plan.output(rows.shape[1:], rows.dtype)
    add_reduction(plan, "sum", COPY, [rows], [sums.view((1, sums.size))])
    return sums


def _reduce(plan: Plan, x: Buffer, *, axes: tuple[int, ...], kind: str) -> Buffer:
    dtype = x.dtype if kind != "sum" or x.dtype in dtypes.FLOATING else np.add.reduce(np.zeros(0, x.dtype)).dtype
    result = plan.output(reduced_shape(x.shape, axes), dtype, x.order)
    add_reduction(plan, kind, COPY, [x], [result])
    return result


reduce_sum, reduce_max, reduce_min = (planner(functools.partial(_reduce, kind=kind)) for kind in ("sum", "max", "min"))


@planner
def extremes(plan: Plan, x: Buffer) -> Buffer:
    """The least and the greatest element of an array that is not empty, as a vector."""
    result = plan.output((2,), x.dtype)
    for at, kind in enumerate(("min", "max")):
        add_reduction(plan, kind, COPY, [x], [result.view((1,) * x.ndim, start=at)])
    return result


# The least of these, along an axis, is where its first extreme or NaN lies.
_PLACE_IF_EXTREME = Formula(lambda x, top, place: x.apply("where", np.where, ((x == top) | (x != x), place, np.inf)), 3)


@planner
def _position_of_extreme(plan: Plan, x: Buffer, *, axis: int, largest: bool) -> Buffer:
    shape, length = reduced_shape(x.shape, [x.ndim + axis]), x.shape[axis]
    extreme, result = plan.scratch(shape, x.dtype), plan.output(shape, INT64)
    add_reduction(plan, "max" if largest else "min", COPY, [x], [extreme])
    places = plan.table(range(length), x.dtype).view((length, *(1,) * (-1 - axis)))
    add_reduction(plan, "min", _PLACE_IF_EXTREME, [x, extreme, places], [result])
    return result


def position_of_extreme(x: Array, *, axis: int, largest: bool) -> Array:
    # Places are counted in floats, from a table.
    if x.dtype in dtypes.KERNEL_FLOATS and x.shape[axis] <= tuning.TABLED_PLACES:
        return _position_of_extreme(x, axis=axis, largest=largest)
    return (x.argmax if largest else x.argmin)(axis, keepdims=True)


def best_positions(x: Array, *, count: int, largest: bool) -> Array:
    if not x.size or not count:
        return np.zeros_like(x[..., :count], np.int64)
    # CuPy's sort is stable, and puts NaN last.
    keys = (x[..., ::-1] if largest else x).astype(np.uint8 if x.dtype == bool else x.dtype)
    order = np.argsort(keys, -1)
    return x.shape[-1] - 1 - order[..., : -count - 1 : -1] if largest else order[..., :count].copy()


_SQUARE = Formula(lambda x: x * x, 1)


@planner
def sum_of_squares(plan: Plan, *arrays: Buffer) -> Buffer:
    sums, result = plan.scratch((len(arrays),), FLOAT64), plan.output((), FLOAT64)
    for at, x in enumerate(arrays):
        add_reduction(plan, "sum", _SQUARE, [x], [sums.view((1,) * x.ndim, start=at)], dtype=FLOAT64)
    add_reduction(plan, "sum", COPY, [sums], [result.view((1,))])
    return result

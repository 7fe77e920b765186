"""Scaled dot-product attention, planned for the kernels in `heads`.

A few queries, as in decoding, would leave most of their lanes idle. Their weights are stored, and made by the plain
kernels.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from autodiff.dtypes import FALLBACK, NARROW_FLOATS
from autodiff.kernels import tuning
from autodiff.kernels.cpu.gemm.masking import add_masked_product
from autodiff.kernels.cpu.gemm.matmul import add_product
from autodiff.kernels.cpu.gemm.packing import is_readable, pack_routine, packed_dtype
from autodiff.kernels.cpu.gemm.tile import panel_width, product_routine
from autodiff.kernels.cpu.layers.heads import Heads, Pairing, Stack, attend, differentiate
from autodiff.kernels.cpu.layers.softmax import add_softmax
from autodiff.kernels.cpu.loops.copying import add_copy, axes_table, copy_routine, dense, rows_adjacent
from autodiff.kernels.cpu.loops.elementwise import add_formula
from autodiff.kernels.cpu.loops.reductions import add_sum
from autodiff.kernels.cpu.runtime import Buffer, Plan, planner, prefetch
from autodiff.kernels.cpu.simd import lanes_of
from autodiff.kernels.cpu.simd.pairs import PAIR
from autodiff.kernels.formula import MULTIPLY, Formula
from autodiff.kernels.sizes import greatest


def _output(plan: Plan, like: Buffer, columns: int) -> Buffer:
    """Contiguous rows, in the order of `like`'s, so that joining the heads again copies nothing."""
    last = like.ndim - 1
    return plan.output((*like.shape[:-1], columns), like.dtype, (*(axis for axis in like.order if axis != last), last))


def _divide(plan: Plan, q: Buffer, v: Buffer, causal: bool) -> tuple[int, int, int]:
    """The number of parts, the width of a panel of queries, and into how many splits a head's panels are dealt."""
    (*stack, queries, features), (keys, outputs) = q.shape, v.shape[-2:]
    heads, width, step = max(math.prod(stack), 1), panel_width(q.dtype), lanes_of(q.dtype)
    parts = plan.parts(heads * max(queries, step) * keys * (features + outputs), tuning.PRODUCTS_PER_PART)
    # Narrower panels are a little slower, but give each part a short and a long one of a causal head.
    # They also leave out more of the hidden pairs of a short head, which repays them unless each must pack its keys.
    is_short = causal and q.dtype not in NARROW_FLOATS and queries <= tuning.SHORT_HEAD_QUERIES
    if is_short or (heads < parts and heads * -(-queries // width) < 2 * parts):
        width = 2 * step
    panels = max(-(-queries // width), 1)

    def cost(splits: int) -> float:
        # In queries of the slowest part.
        return -(-heads * splits // parts) * (-(-panels // splits) * width + (splits > 1) * tuning.SPLIT_HEAD_QUERIES)

    # Each split needs memory for its gradients, so a part gets only a few.
    most_splits = min(parts, panels, -(-2 * parts // heads))
    return min(parts, heads * panels), width, min(range(1, most_splits + 1), key=cost)


def _pairing(dtype: np.dtype, start: int, keys: int, width: int, columns: int) -> tuple[Pairing, int]:
    """What bfloat16 needs, with its scratch space from `start` on, and where that ends."""
    wide, step, pairs = FALLBACK[dtype], lanes_of(dtype), -(-greatest(keys, width) // 2)
    packers = pack_routine(dtype, dtype, 0), pack_routine(wide, dtype, 0), pack_routine(wide, dtype, 1)
    routines = *packers, copy_routine(dtype, wide), copy_routine(wide, dtype), product_routine(PAIR, result=dtype)
    right = start + pairs * width
    return Pairing(*routines, start, right), right + pairs * -(-columns // step) * step


def _launch(
    plan: Plan, operands: list, division: tuple, scale: float, causal: bool, sums: Sequence[Buffer] = ()
) -> None:
    """Add to a plan `attend`; or `differentiate`, given its `sums`, which have one more axis, for the parts.

    `operands` begin with q, k, v and the mask, and `division` is as `_divide` gives it.
    """
    (q, _, v, mask), (parts, width, splits) = operands[:4], division
    *stack, queries, features = q.shape
    (keys, outputs), count, dtype = v.shape[-2:], math.prod(stack), q.dtype
    operands[3] = (mask or Buffer.absent(dtype)).broadcast((*stack, queries, keys))
    hides, pairing = causal or mask is not None, None
    size = ((2 if sums else 1) * keys + max(features, outputs)) * width
    if dtype in NARROW_FLOATS:
        pairing, size = _pairing(dtype, size, keys, width, max(features, outputs))
    size += hides * keys * width
    routines = product_routine(packed_dtype(dtype)), copy_routine(FALLBACK[dtype])
    located = [*operands, *(x.select(0, 0) for x in sums)]
    axes, sizes = axes_table(plan, located, range(len(stack))), (count, queries, keys, features, outputs)
    heads = Heads(*sizes, float(scale), causal, hides, width, splits, *routines, axes, len(located), pairing)
    # The mask is not prefetched: heads mostly share it.
    extents = [(0, 0) if x is operands[3] else x.shape[-2:] for x in located]
    stacks = tuple(Stack._make((x, i, *x.strides[-2:], *extents[i])) for i, x in enumerate(located))
    # Short heads have too little arithmetic to hide the wait for operands that other threads have made. Rows of
    # bfloat16 are so short that queueing them would take longer than the wait.
    queue, length = (Buffer.absent(np.dtype(np.int64)), 0), greatest(queries, keys, features, outputs)
    if not pairing and (length <= tuning.SHORT_HEAD_QUERIES) * (splits == 1) * (q.nbytes >= tuning.FETCHED_HEADS_BYTES):
        queue = prefetch.queues(plan, parts, len(operands) * tuning.SHORT_HEAD_QUERIES)
    args = stacks[: len(operands)], (plan.scratch((parts, size), FALLBACK[dtype]), size, *queue), heads
    if sums:
        plan.launch(differentiate, parts, *args, stacks[len(operands) :], tuple(x.strides[0] for x in sums))
    else:
        plan.launch(attend, parts, *args)


@contextlib.contextmanager
def _computable(plan: Plan, inputs: list, results: list[Buffer]) -> Iterator[tuple[list, list[Buffer]]]:
    """q, k, v, the mask and maybe g, and the results, in a dtype that the kernels take.

    16-bit floats that the tile cannot read in pairs become float32, and leaving the block rounds the results.
    """
    (q, k, v, mask, *g), dtype = inputs, inputs[0].dtype
    if dtype not in NARROW_FLOATS:
        yield inputs, results
        return
    q, k, v, *g = (rows_adjacent(plan, x) for x in (q, k, v, *g))
    if is_readable(k, dtype) and is_readable(v, dtype) and (mask is None or mask.dtype == dtype):
        yield [q, k, v, mask, *g], results
        return
    wide = [plan.scratch(x.shape, FALLBACK[dtype]) for x in results]
    yield [x and dense(plan, x, dtype=FALLBACK[dtype]) for x in (q, k, v, mask, *g)], wide
    for result, sums in zip(results, wide, strict=True):
        add_copy(plan, result, sums)


def _masked_score(score: Any, scale: Any, term: Any) -> Any:
    return score.apply("where", np.where, (term == -np.inf, term, score * scale + term))


_MASKED_SCORE = Formula(_masked_score, 3)


def _add_stored(plan: Plan, y: Buffer, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, scale: float) -> None:
    """Add to a plan `attention` without causality, as two products and a softmax."""
    dtype = FALLBACK[q.dtype]
    scores, factor = plan.scratch((*q.shape[:-1], k.shape[-2]), dtype), plan.table(scale, dtype)
    add_product(plan, scores, q, k.transposed())
    # In C order, the mask fits a loop however many axes it has.
    terms = [dense(plan, mask.broadcast(scores.shape))] if mask else []
    add_formula(plan, _MASKED_SCORE if mask else MULTIPLY, dtype, [scores, factor, *terms], [scores])
    weights = add_softmax(plan, scores, scores.ndim - 1, False, plan.scratch)
    if mask:
        add_masked_product(plan, y, weights, v, mask, hides_results=False)
    else:
        add_product(plan, y, weights, v)


@planner
def attention(
    plan: Plan, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, *, scale: float, causal: bool
) -> Buffer:
    """softmax(scale q kᵀ + mask) v, for (..., L, E), (..., S, E) and (..., S, F), alike in leading axes and not empty.

    The mask broadcasts to (..., L, S). If `causal`, query i sees keys 0 to i. A query that sees no key gives 0.
    Where the mask is -inf or the key comes later, nothing passes between the two, not even a NaN.
    """
    y = _output(plan, q, v.shape[-1])
    if q.shape[-2] <= tuning.FEW_QUERIES and not causal and y.size:
        _add_stored(plan, y, q, k, v, mask, scale)
    else:
        with _computable(plan, [q, k, rows_adjacent(plan, v), mask], [y]) as (inputs, results):
            _launch(plan, [*inputs, *results], _divide(plan, inputs[0], v, causal), scale, causal)
    return y


def _add_gradients(plan: Plan, inputs: list, results: list[Buffer], scale: float, causal: bool) -> None:
    """Add to a plan `attention_backward`, for what `_computable` gives."""
    q, k, v, mask, g = inputs
    (parts, width, splits), stack, wide = _divide(plan, q, v, causal), q.shape[:-2], FALLBACK[q.dtype]
    parts = min(parts, max(math.prod(stack), 1) * splits)

    def repeated(x: Buffer) -> Buffer:
        return x.view((*stack, splits, *x.shape[-2:]), (*x.strides[:-2], 0, *x.strides[-2:]))

    def sums_for(total: Buffer) -> Buffer:
        if splits == 1 and total.dtype != wide:
            own = plan.scratch((parts, *[1] * (total.ndim - 2), *total.shape[-2:]), wide)
            return own.broadcast((parts, *total.shape))
        return (total if splits == 1 else plan.scratch(total.shape, wide)).broadcast((parts, *total.shape))

    mask = mask and mask.broadcast((*q.shape[:-1], k.shape[-2]))
    operands = [x and repeated(x) for x in (q, k, v, mask, g, *results)]
    sums = [*map(sums_for, operands[-2:])]
    _launch(plan, operands, (parts, width, splits), scale, causal, sums)
    if splits > 1:
        for total, terms in zip(operands[-2:], sums, strict=True):
            add_sum(plan, total.narrow(len(stack), 0, 1), terms.select(0, 0))


@planner
def attention_backward(
    plan: Plan, g: Buffer, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, *, scale: float, causal: bool
) -> tuple:
    """The gradients of `attention` for q, k and v."""
    gradients = [_output(plan, x, x.shape[-1]) for x in (q, k, v)]
    g, q, k = (rows_adjacent(plan, x) for x in (g, q, k))
    with _computable(plan, [q, k, v, mask, g], gradients) as (inputs, results):
        _add_gradients(plan, inputs, results, scale, causal)
    return tuple(gradients)

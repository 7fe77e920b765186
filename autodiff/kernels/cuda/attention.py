"""Scaled dot-product attention, from cuBLAS's products and softmax."""

import math

import numpy as np

from autodiff.kernels.cuda.loops import add_loop, add_walk, atom
from autodiff.kernels.cuda.matmul import add_product
from autodiff.kernels.cuda.plans import Plan, planner
from autodiff.kernels.cuda.softmax import add_softmax, add_softmax_backward
from autodiff.kernels.formula import Formula
from autodiff.kernels.strided import Buffer

_HIDDEN = Formula(lambda mask, query, key: (key > query) | (mask == -math.inf), 3)
_SCORE = Formula(lambda dot, scale, mask, hidden: atom("where", hidden, -math.inf, dot * scale + mask), 4)
_VISIBLE = Formula(lambda dot, scale, hidden: atom("where", hidden, 0, dot * scale), 3)
# A hidden pair has weight 0, but 0 times NaN or infinity is NaN. Such sums are taken again, without those pairs.
_SUM_AGAIN = """
if (isfinite(out[out_i])) return;
T total = 0;
for (long long n = 0; n < depth; n++)
    if (!hidden[hidden_i + n * hidden_step]) total += a[a_i + n * a_step] * b[b_i + n * b_step];
out[out_i] = total;
"""


def _hidden_pairs(
    plan: Plan, shape: tuple[int, ...], dtype: np.dtype, mask: Buffer | None, causal: bool
) -> Buffer | None:
    """In a `shape` of (..., L, S), whether each query is barred from each key. None if nothing bars any."""
    if mask is None and not causal:
        return None
    zero = plan.table(0, dtype)
    query, key = (plan.table(np.arange(count), dtype) if causal else zero for count in shape[-2:])
    inputs = [mask or zero, query.view((query.size, 1)), key]
    hidden = plan.scratch(np.broadcast_shapes(*(x.shape for x in inputs)), np.dtype(bool))
    add_loop(plan, _HIDDEN, inputs, [hidden], dtype)
    return hidden.broadcast(shape)


def _weights(plan: Plan, q: Buffer, k: Buffer, mask: Buffer | None, hidden: Buffer | None, scale: float) -> Buffer:
    scores = add_product(plan, plan.scratch((*q.shape[:-1], k.shape[-2]), q.dtype), q, k.transposed())
    inputs = [scores, plan.table(scale, q.dtype), mask or plan.table(0, q.dtype), hidden or plan.table(False, bool)]
    add_loop(plan, _SCORE, inputs, [scores])
    return add_softmax(plan, scores, scores, scores.ndim - 1, False)


def _add_hiding(plan: Plan, x: Buffer, hidden: Buffer | None, scale: float = 1) -> None:
    """Add `x *= scale`, with 0 for the pairs that are hidden."""
    add_loop(plan, _VISIBLE, [x, plan.table(scale, x.dtype), hidden or plan.table(False, bool)], [x])


def _visible_product(plan: Plan, a: Buffer, b: Buffer, hidden: Buffer | None) -> Buffer:
    """An output with a @ b, less the terms of the entries of `a` that are hidden."""
    out = add_product(plan, plan.output((*a.shape[:-1], b.shape[-1]), a.dtype), a, b)
    if hidden is not None:
        b = b.broadcast((*a.shape[:-2], *b.shape[-2:]))
        rows = {name: x.view(out.shape, (*x.strides[:-1], 0)) for name, x in (("a", a), ("hidden", hidden))}
        operands = {"out": out, "b": b.view(out.shape, (*b.strides[:-2], 0, b.strides[-1])), **rows}
        steps = {"a_step": a.strides[-1], "hidden_step": hidden.strides[-1], "b_step": b.strides[-2]}
        add_walk(plan, "sum_again", _SUM_AGAIN, out.order, operands, T=a.dtype, depth=a.shape[-1], **steps)
    return out


@planner
def masked_matmul(plan: Plan, a: Buffer, b: Buffer, mask: Buffer, *, hides_results: bool) -> Buffer:
    if not hides_results:
        return _visible_product(plan, a, b, _hidden_pairs(plan, a.shape, a.dtype, mask, False))
    out = _visible_product(plan, a, b, None)
    _add_hiding(plan, out, _hidden_pairs(plan, out.shape, a.dtype, mask, False))
    return out


@planner
def attention(
    plan: Plan, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, *, scale: float, causal: bool
) -> Buffer:
    hidden = _hidden_pairs(plan, (*q.shape[:-1], k.shape[-2]), q.dtype, mask, causal)
    return _visible_product(plan, _weights(plan, q, k, mask, hidden, scale), v, hidden)


@planner
def attention_backward(
    plan: Plan, g: Buffer, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, *, scale: float, causal: bool
) -> tuple:
    hidden = _hidden_pairs(plan, (*q.shape[:-1], k.shape[-2]), q.dtype, mask, causal)
    weights = _weights(plan, q, k, mask, hidden, scale)
    slopes = add_product(plan, plan.scratch(weights.shape, q.dtype), g, v.transposed())
    _add_hiding(plan, slopes, hidden, scale)
    add_softmax_backward(plan, slopes, slopes, weights, slopes.ndim - 1, False)
    by_key = hidden and hidden.transposed()
    factors = (slopes, k, hidden), (slopes.transposed(), q, by_key), (weights.transposed(), g, by_key)
    return tuple(_visible_product(plan, *operands) for operands in factors)

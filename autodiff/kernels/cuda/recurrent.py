"""Recurrent layers: cuBLAS for the products over all steps, and one kernel for each step.

A small step does its product with the state in that kernel too: a warp takes 4 rows of the weights and 4 samples.
"""

from typing import Any

import numpy as np

from autodiff.kernels.cuda import source, tuning
from autodiff.kernels.cuda.loops import add_copy, add_loop, atom, dense
from autodiff.kernels.cuda.matmul import add_product, as_rows
from autodiff.kernels.cuda.plans import Plan, blocks_for, taking_from_host
from autodiff.kernels.cuda.reductions import add_column_sums
from autodiff.kernels.formula import ADD, Formula
from autodiff.kernels.strided import Buffer

Optional = Buffer | None
_WARP, _TILE = 32, 4
_IF_ACTIVE = Formula(lambda x, step, length: atom("where", step < length, x, 0), 3)

# `dots[r]` becomes the product of the row at `rows[r]` with the vector of sample `first + lane % 4`.
_DOTS = """
T sums[4][4] = {};
_Pragma("unroll 4")
for (Index k = lane * LANES; k < depth; k += 32 * LANES) {
    Pack<T, LANES> a[4], b[4];
    UNROLLED for (int r = 0; r < 4; r++) a[r] = load<LANES>(weights + rows[r] * depth + k);
    UNROLLED for (int s = 0; s < 4; s++) b[s] = load<LANES>(vectors + min(first + s, batch - 1) * depth + k);
    UNROLLED for (int r = 0; r < 4; r++) UNROLLED for (int s = 0; s < 4; s++)
        UNROLLED for (int v = 0; v < LANES; v++) sums[r][s] += a[r].v[v] * b[s].v[v];
}
UNROLLED for (int r = 0; r < 4; r++) {
    // Each exchange halves the samples that a lane is adding up.
    const auto kept = [&](T even, T odd, int bit) {
        return (lane & bit ? odd : even) + __shfl_xor_sync(~0u, lane & bit ? even : odd, bit);
    };
    dots[r] = kept(kept(sums[r][0], sums[r][1], 1), kept(sums[r][2], sums[r][3], 1), 2);
    UNROLLED for (int bit = 4; bit < 32; bit *= 2) dots[r] += __shfl_xor_sync(~0u, dots[r], bit);
}
"""
_FORWARD = f"""
const Index lane = threadIdx.x % 32, worker = FUSED ? THREAD / 32 : THREAD;
const Index unit = worker % size, first = worker / size * (FUSED ? 4 : 1);
if (first >= batch) return;
const Index sample = min(first + (FUSED ? lane % 4 : 0), batch - 1), at = sample * size + unit;
T from_x[4] = {{}}, from_h[4] = {{}}, dots[4] = {{}};
Index rows[4];
UNROLLED for (int r = 0; r < 4; r++) rows[r] = min(r, GATES - 1) * size + unit;
UNROLLED for (int r = 0; r < GATES; r++) {{
    const Index place = sample * GATES * size + rows[r];
    from_x[r] = inputs[place] + (b_ih ? b_ih[rows[r]] : 0);
    from_h[r] = (products ? products[place] : 0) + (b_hh ? b_hh[rows[r]] : 0);
}}
const T h = vectors[at], c = old_c ? old_c[at] : 0;
if (FUSED) {{
    {_DOTS}
    if (lane >= 4 || first + lane >= batch) return;
}}
UNROLLED for (int r = 0; r < GATES; r++) from_h[r] += dots[r];
const auto sigmoid = [&](int r) {{ return 1 / (1 + exp(-(from_x[r] + from_h[r]))); }};
T gate[4], next_h, next_c = 0;
if (GATES == 4) {{
    gate[0] = sigmoid(0), gate[1] = sigmoid(1), gate[2] = tanh(from_x[2] + from_h[2]), gate[3] = sigmoid(3);
    next_c = gate[1] * c + gate[0] * gate[2];
    next_h = gate[3] * tanh(next_c);
}} else if (GATES == 3) {{
    gate[0] = sigmoid(0), gate[1] = sigmoid(1), gate[2] = tanh(from_x[2] + gate[0] * from_h[2]), gate[3] = from_h[2];
    next_h = gate[2] + gate[1] * (h - gate[2]);
}} else {{
    const T total = from_x[0] + from_h[0];
    next_h = gate[0] = !RELU ? tanh(total) : total <= 0 ? 0 : total;
}}
const bool active = !lengths || step < lengths[sample];
new_h[at] = active ? next_h : h;
if (new_c) new_c[at] = active ? next_c : c;
if (y) y[at] = active ? next_h : 0;
if (gates) UNROLLED for (int r = 0; r < KEPT; r++) gates[(sample * KEPT + r) * size + unit] = gate[r];
"""
# `dh` and `dc` carry the gradients of the state, but for the part that comes through the next step's product.
_BACKWARD = f"""
const Index lane = threadIdx.x % 32, worker = FUSED ? THREAD / 32 : THREAD, across = FUSED ? (size + 3) / 4 : size;
const Index first_unit = worker % across * (FUSED ? 4 : 1), first = worker / across * (FUSED ? 4 : 1);
if (first >= batch) return;
const Index own_unit = first_unit + (FUSED ? lane / 4 % 4 : 0), own_sample = first + (FUSED ? lane % 4 : 0);
const Index unit = min(own_unit, size - 1), sample = min(own_sample, batch - 1), at = sample * size + unit;
const bool active = !lengths || step < lengths[sample];
T gate[4] = {{}}, g = dh[at] + (products ? products[at] : 0) + (gy && active ? gy[at] : 0);
UNROLLED for (int r = 0; r < KEPT; r++) gate[r] = gates[(sample * KEPT + r) * size + unit];
const T before = old_state[at], carried = dc ? dc[at] : 0;
if (FUSED) {{
    T dots[4];
    Index rows[4];
    UNROLLED for (int r = 0; r < 4; r++) rows[r] = min(first_unit + r, size - 1);
    {_DOTS}
    if (lane >= 16 || own_unit >= size || own_sample >= batch) return;
    UNROLLED for (int r = 0; r < 4; r++) g += lane / 4 == r ? dots[r] : 0;
}}
T slope[4], direct = 0;
if (GATES == 4) {{
    const T squashed = tanh(gate[1] * before + gate[0] * gate[2]);
    const T of_c = carried + g * gate[3] * (1 - squashed * squashed);
    slope[0] = of_c * gate[2] * gate[0] * (1 - gate[0]), slope[1] = of_c * before * gate[1] * (1 - gate[1]);
    slope[2] = of_c * gate[0] * (1 - gate[2] * gate[2]), slope[3] = g * squashed * gate[3] * (1 - gate[3]);
    if (active) dc[at] = of_c * gate[1];
}} else if (GATES == 3) {{
    slope[2] = g * (1 - gate[1]) * (1 - gate[2] * gate[2]), direct = g * gate[1];
    slope[0] = slope[2] * gate[3] * gate[0] * (1 - gate[0]);
    slope[1] = g * (before - gate[2]) * gate[1] * (1 - gate[1]);
}} else {{
    slope[0] = !RELU ? g * (1 - gate[0] * gate[0]) : gate[0] <= 0 ? 0 : g;
}}
dh[at] = active ? direct : g;
UNROLLED for (int r = 0; r < GATES; r++) {{
    const Index place = (sample * GATES + r) * size + unit;
    of_x[place] = active ? slope[r] : 0;
    if (GATES == 3) of_h[place] = !active ? 0 : r == 2 ? slope[r] * gate[0] : slope[r];
}}
"""


def _at(sequence: Optional, step: int) -> Any:
    return sequence and sequence.select(0, step)


class _Layer:
    """What both passes know of a layer. State `t` enters step `t` and, in reverse, leaves it."""

    def __init__(self, plan: Plan, x: Buffer, w_hh: Buffer, lengths: Optional, kind: str, reverse: bool) -> None:
        self.plan, self.dtype, self.reverse = plan, x.dtype, reverse
        self.steps, self.batch, (self.width, self.size) = x.shape[0] if x.ndim == 3 else 1, x.shape[-2], w_hh.shape
        self.order = range(self.steps)[:: -1 if reverse else 1]
        self.fused = self.batch * w_hh.size <= tuning.FUSED_STEP_PRODUCTS
        gates = self.width // self.size
        self.kept = 1 if gates == 1 else 4
        self.lengths = lengths and dense(plan, lengths)
        self.shared = {"T": x.dtype, "GATES": str(gates), "KEPT": str(self.kept), "RELU": kind == "relu"}

    def launch(self, name: str, body: str, step: int, fused: bool, across: int, weights: Buffer, **values: Any) -> None:
        """One step. If it is `fused`, `across` warps serve each 4 samples."""
        count = _WARP * across * blocks_for(self.batch, _TILE) if fused else self.batch * self.size
        threads, lanes = tuning.RECURRENT_THREADS, source.lanes_for([weights])
        values |= self.shared | {"FUSED": fused, "LANES": str(lanes), "weights": weights, "depth": weights.shape[1]}
        sizes = {"batch": self.batch, "size": self.size, "step": step}
        self.plan.launch(name, body, blocks_for(count, threads), threads, lengths=self.lengths, **sizes, **values)


@taking_from_host(7)
def recurrent(plan: Plan, x: Buffer, *arrays: Any, kind: str, reverse: bool, keep: bool) -> tuple:
    h0, c0, w_ih, w_hh, b_ih, b_hh, lengths = arrays
    layer = _Layer(plan, x, w_hh, lengths, kind, reverse)
    steps, state, dtype = layer.steps, (layer.batch, layer.size), x.dtype
    inputs = plan.scratch((steps, layer.batch, layer.width), dtype)
    add_product(plan, as_rows(plan, inputs), as_rows(plan, x), w_ih.transposed())
    y = plan.output((steps, *state), dtype) if x.ndim == 3 else None
    gates = plan.output((steps, layer.batch, layer.kept * layer.size), dtype) if keep else None
    allocate = plan.output if keep else plan.scratch
    histories = [allocate((steps + 1, *state), dtype) for _ in range(1 + (kind == "lstm"))]
    hs, cs = (*histories, None)[:2]
    for history, given in zip(histories, (h0, c0), strict=False):
        add_copy(plan, _at(history, steps * reverse), given or plan.table(0, dtype))
    weights, biases = dense(plan, w_hh), {"b_ih": b_ih and dense(plan, b_ih), "b_hh": b_hh and dense(plan, b_hh)}
    products = None if layer.fused else plan.scratch(inputs.shape[1:], dtype)
    for t in layer.order:
        old, new = t + reverse, t + (not reverse)
        if products:
            add_product(plan, products, _at(hs, old), weights.transposed())
        states = {"vectors": _at(hs, old), "old_c": _at(cs, old), "new_h": _at(hs, new), "new_c": _at(cs, new)}
        values = {"inputs": _at(inputs, t), "products": products, "y": _at(y, t), "gates": _at(gates, t)}
        layer.launch("recurrent_step", _FORWARD, t, layer.fused, layer.size, weights, **states, **values, **biases)
    finals = [plan.output(state, dtype) for _ in histories]
    for final, history in zip(finals, histories, strict=True):
        add_copy(plan, final, _at(history, steps * (not reverse)))
    return y, *(*finals, None)[:2], *((gates, *histories) if keep else ())


@taking_from_host(8)
def recurrent_backward(
    plan: Plan, *arrays: Any, kind: str, reverse: bool, needs: tuple[bool, ...], products: bool = False
) -> tuple:
    gy, gh_n, gc_n, x, _, _, w_ih, w_hh, lengths, _, gates, hs, *cs = arrays
    layer = _Layer(plan, x, w_hh, lengths, kind, reverse)
    steps, state, dtype = layer.steps, (layer.batch, layer.size), x.dtype
    shape = (layer.batch, layer.width) if products else (steps, layer.batch, layer.width)
    slopes = [(plan.output if products else plan.scratch)(shape, dtype) for _ in range(1 + (kind == "gru"))]
    of_x, of_h = (slopes[at].view((steps, layer.batch, layer.width)) for at in (0, -1))
    dh, dc = plan.output(state, dtype), plan.output(state, dtype) if cs else None
    add_copy(plan, dh, gh_n or plan.table(0, dtype))
    if dc:
        add_copy(plan, dc, gc_n or plan.table(0, dtype))
    gy, through = gy and dense(plan, gy), plan.scratch(state, dtype)
    later: Any = None
    weights = dense(plan, w_hh.transposed()) if layer.fused and steps > 1 else dense(plan, w_hh)
    for t in layer.order[::-1]:
        fused = layer.fused and later is not None
        values: dict[str, Any] = {"products": add_product(plan, through, later, w_hh) if later and not fused else None}
        values |= {"vectors": later, "gy": _at(gy, t), "gates": _at(gates, t), "dh": dh, "dc": dc}
        values |= {"old_state": _at(cs[0] if cs else hs, t + reverse), "of_x": _at(of_x, t), "of_h": _at(of_h, t)}
        layer.launch("recurrent_step_backward", _BACKWARD, t, fused, blocks_for(layer.size, _TILE), weights, **values)
        later = _at(of_h, t)

    x_rows, h_rows = as_rows(plan, of_x), as_rows(plan, of_h)
    found: list = [None] * 7
    if needs[0]:
        found[0] = plan.output(x.shape, dtype)
        add_product(plan, as_rows(plan, found[0]), x_rows, w_ih)
    if needs[1]:
        add_loop(plan, ADD, [dh, add_product(plan, through, later, w_hh)], [dh])
    found[1:3] = dh if needs[1] else None, dc if needs[2] else None
    if needs[3]:
        inputs = x if layer.lengths is None else _without_padding(plan, x, layer.lengths)
        found[3] = add_product(plan, plan.output(w_ih.shape, dtype), x_rows.transposed(), as_rows(plan, inputs))
    if needs[4]:
        entering = hs.view((steps * layer.batch, layer.size), start=reverse * hs.strides[0])
        found[4] = add_product(plan, plan.output(w_hh.shape, dtype), h_rows.transposed(), entering)
    found[5] = add_column_sums(plan, x_rows) if needs[5] else None
    found[6] = add_column_sums(plan, h_rows) if needs[6] else None
    return (*found, slopes[0], slopes[-1]) if products else tuple(found)


def _without_padding(plan: Plan, x: Buffer, lengths: Buffer) -> Buffer:
    """x (T, B, I) with zeros past each length, where it may hold NaN."""
    result, steps = plan.scratch(x.shape, x.dtype), plan.table(np.arange(x.shape[0]))
    add_loop(plan, _IF_ACTIVE, [x, steps.view((steps.size, 1, 1)), lengths.view((lengths.size, 1))], [result])
    return result

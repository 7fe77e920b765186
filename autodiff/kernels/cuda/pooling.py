"""Max and average pooling on channels-last arrays. Gradients gather from the windows, so they need no atomics."""

import math
from typing import Any

import numpy as np

from autodiff.kernels.buffers import channels_last
from autodiff.kernels.cuda import source
from autodiff.kernels.cuda.loops import dense
from autodiff.kernels.cuda.plans import Plan, blocks_for, planner
from autodiff.kernels.cuda.reductions import add_reduction
from autodiff.kernels.formula import COPY, Formula
from autodiff.kernels.strided import Buffer
from autodiff.kernels.windows import Axis, Windows

_QUOTIENT = Formula(lambda total, count: total / count, 2)

# `windows.Axis`, where a kernel of 0 is adaptive. A thread has LANES channels of one position in what it writes.
_PLACE = """
struct Axis {{
    Index size, windows;
    int kernel, stride, padding, dilation;
    __device__ Index start(Index o) const {{ return kernel ? o * stride - padding : (long long)o * size / windows; }}
    __device__ Index taps(Index o) const {{
        return kernel ? kernel : ((o + 1LL) * size + windows - 1) / windows - start(o);
    }}
    __device__ Index first_over(Index i) const {{
        const Index reach = i + padding - (kernel - 1) * dilation;
        return !kernel ? (long long)i * windows / size : reach > 0 ? (reach + stride - 1) / stride : 0;
    }}
    __device__ Index stop_over(Index i) const {{
        return kernel ? min((i + padding) / stride + 1, windows) : ((i + 1LL) * windows + size - 1) / size;
    }}
    __device__ Index counted(Index o) const {{
        const Index stop = start(o) + taps(o);
        return COUNTS_PADDING ? min(stop, size + padding) - start(o) : min(stop, size) - max(start(o), Index(0));
    }}
}};
const Axis a{axes[0]}, b{axes[1]}, c{axes[2]};
const auto divisor = [&](Index p, Index q, Index r) {{
    return T(chosen_divisor ? chosen_divisor : a.counted(p) * b.counted(q) * c.counted(r));
}};
if (THREAD >= count) return;
Count rest = THREAD;
const auto next = [&](Count length) {{ const Index part = rest % length; rest /= length; return part; }};
const Index channel = next(channels / LANES) * LANES, w = next(c.{extent}), v = next(b.{extent}), u = next(a.{extent});
const Index image = rest;
Pack<T, LANES> result = {{}};
#define EACH_LANE UNROLLED for (int lane = 0; lane < LANES; lane++)
#define EACH_TAP(axis, o, i) UNROLLED for (Index tap = 0; tap < axis.taps(o); tap++) \\
    if (const Index i = axis.start(o) + tap * axis.dilation; i >= 0 && i < axis.size)
#define EACH_WINDOW(axis, i, o) for (Index o = axis.first_over(i); o < axis.stop_over(i); o++)
"""
_OVER_TAPS = """
EACH_TAP(a, u, i) EACH_TAP(b, v, j) EACH_TAP(c, w, k) {{
    const Index position = (i * b.size + j) * c.size + k;
    const auto values = load<LANES>(x + (image * a.size * b.size * c.size + position) * channels + channel);
    {}
}}
"""
_OVER_WINDOWS = """
EACH_WINDOW(a, u, p) EACH_WINDOW(b, v, q) EACH_WINDOW(c, w, r) {{
    const Index at = (((image * a.windows + p) * b.windows + q) * c.windows + r) * channels + channel;
    const auto values = load<LANES>(x + at);
    {}
}}
"""
_MAX = (
    "Pack<int, LANES> winners; EACH_LANE winners.v[lane] = -1;"
    + _OVER_TAPS.format("""EACH_LANE {
        const T value = values.v[lane];
        if (winners.v[lane] < 0 || value > result.v[lane] || value != value)
            result.v[lane] = value, winners.v[lane] = position;
    }""")
    + "store(positions + THREAD * LANES, winners);"
)
_MAX_BACKWARD = _OVER_WINDOWS.format("""const auto winners = load<LANES>(positions + at);
    EACH_LANE if (winners.v[lane] == (u * b.size + v) * c.size + w) result.v[lane] += values.v[lane];""")
_AVERAGE = (
    _OVER_TAPS.format("EACH_LANE result.v[lane] += values.v[lane];") + "EACH_LANE result.v[lane] /= divisor(u, v, w);"
)
_AVERAGE_BACKWARD = _OVER_WINDOWS.format("EACH_LANE result.v[lane] += values.v[lane] / divisor(p, q, r);")


def _pooled(plan: Plan, name: str, body: str, x: Buffer, windows: Windows, back: bool, **others: Any) -> Buffer:
    """An output with what `body` leaves in `result` at each window or, going `back`, at each position of the input."""
    order = channels_last(x.ndim)
    y = plan.output((*x.shape[:2], *(windows.input_shape if back else windows.output_shape)), x.dtype, order)
    lanes = source.lanes_for([y.view(y.shape[1:2])])
    axes = ["{1, 1, 1, 1, 0, 1}"] * (3 - len(windows.axes))
    sizes = {"count": y.size // lanes, "channels": x.shape[1], "chosen_divisor": windows.divisor_override or 0}
    for n, axis in enumerate(windows.axes):
        axes.append(f"{{size{n}, windows{n}, {axis.kernel or 0}, {axis.stride}, {axis.padding}, {axis.dilation}}}")
        sizes |= {f"size{n}": axis.size, f"windows{n}": axis.windows}
    body = (
        _PLACE.format(axes=axes, extent="size" if back else "windows") + body + "\nstore(y + THREAD * LANES, result);"
    )
    fixed = {"T": x.dtype, "LANES": str(lanes), "COUNTS_PADDING": bool(windows.count_include_pad)}
    plan.launch(name, body, blocks_for(y.size // lanes), x=dense(plan, x, order), y=y, **fixed, **sizes, **others)
    return y


@planner
def max_pool(plan: Plan, x: Buffer, *, windows: Windows) -> tuple[Buffer, Buffer]:
    positions = plan.output((*x.shape[:2], *windows.output_shape), np.dtype(np.int32), channels_last(x.ndim))
    return _pooled(plan, "max_pool", _MAX, x, windows, False, positions=positions), positions


@planner
def max_pool_backward(plan: Plan, g: Buffer, positions: Buffer, *, windows: Windows) -> Buffer:
    positions = dense(plan, positions, channels_last(g.ndim))
    return _pooled(plan, "max_pool_backward", _MAX_BACKWARD, g, windows, True, positions=positions)


@planner
def avg_pool(plan: Plan, x: Buffer, *, windows: Windows) -> Buffer:
    if windows.axes != tuple(Axis(size, 1) for size in x.shape[2:]):
        return _pooled(plan, "avg_pool", _AVERAGE, x, windows, False)
    # One window for each image has too much work for one thread.
    y = plan.output((*x.shape[:2], *windows.output_shape), x.dtype, channels_last(x.ndim))
    add_reduction(plan, "sum", COPY, [x], [y], _QUOTIENT, [plan.table(math.prod(x.shape[2:]))])
    return y


@planner
def avg_pool_backward(plan: Plan, g: Buffer, *, windows: Windows) -> Buffer:
    return _pooled(plan, "avg_pool_backward", _AVERAGE_BACKWARD, g, windows, True)

"""The paths that optimizers take over a function of two numbers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import autodiff as ad
from autodiff.core import Operand, Tensor
from autodiff.counts import require_count
from autodiff.inspection.text import Table, short

from .base import Plot, add_legend, finite_range, spans_decades, sparkline

_GRID, _CONTOURS = 60, 16
# A path that stays this many times higher than its start has diverged.
_DIVERGED = 10
# The plot of values stops at this share of the first, or one fast path would flatten all the others.
_LEAST_SHOWN = 1e-16


def _value(function: Callable, point: Operand) -> float:
    with ad.no_grad():
        return function(ad.tensor(point, dtype=ad.float64)).item()


def _path(function: Callable, make_optimizer: Callable, start: np.ndarray, steps: int) -> np.ndarray:
    """Rows of (x, y, value), up to the last finite one."""
    point = ad.tensor(start, requires_grad=True)
    optimizer = make_optimizer([point])

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = function(point)
        value.backward()
        return value

    rows = [(*start, _value(function, start))]
    for _ in range(steps):
        optimizer.step(closure)
        row = (*point.tolist(), _value(function, point.tolist()))
        if not np.isfinite(row).all():
            break
        rows.append(row)
    return np.array(rows)


def _tame(path: np.ndarray) -> np.ndarray:
    """A path without the end from which it never comes back down."""
    wild = path[:, 2] > path[0, 2] + _DIVERGED * (abs(path[0, 2]) + 1)
    return path[: np.flatnonzero(~wild)[-1] + 1]


def optimizer_paths(
    function: Callable[[Tensor], Tensor],
    optimizers: Mapping[str, Callable],
    start: Sequence[float],
    steps: int = 100,
    *,
    bounds: Sequence[Sequence[float]] | None = None,
) -> Plot:
    """Each optimizer's path over the contours of `function`, which takes a tensor (2,), and its values by step.

    `optimizers` maps names to functions such as `lambda parameters: optim.SGD(parameters, lr=0.1)`. `bounds` is
    ((left, right), (bottom, top)). `data` has each path as rows of (x, y, value); a path ends where it overflows.
    """
    require_count("optimizer_paths", "steps", steps)
    first = np.array(start, np.float64)
    if first.shape != (2,) or not optimizers or (bounds is not None and np.shape(bounds) != (2, 2)):
        raise ValueError(
            f"optimizer_paths: needs an optimizer, a start (x, y) and 2 bounds each, got {start}, {bounds}"
        )
    paths = {name: _path(function, make, first, steps) for name, make in optimizers.items()}

    def paint(figure: Any) -> None:
        surface, descent = figure.subplots(1, 2, width_ratios=(3, 2))
        seen = np.concatenate([_tame(path) for path in paths.values()])
        low, high = seen[:, :2].min(0), seen[:, :2].max(0)
        margin = 0.2 * np.where(high > low, high - low, 5)
        limits = np.array([low - margin, high + margin]).T if bounds is None else bounds
        xs, ys = (np.linspace(begin, end, _GRID) for begin, end in limits)
        heights = np.array([[_value(function, (x, y)) for x in xs] for y in ys])
        bottom, top = finite_range(heights)
        if top > bottom:
            # Quantiles give valleys as many lines as walls.
            lines = np.unique(np.quantile(heights[np.isfinite(heights)], np.linspace(0.07, 1, _CONTOURS) ** 2))
            surface.contour(xs, ys, heights, lines, colors="0.75", linewidths=0.7, linestyles="solid")
        for name, path in paths.items():
            tame = _tame(path)
            label = f"{name} (diverges)" if len(tame) <= steps else name
            surface.plot(*path[: len(tame) + 1, :2].T, ".-", markersize=3, linewidth=1, label=label)
            descent.plot(tame[:, 2])
        surface.scatter(*first, color="black", zorder=3)
        surface.set(xlim=limits[0], ylim=limits[1], xlabel="x", ylabel="y", title="Paths")
        descent.set(xlabel="step", title="Value", yscale="log" if spans_decades(seen[:, 2]) else "linear")
        if descent.get_yscale() == "log" and seen[:, 2].min() < (floor := seen[0, 2] * _LEAST_SHOWN):
            descent.set_ylim(floor, 10 * seen[:, 2].max())
        descent.grid(alpha=0.3)
        add_legend(surface)

    rows = [
        [name, len(path) - 1, f"({short(path[-1, 0])}, {short(path[-1, 1])})", path[-1, 2], sparkline(path[:, 2])]
        for name, path in paths.items()
    ]
    return Plot(paths, Table(["optimizer", "steps", "end", "value", "curve"], rows), paint, (9, 4))

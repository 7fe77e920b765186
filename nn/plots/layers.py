"""How the sizes of gradients and activations change from layer to layer."""

import math
from collections import Counter
from typing import Any

import numpy as np

from autodiff import Tensor, dtypes
from autodiff.inspection.observer import tensors_in
from autodiff.inspection.tensors import faults, statistics
from autodiff.inspection.text import Table

from ..inspection.probing import probing
from ..module import Module
from .base import Plot, add_legend, name_the_ticks, spans_decades, sparkline

_PERCENTILES = (1, 25, 50, 75, 99)
_BINS = 16


def _width(layers: int) -> float:
    return min(11, 4.5 + 0.2 * layers)


def _mark(axes: Any, places: list[int], marker: str, colour: str, meaning: str) -> None:
    """Mark layers along the foot of the axes."""
    if places:
        foot = [0.03] * len(places)
        axes.plot(places, foot, marker, color=colour, label=meaning, transform=axes.get_xaxis_transform())


def _root_mean_square(tensor: Tensor) -> float:
    found = statistics(tensor._array)
    return math.hypot(found["mean"], found["std"]) if found else math.nan


def gradient_flow(model: Module) -> Plot:
    """After `backward`: the root mean square of each trainable parameter's gradient, beside that of its values."""
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if all(parameter.grad is None for parameter in named.values()):
        raise ValueError("gradient_flow: no parameter has a gradient; call backward first, and zero_grad after this")
    rows = [
        [name, None, _root_mean_square(parameter), "no gradient"]
        if parameter.grad is None
        else [name, _root_mean_square(parameter.grad), _root_mean_square(parameter), faults(parameter.grad._array)]
        for name, parameter in named.items()
    ]
    table = Table(["parameter", "gradient", "value", "faults"], rows, "Sizes are root mean squares.")

    def paint(figure: Any) -> None:
        axes = figure.add_subplot(title="Gradient flow", ylabel="root mean square")
        for column, style in (("gradient", "o-"), ("value", "+")):
            sizes = np.array([row[column] or math.nan for row in table.rows])
            axes.plot(sizes, style, label=column, markersize=4)
            if np.isfinite(sizes).any():
                axes.set_yscale("log")
        _mark(axes, [i for i, row in enumerate(table.rows) if not row["gradient"]], "v", "grey", "zero or none")
        broken = [i for i, row in enumerate(table.rows) if row["faults"] and row["gradient"] is not None]
        _mark(axes, broken, "X", "red", "NaN or inf")
        name_the_ticks(axes, list(named))
        axes.grid(alpha=0.3)
        add_legend(axes)

    return Plot(table.rows, table, paint, (_width(len(rows)), 4))


def _distribution(values: np.ndarray) -> list:
    """The columns of `activations` for one output."""
    found = statistics(values)
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        return [math.nan, math.nan, math.nan, "", faults(values), [math.nan] * len(_PERCENTILES)]
    shares = (finite - found["min"]) / (found["max"] - found["min"] or 1)
    shape, zeros = sparkline(np.histogram(shares, _BINS, (0, 1))[0]), 100 * float((values == 0).mean())
    return [found["mean"], found["std"], zeros, shape, faults(values), np.percentile(finite, _PERCENTILES).tolist()]


def activations(model: Module, *inputs: Any, kinds: type | tuple[type, ...] | None = None) -> Plot:
    """The distribution of each layer's output in `model(*inputs)`, run in the model's present mode and then undone.

    The layers are the modules of `kinds`, such as `nn.ReLU`; by default, those without children.
    """
    rows: list[list] = []
    calls: Counter[str] = Counter()

    def after(name: str, module: Module, output: Any) -> None:
        outputs = [x for x in tensors_in(output) if x.dtype in dtypes.FLOATING]
        if outputs and (isinstance(module, kinds) if kinds else not list(module.children())):
            calls[name] += 1
            again = f" ({calls[name]})" * (calls[name] > 1)
            rows.append([f"{name}{again}: {type(module).__name__}", *_distribution(outputs[0].numpy(force=True))])

    with probing(model, None, after):
        model(*inputs)
    if not rows:
        raise ValueError(f"activations: no layer{f' of {kinds}' if kinds else ''} gave a float tensor")
    columns = ["layer", "mean", "std", "% zero", "histogram", "faults"]
    data = Table([*columns, "percentiles"], rows).rows

    def paint(figure: Any) -> None:
        top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=(2, 1, 1))
        places, bands = range(len(data)), np.array([row["percentiles"] for row in data]).T
        top.vlines(places, bands[0], bands[4], linewidth=1)
        top.vlines(places, bands[1], bands[3], linewidth=5)
        top.plot(bands[2], "_", color="black", label="median, in the middle 50% and 98%")
        _mark(top, [i for i, row in enumerate(data) if row["faults"]], "X", "red", "NaN or inf")
        top.set(title="Activations", ylabel="value")
        add_legend(top)
        for axes, column in ((middle, "std"), (bottom, "% zero")):
            axes.plot([row[column] for row in data], ".-")
            axes.set_ylabel(column)
            axes.grid(alpha=0.3)
        middle.set_yscale("log" if spans_decades([row["std"] for row in data]) else "linear")
        bottom.set_ylim(-5, 105)
        name_the_ticks(bottom, [row["layer"] for row in data])

    return Plot(data, Table(columns, [row[:-1] for row in rows]), paint, (_width(len(rows)), 5.5))

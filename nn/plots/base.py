"""A plot: numbers, with a picture and a text made from them."""

import functools
import io
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.inspection.text import plotting_package, printable

_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 40
_MOST_TICKS = 40


class Plot:
    """Shows as a picture in a notebook and prints as text. `data` has its numbers, and `figure` is matplotlib's."""

    def __init__(self, data: Any, text: object, paint: Callable[[Any], None], size: tuple[float, float]) -> None:
        self.data, self._text, self._paint, self._size = data, text, paint, size

    @functools.cached_property
    def figure(self) -> Any:
        """The matplotlib figure. pyplot does not know of it, so it opens no window and needs no closing."""
        figure = plotting_package("matplotlib.figure").Figure(self._size, dpi=90, layout="constrained")
        self._paint(figure)
        return figure

    def save(self, path: str | os.PathLike) -> None:
        """Write the picture, in the format that the name ends in: .png, .svg or .pdf."""
        self.figure.savefig(path)

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.figure.savefig(file, format="png")
        return file.getvalue()

    def __repr__(self) -> str:
        return str(self._text)


def literal(name: object) -> str:
    """A name that matplotlib will not read as mathematics."""
    return printable(name).replace("$", r"\$")


def add_legend(axes: Any) -> None:
    """A legend of all the lines; by itself, matplotlib leaves out names that start with an underscore."""
    legend = axes.legend(axes.lines, ["name"] * len(axes.lines), fontsize="small")
    for text, line in zip(legend.get_texts(), axes.lines, strict=True):
        text.set_text(literal(line.get_label()))


def name_the_ticks(axes: Any, names: Sequence[str]) -> None:
    """Put names along the x axis, as many as fit."""
    places = range(0, len(names), -(-len(names) // _MOST_TICKS))
    axes.set_xticks(places, [literal(names[i]) for i in places], rotation=60, ha="right", fontsize="small")


def spans_decades(values: Sequence[float] | np.ndarray) -> bool:
    """Whether values are best seen on a logarithmic axis."""
    finite = np.asarray(values, float)[np.isfinite(values)]
    return bool(finite.size and finite.min() > 0 and finite.max() / 100 > finite.min())


def levels(values: Sequence[float] | np.ndarray, glyphs: str, low: float, high: float) -> str:
    """A glyph for each value, from the first at `low` to the last at `high`; "!" for a NaN or an infinity."""
    shares = [(value - low) / (high - low or 1) for value in map(float, values)]
    return "".join(glyphs[round(share * (len(glyphs) - 1))] if np.isfinite(share) else "!" for share in shares)


def finite_range(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The least and the greatest finite value; zeros if there is none."""
    finite = np.asarray(values)[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def sparkline(values: Sequence[float] | np.ndarray) -> str:
    """A curve in one line of text."""
    if not len(values):
        return ""
    with np.errstate(all="ignore"):  # a run that diverges shows as "!"
        means = [part.mean() for part in np.array_split(np.asarray(values, float), min(len(values), _MOST_BARS))]
    return levels(means, _BARS, *finite_range(means))

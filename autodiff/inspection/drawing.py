"""The graph as a picture: laid out by grandalf, and written as SVG."""

import itertools
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autodiff.autograd.engine import _node_of
from autodiff.core import Tensor
from autodiff.counts import is_count
from autodiff.grad_mode import enable_grad
from autodiff.inspection.folding import Box, folding
from autodiff.inspection.observer import tensors_in
from autodiff.inspection.stepping import Tape
from autodiff.inspection.text import escaped, plotting_package, printable
from autodiff.inspection.watching import facts_of, label, watch
from autodiff.ops.index.writes import undoing_writes

Point = tuple[float, float]
_FILLS = {
    "op": "#f1f3f5",
    "module": "#d0ebff",
    "leaf": "#d3f9d8",
    "constant": "#ffffff",
    "more": "#ffffff",
    "next": "#ffe066",
}
# In pixels, for a monospace font of 12.
_LETTER, _LINE, _PADDING, _GAP = 7.3, 14, 6, 22
_LONGEST_LINE = 48


def _clipped(line: str) -> str:
    line = printable(line)
    return line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 1] + "…"


def _size(box: Box) -> Point:
    widths = [sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in _clipped(line)) for line in box.lines]
    return max(widths) * _LETTER + 2 * _PADDING, len(box.lines) * _LINE + 2 * _PADDING


def _laid_out(boxes: list[Box]) -> tuple[dict[Box, Point], dict[tuple[Box, Box], list[Point]]]:
    """The centre of each box, and the bends of each edge (source, user), with inputs above outputs."""
    graphs, layouts = plotting_package("grandalf.graphs"), plotting_package("grandalf.layouts")
    vertices = {box: graphs.Vertex(box) for box in boxes}
    for box, vertex in vertices.items():
        vertex.view = layouts.VertexViewer(*_size(box))
    # Layers count from the output, which puts each leaf next to its first use rather than at the very top.
    edges = {(source, box): graphs.Edge(vertices[box], vertices[source]) for box in boxes for source in box.sources}
    centres: dict[Box, Point] = {}
    bends: dict[tuple[Box, Box], list[Point]] = {pair: [] for pair in edges}
    left = 0.0
    for part in graphs.Graph(list(vertices.values()), list(edges.values())).C:
        layout, order = layouts.SugiyamaLayout(part), {box: i for i, box in enumerate(boxes)}
        layout.xspace = layout.yspace = _GAP
        layout.dw = layout.dh = 0
        backwards = [edge for edge in part.sE if order[edge.v[0].data] < order[edge.v[1].data]]
        layout.init_all(roots=[], inverted_edges=backwards)
        layout.draw(N=4)
        views = [vertex.view for layer in layout.layers for vertex in layer]
        shift = left - min(view.xy[0] - view.w / 2 for view in views)
        left = shift + max(view.xy[0] + view.w / 2 for view in views) + _GAP
        centres |= {vertex.data: (vertex.view.xy[0] + shift, -vertex.view.xy[1]) for vertex in part.sV}
        for edge, passed in layout.ctrls.items():
            points = []
            for rank in sorted(passed)[-2:0:-1]:
                (x, y), reach = passed[rank].view.xy, max(vertex.view.h for vertex in layout.layers[rank]) / 2
                points += [(x + shift, -y - reach), (x + shift, -y + reach)]
            bends[edge.v[1].data, edge.v[0].data] = points[::-1] if edge in backwards else points
    return centres, bends


def _edge(source: Box, user: Box, centres: dict[Box, Point], bends: list[Point]) -> str:
    """A curve between the facing sides of two boxes. One that runs upwards, as in a rolled loop, is dashed."""
    sign = 1 if centres[user][1] > centres[source][1] else -1

    def port(box: Box, side: int, towards: Point) -> Point:
        (x, y), (width, height) = centres[box], _size(box)
        lean = max(-0.35 * width, min(0.35 * width, (towards[0] - x) / 4))
        return x + lean + (sign < 0) * _PADDING, y + side * height / 2

    way = [centres[source], *bends, centres[user]]
    points = [port(source, sign, way[1]), *bends, port(user, -sign, way[-2])]
    # The curve ends straight, under the arrowhead.
    tip = points.pop()
    points.append((tip[0], tip[1] - 6 * sign))
    path = f"M{points[0][0]:.0f},{points[0][1]:.0f}"
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        path += f"C{x0:.0f},{(y0 + y1) / 2:.0f} {x1:.0f},{(y0 + y1) / 2:.0f} {x1:.0f},{y1:.0f}"
    dashes = ' stroke-dasharray="4 3"' if sign < 0 else ""
    head = f'<path d="M{tip[0]:.0f},{tip[1]:.0f}l-3.5,{-7 * sign}h7z" fill="#495057"/>'
    return f'<path d="{path}" fill="none" stroke="#495057"{dashes}/>{head}'


def _box(box: Box, centre: Point) -> str:
    (x, y), (width, height) = centre, _size(box)
    top = y - height / 2
    shape = f'<rect x="{x - width / 2:.0f}" y="{top:.0f}" width="{width:.0f}" height="{height:.0f}" rx="5"'
    texts = []
    for i, line in enumerate(box.lines):
        style = ' font-weight="bold"' if i == 0 else ' fill="#c92a2a"' if line.startswith("grad ") else ""
        baseline = top + _PADDING + (i + 0.8) * _LINE
        texts.append(f'<text x="{x:.0f}" y="{baseline:.0f}"{style}>{escaped(_clipped(line))}</text>')
    title = f"<title>{escaped(' | '.join(box.lines))}</title>"
    return f'<g>{title}{shape} fill="{_FILLS[box.kind]}" stroke="#868e96"/>{"".join(texts)}</g>'


class Drawing:
    """A graph, which shows as SVG in a notebook and prints as a list of its boxes."""

    def __init__(self, boxes: list[Box]) -> None:
        self.boxes = boxes

    def __repr__(self) -> str:
        numbers = {box: f"[{i}]" for i, box in enumerate(self.boxes)}
        lines = []
        for box, number in numbers.items():
            sources = ["←", *map(numbers.__getitem__, box.sources)] if box.sources else []
            lines.append(" ".join([number, printable(" | ".join(box.lines)), *sources]))
        return "\n".join(lines)

    def svg(self) -> str:
        """The picture, as an SVG document."""
        centres, bends = _laid_out(self.boxes)
        corners = [point for points in bends.values() for point in points]
        for box, (x, y) in centres.items():
            corners += [(x + side * _size(box)[0] / 2, y + side * _size(box)[1] / 2) for side in (-1, 1)]
        xs, ys = zip(*corners, strict=True)
        left, top = round(min(xs)) - _PADDING, round(min(ys)) - _PADDING
        width, height = round(max(xs)) + _PADDING - left, round(max(ys)) + _PADDING - top
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="{left} {top} {width} {height}" class="tex2jax_ignore mathjax_ignore" '
            'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="12" text-anchor="middle">',
            f'<rect x="{left}" y="{top}" width="{width}" height="{height}" fill="white"/>',
            *(_edge(*pair, centres, points) for pair, points in bends.items()),
            *(_box(box, centres[box]) for box in self.boxes),
        ]
        return "\n".join([*parts, "</svg>"])

    _repr_svg_ = svg

    def save(self, path: str | os.PathLike) -> None:
        """Write the picture to an .svg file."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"save: a drawing is SVG, so the name must end in .svg, got {str(path)!r}")
        Path(path).write_text(self.svg(), encoding="utf-8")


def _shown_as_input(value: Any) -> Any:
    """A tensor with no history shows only if it has a label, which the caller's own must not get."""
    if not isinstance(value, Tensor) or value.requires_grad:
        return value
    return label(value.detach(), getattr(value, "label", "input"))


def draw(
    subject: Any,
    *inputs: Any,
    labels: Mapping[str, Any] | None = None,
    depth: int | None = None,
    max_boxes: int = 40,
) -> Drawing:
    """The graph behind a tensor or several, of a `tape` as far as it has stepped, or of `subject(*inputs)`.

    A model or a function runs under `watch`, and what it writes in place is undone. Module calls `depth` levels
    below the outermost become one box each, and a depth beyond them all shows the ops. By default the graph folds,
    and then rolls up its loops, until it fits in `max_boxes`; what still does not fit is cut off, oldest first.
    `labels` names tensors, and may be `locals()`.
    """
    if not (is_count(max_boxes, 1) and (depth is None or is_count(depth, 0))):
        raise ValueError(f"draw: needs whole numbers max_boxes >= 1 and depth >= 0, got {max_boxes!r} and {depth!r}")
    if callable(subject):
        with undoing_writes(), enable_grad(), watch():
            subject = subject(*map(_shown_as_input, inputs))
    elif inputs:
        raise TypeError(f"draw: inputs go with a model or a function, not a {type(subject).__name__}")
    if isinstance(subject, Tape):
        facts, gradients, next_node = subject.facts, subject.gradients or None, subject.next_node
    else:
        outputs = [x for x in tensors_in(subject) if x.requires_grad] or tensors_in(subject) or [subject]
        facts, gradients, next_node = facts_of([_node_of(x, "draw", "the output") for x in outputs], labels), None, None
    # Without a label, an input that requires grad would be counted among its first layer's parameters.
    for node in facts.keys() & {x._node for x in tensors_in(inputs)}:
        facts[node].label = facts[node].label or "input"
    return Drawing(folding(facts, depth, max_boxes).boxes(gradients, next_node, max_boxes))

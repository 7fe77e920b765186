"""Patterns: neighbouring ops that one kernel can do in fewer passes over memory.

A pattern takes a node and `source`, and gives the node that replaces it, or None. `source(value, op)` is the node
that made `value`, if its op is `op`, nothing else uses `value`, and its work can wait until now.
"""

from collections import Counter
from collections.abc import Callable

from autodiff.core import OPS
from autodiff.graph.fusion import without_dead_work
from autodiff.graph.nodes import Graph, OpNode
from autodiff.kernels import Buffer
from autodiff.ops.neural.convolution import conv, normalized_conv
from autodiff.ops.neural.normalization import ACTIVATIONS, batch_norm_eval

Source = Callable[[Buffer, object], OpNode | None]


def norm_in_convolution(node: OpNode, source: Source) -> OpNode | None:
    """Batch norm by fixed moments is the epilogue of the convolution before it."""
    if node.op is batch_norm_eval and (first := source(node.inputs[0], conv)):
        _, *norm, skip = node.inputs
        if all(norm):
            return OpNode(normalized_conv, first.options | node.options, [*first.inputs, skip, *norm], node.outputs)
    return None


def residual_in_convolution(node: OpNode, source: Source) -> OpNode | None:
    """That epilogue can add a residual."""
    for y, skip in (node.inputs, node.inputs[::-1]) if node.op is OPS["add"] else ():
        first = source(y, normalized_conv)
        if first and not (first.inputs[3] or first.options["activation"]) and y.is_like(skip):
            return OpNode(normalized_conv, first.options, [*first.inputs[:3], skip, *first.inputs[4:]], node.outputs)
    return None


def activation_in_convolution(node: OpNode, source: Source) -> OpNode | None:
    """And it can end in an activation."""
    first = node.op.name in ACTIVATIONS and node.op is OPS[node.op.name] and source(node.inputs[0], normalized_conv)
    if first and not first.options["activation"]:
        return OpNode(normalized_conv, first.options | {"activation": node.op.name}, first.inputs, node.outputs)
    return None


PATTERNS = [norm_in_convolution, residual_in_convolution, activation_in_convolution]


def rewritten(graph: Graph) -> Graph:
    """The graph with each pattern applied wherever it fits, and without the nodes that nothing needs."""
    outer = {*graph.given, *graph.results}
    nodes: list[OpNode] = []
    live = without_dead_work(graph.nodes, outer)
    uses = Counter(value for node in live for value in node.inputs)
    # Positions in `nodes`: of what made each value, and of the latest write to each block.
    made: dict[Buffer, int] = {}
    written: dict[int, int] = {}

    def source(value: Buffer, op: object) -> OpNode | None:
        if (at := made.get(value)) is None or nodes[at].op is not op or uses[value] > 1 or value.slot in outer:
            return None
        return nodes[at] if all(written.get(block, -1) < at for block in nodes[at].reads) else None

    for node in live:
        node = next(filter(None, (pattern(node, source) for pattern in PATTERNS)), node)
        made |= dict.fromkeys(node.outputs, len(nodes))
        written |= {value.slot: len(nodes) for value in node.overwrites}
        nodes.append(node)
    return graph._replace(nodes=without_dead_work(nodes, outer))

"""Patterns: chains of ops that one kernel can do in fewer passes over memory, with the same bits.

A chain takes its ops from these stages, in order, and each op's first input is the result of the one before:

    convolution or matrix product,  batch norm by given moments,  sum,  activation

It begins at one of the first two, and may leave out any. `rewritten` finds chains in a recorded graph, and
`deferral.py` among ops as they are called.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from autodiff.core import OPS, Op
from autodiff.dtypes import LAYER_FLOATS, NARROW_FLOATS
from autodiff.graph.formulas import formula_op, with_activations, with_sums
from autodiff.graph.fusion import without_dead_work
from autodiff.graph.nodes import Graph, OpNode
from autodiff.kernels import Buffer
from autodiff.ops.neural.attention import attention
from autodiff.ops.neural.convolution import conv
from autodiff.ops.neural.epilogues import ACTIVATIONS, fused_conv, fused_linear, fused_matmul, fused_norm
from autodiff.ops.neural.linear import linear
from autodiff.ops.neural.normalization import batch_norm_eval
from autodiff.ops.product.products import _matmul


class Link(NamedTuple):
    """One op of a chain. Unless it comes first, its first input stands for the result of the link before."""

    op: Any
    options: dict
    inputs: list


PRODUCT, NORM, SUM, ACTIVATION = range(4)
STAGES: dict[Op, int] = {conv: PRODUCT, linear: PRODUCT, _matmul: PRODUCT, batch_norm_eval: NORM, OPS["add"]: SUM}
STAGES |= {function.op: ACTIVATION for function in ACTIVATIONS.values()} | {formula_op: ACTIVATION}
# For each op that can begin a chain, the op that does the whole of it.
FUSED_FORMS: dict[Op, Op] = {conv: fused_conv, linear: fused_linear, _matmul: fused_matmul, batch_norm_eval: fused_norm}


def follows(op: Op, last: Op, y: Any, term: Any) -> bool:
    """Whether `op` can join a chain whose `last` op gives y; a sum adds `term`. Only shapes and dtypes are read."""
    stage = STAGES[op]
    if stage <= STAGES.get(last, ACTIVATION) or (last is _matmul and not _is_matrix(y)):
        return False
    if stage == NORM:  # the channels must be the product's columns
        return last is conv or _is_matrix(y)
    if stage == SUM:
        return term.dtype == y.dtype and (term.shape == y.shape or _is_bias(term, y, last))
    return True


def _is_matrix(y: Any) -> bool:
    return len(y.shape) == 2 and y.dtype in LAYER_FLOATS


def _is_bias(term: Any, y: Any, last: Op) -> bool:
    """Whether `term` has one number for each column of y, which is a product."""
    axis = 1 - len(y.shape) if last is conv else -1
    has_axis = STAGES[last] == PRODUCT and -axis <= len(term.shape) <= len(y.shape)
    return has_axis and term.size == term.shape[axis] == y.shape[axis]


def fused(chain: Sequence[Link]) -> tuple[Any, dict, list]:
    """A chain as one op, with its options and its inputs."""
    first, options, inputs = chain[0]
    options, inputs = {**options, "activation": None}, [None, *inputs]
    for op, its_options, its_inputs in chain[1:]:
        stage = STAGES[op]
        if stage == NORM:
            options |= its_options
            inputs += its_inputs[1:]
        elif stage == SUM:
            inputs[0] = its_inputs[1]
        else:
            options["activation"] = its_options.get("formula", op.name)
    return FUSED_FORMS[first], options, inputs


def rewritten(graph: Graph, same_bits: bool = False) -> Graph:
    """The graph with each chain as one node, and without the nodes that nothing needs.

    With `same_bits` it has only the chains above, and not those of 16-bit floats, which would be rounded only once.
    """
    graph = _pruned(graph)
    if not same_bits:
        graph = _with_needed_weights(graph)
    if any(node.op in FUSED_FORMS for node in graph.nodes):
        leaders = {op for op, stage in STAGES.items() if stage < ACTIVATION}
        graph = _with_chains(graph if same_bits else _pruned(with_activations(graph, leaders)), same_bits)
    return graph if same_bits or (summed := with_sums(graph)) is graph else _pruned(summed)


def _pruned(graph: Graph) -> Graph:
    return graph._replace(nodes=without_dead_work(graph.nodes, {*graph.given, *graph.results}))


def _with_needed_weights(graph: Graph) -> Graph:
    """Attention that was spelled out is a plain product again, where its weights are computed anyway."""
    if not (found := [node for node in graph.nodes if node.op is attention and node.parts]):
        return graph
    made = set().union(*(node.writes for node in graph.nodes))
    plain = {x: OpNode(_matmul, {}, x.parts[0].inputs, x.outputs) for x in found if x.parts[0].inputs[0].slot in made}
    return _pruned(graph._replace(nodes=[plain.get(node, node) for node in graph.nodes]))


def _with_chains(graph: Graph, same_bits: bool) -> Graph:
    outer, live = {*graph.given, *graph.results}, graph.nodes
    nodes: list[OpNode] = []
    uses = Counter(value for node in live for value in node.inputs)
    # For a value that nothing but one node uses: the chain that gives it, and where that ends in `nodes`.
    chains: dict[Buffer, tuple[list[Link], int]] = {}
    # For each block, where in `nodes` it was last written.
    written: dict[int, int] = {}

    def chain_to(node: OpNode) -> list[Link]:
        for inputs in (node.inputs, node.inputs[::-1]) if STAGES[node.op] == SUM else (node.inputs,):
            chain, end = chains.get(inputs[0], ([], 0))
            can_wait = chain and all(written.get(block, -1) < end for block in nodes[end].reads | nodes[end].writes)
            if can_wait and follows(node.op, chain[-1].op, inputs[0], inputs[-1]):
                return [*chain, Link(node.op, node.options, inputs)]
        return [Link(node.op, node.options, node.inputs)] if node.op in FUSED_FORMS else []

    for node in live:
        if node.op in STAGES and (chain := chain_to(node)):
            (result,) = node.outputs
            if uses[result] == 1 and result.slot not in outer and not (same_bits and result.dtype in NARROW_FLOATS):
                chains[result] = chain, len(nodes)
            node = OpNode(*fused(chain), node.outputs) if len(chain) > 1 else node
        written |= {value.slot: len(nodes) for value in node.overwrites}
        nodes.append(node)
    # A formula that no kernel has taken is its ops again, which may join other loops.
    nodes = [part for node in nodes for part in (node.parts if node.op is formula_op else [node])]
    return _pruned(graph._replace(nodes=nodes))

"""Elementwise ops of a graph, gathered into one formula that a neighbouring kernel applies.

A sum computes its terms as it goes, and never stores them. A product or a normalisation applies any function of its
result alone, such as a GELU that is spelled out, while that is in the cache.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import OPS, Array, Op, array_op
from autodiff.dtypes import KERNEL_FLOATS
from autodiff.graph.fusion import chained
from autodiff.graph.nodes import Graph, OpNode
from autodiff.kernels import Buffer, Formula, Loop, tuning
from autodiff.ops.elementwise import Elementwise, RuleOp
from autodiff.ops.neural.epilogues import ACTIVATIONS
from autodiff.ops.reduce.reductions import geometry, quotient

_SUM, _MEAN = OPS["sum"], OPS["mean"]


@array_op("formula")
def formula_op(x: Array, *, formula: Formula) -> Array:
    """Several elementwise ops, of one array."""
    return kernels.evaluate(formula, x)


@array_op("fused_sum")
def fused_sum(*values: Array, formula: Formula, dims: tuple[int, ...], keepdim: bool, is_mean: bool) -> Array:
    """The sum or the mean of a formula of arrays that broadcast together."""
    axes, terms, _ = geometry(np.broadcast_shapes(*(x.shape for x in values)), dims)
    total = kernels.sum_of(formula, *values, axes=axes)
    total = total if keepdim else total.squeeze(dims)
    return quotient(total, total.dtype.type(terms)) if is_mean else total


def _formula_of(node: OpNode) -> Formula | None:
    """The formula of a node that is one native loop, on floats of a dtype that it computes in and on truth values."""
    if not isinstance(node.op, Elementwise | RuleOp) or node.options or [*map(type, node.steps or ())] != [Loop]:
        return None
    dtypes = {x.dtype for x in (*node.inputs, *node.outputs)} - {np.dtype(bool)}
    return node.op.formula if len(dtypes) == 1 and dtypes <= KERNEL_FLOATS else None


@functools.lru_cache(tuning.PLANS_PER_KERNEL)
def _constant(digits: str) -> Formula:
    """A number, as `float.hex` spells it, in the dtype of the formula's input."""
    return Formula(lambda x: x.apply("constant", lambda x, c: x.dtype.type(c), (x, float.fromhex(digits))), 1)


@functools.lru_cache(tuning.PLANS_PER_KERNEL)
def _with_one_result(formula: Formula) -> Formula:
    return Formula(lambda *values: formula.function(*values)[0], formula.arity)


def _composed(nodes: Sequence[OpNode], inputs: Sequence[Buffer], constants: dict[Buffer, float]) -> Formula:
    """The last node's result, as a formula of `inputs`."""
    numbers = {x: number for number, x in enumerate([*inputs, *constants, *(node.outputs[0] for node in nodes)])}
    calls: list = [(_constant(value.hex()), (0,), (numbers[x],), (x.dtype,)) for x, value in constants.items()]
    for node in nodes:
        (y,) = node.outputs
        calls.append((_formula_of(node), tuple(map(numbers.get, node.inputs)), (numbers[y],), (y.dtype,)))
    return _with_one_result(chained(tuple(calls), len(inputs), (len(numbers) - 1,)))


class _Uses:
    """Which nodes read each block of a graph, and where in it each is overwritten."""

    def __init__(self, graph: Graph) -> None:
        self.blocks, self._written = graph.draft.blocks, graph.draft.written
        # None stands for the caller.
        self.readers: dict[int, set] = defaultdict(set, {block: {None} for block in (*graph.given, *graph.results)})
        self.writes: dict[int, list[int]] = defaultdict(list)
        self.places = {node: at for at, node in enumerate(graph.nodes)}
        for node, at in self.places.items():
            for block in node.reads:
                self.readers[block].add(node)
            for x in node.overwrites:
                self.writes[x.slot].append(at)

    def are_all_in(self, x: Buffer, nodes: Collection[OpNode]) -> bool:
        """Whether nothing but these nodes has anything to do with a value."""
        return x.slot not in self.writes and self.readers[x.slot].issubset(nodes)

    def is_constant(self, x: Buffer) -> bool:
        """Whether a value is one float, the same in each call."""
        values = self.blocks[x.slot].values
        return values is not None and values.size == 1 and x.dtype in KERNEL_FLOATS and x.slot not in self._written


def with_activations(graph: Graph, leaders: Collection[Op]) -> Graph:
    """The graph with one `formula_op` for the ops that take nothing but a result of one of the `leaders`."""
    uses, roots, groups = _Uses(graph), dict[Buffer, Buffer](), defaultdict[Buffer, list[OpNode]](list)
    for node in graph.nodes:
        varying = {roots.get(x) for x in node.inputs if not uses.is_constant(x)} if _formula_of(node) else set()
        if len(varying) == 1 and (root := varying.pop()) and node.outputs[0].shape == root.shape:
            roots[node.outputs[0]] = root
            groups[root].append(node)
        elif node.op in leaders and (y := node.outputs[0]).size >= tuning.FUSED_ELEMENTS and y.dtype in KERNEL_FLOATS:
            roots |= {} if uses.blocks[y.slot].on_gpu else {y: y}
    replaced: dict[OpNode, OpNode] = {}
    for root, group in groups.items():
        if len(group) == 1 and group[0].op.name in ACTIVATIONS:
            continue
        *inner, last = [root, *(node.outputs[0] for node in group)]
        if (
            len(group) <= tuning.MOST_FUSED
            and last.dtype == root.dtype
            and all(uses.are_all_in(x, group) for x in inner)
        ):
            given = (x for node in group for x in node.inputs if x not in roots)
            formula = _composed(group, [root], {x: uses.blocks[x.slot].values.item() for x in given})
            replaced[group[-1]] = OpNode(formula_op, {"formula": formula}, [root], [last], parts=group)
    return graph._replace(nodes=[replaced.get(node, node) for node in graph.nodes])


def with_sums(graph: Graph) -> Graph:
    """The graph with one `fused_sum` for each large sum or mean, and the ops that only it needs."""
    sums = [x for x in graph.nodes if x.op in (_SUM, _MEAN) and x.inputs[0].size >= tuning.SUMMED_ELEMENTS]
    if not (sums := [*filter(_has_long_rows, sums)]):
        return graph
    uses, makers = _Uses(graph), {node.outputs[0]: node for node in graph.nodes if _formula_of(node)}
    replaced = {node: fused for node in sums if (fused := _summing(node, uses, makers))}
    return graph._replace(nodes=[replaced.get(node, node) for node in graph.nodes])


def _has_long_rows(node: OpNode) -> bool:
    """Whether the fastest axes of a sum's input, all summed or all kept, fill a vector."""
    (x,), axes = node.inputs, geometry(node.inputs[0].shape, node.options["dims"]).axes
    fastest = [axis for axis in reversed(x.order) if x.shape[axis] > 1]
    _, run = next(itertools.groupby(fastest, axes.__contains__))
    return math.prod(x.shape[axis] for axis in run) >= tuning.SUMMED_WIDTH


def _summing(total: OpNode, uses: _Uses, makers: dict[Buffer, OpNode]) -> OpNode | None:
    (terms,), group, end = total.inputs, list[OpNode](), uses.places[total]
    inputs: dict[Buffer, None] = {terms: None}

    def may_join(x: Any) -> bool:
        if x not in makers or x.shape != terms.shape or not uses.are_all_in(x, [total, *group]):
            return False
        start = uses.places[makers[x]]
        return not any(start < at < end for block in makers[x].reads for at in uses.writes.get(block, ()))

    while len(group) < tuning.MOST_FUSED and (x := next(filter(may_join, inputs), None)):
        group.append(makers[x])
        del inputs[x]
        inputs |= dict.fromkeys(makers[x].inputs)
    # With more inputs, a loop beside it would often have read them anyway.
    is_lean = sum(x.size == terms.size for x in inputs) <= tuning.SUMMED_OPERANDS and terms.dtype in KERNEL_FLOATS
    if not group or not is_lean or uses.blocks[terms.slot].on_gpu or max(x.size for x in inputs) < terms.size:
        return None
    group.sort(key=uses.places.__getitem__)
    options = {"formula": _composed(group, [*inputs], {}), **total.options, "is_mean": total.op is _MEAN}
    return OpNode(fused_sum, options, [*inputs], total.outputs)

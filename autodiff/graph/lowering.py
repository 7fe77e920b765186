"""Lowering: from ops to launches, loops and Python calls, by running each op on planned arrays.

Kernels choose the layouts of their results, and the next op depends on those. So a recording lowers each op as it runs,
and only the nodes that patterns have made since are left for `lowered`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autodiff import kernels
from autodiff.graph.nodes import Graph, OpNode
from autodiff.kernels import Draft, Planned, Step, moved


def traced(
    draft: Draft, op: Any, options: dict, function: Callable, arrays: Sequence[Planned | None], native: bool, acts: bool
) -> tuple[OpNode, Any]:
    """The lowered node for an op, and its planned result. `function` computes it, as in `Draft.add`."""
    result = draft.add(op.name, function, arrays, native, acts)
    results = result if isinstance(result, tuple | list) else [] if result is None else [result]
    inputs, outputs = [x if x is None else x.buffer for x in arrays], [x if x is None else x.buffer for x in results]
    written = {block for step in draft.steps for block in step.writes}
    draft.written |= written
    return OpNode(op, options, inputs, outputs, [x for x in inputs if x and x.slot in written], draft.steps), result


def _steps(draft: Draft, node: OpNode) -> list[Step]:
    """Lower a node with one output. Its op is planned on stand-ins for arrays that are gone by now."""
    arrays = [x and draft.stand_in(x) for x in node.inputs]
    first, result = traced(draft, node.op, node.options, partial(node.op.forward, **node.options), arrays, True, False)
    (made,), (wanted,), steps = first.outputs, node.outputs, draft.steps
    if made.is_like(wanted) and made.nbytes == draft.blocks[made.slot].nbytes == draft.blocks[wanted.slot].nbytes:
        return [moved(step, lambda x: x.placed(wanted.slot) if x.slot == made.slot else x) for step in steps]
    # The ops after it were lowered for another layout.
    draft.add(node.op.name, kernels.copy_into, [draft.stand_in(wanted), result])
    return steps + draft.steps


def lowered(graph: Graph) -> list[Step]:
    """The steps of all the nodes, in order."""
    draft = graph.draft
    draft.is_dry = True
    try:
        return [step for node in graph.nodes for step in (_steps(draft, node) if node.steps is None else node.steps)]
    finally:
        draft.is_dry = False

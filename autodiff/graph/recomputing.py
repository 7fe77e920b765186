"""`checkpoint` in a graph: later nodes read a segment's inner values from copies of the nodes that made them.

The copies run just before their first reader, so the originals' memory is free from the end of the segment on. A node
that draws, checks or writes outside memory is not copied, nor is one whose inputs have changed: its results are kept.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from autodiff.graph.nodes import OpNode
from autodiff.kernels import Buffer, Draft, moved


class Segment(NamedTuple):
    """The nodes of a checkpointed call, and the blocks that it has made and does not return."""

    nodes: list[OpNode]
    inner: set[int]


def _writes(node: OpNode) -> set[int]:
    return {block for step in node.steps or () for block in step.writes}


def _reads(node: OpNode) -> set[int]:
    return node.reads.union(*(part.reads for part in (*(node.steps or ()), *node.parts)))


def _recomputable(segment: Segment, since: Sequence[OpNode], after: Sequence[OpNode]) -> set[int]:
    """The inner blocks that copies would fill alike, if they ran once the nodes `since` the segment's start have."""
    last_write = {block: i for i, node in enumerate(since) for block in _writes(node)}
    blocks = {block for block in segment.inner if last_write.get(block, len(since)) < len(segment.nodes)}
    blocks.difference_update(*map(_writes, after))
    effects = [(i, node.acts, _reads(node), _writes(node)) for i, node in enumerate(segment.nodes)]
    size = -1
    while size != len(blocks):
        size = len(blocks)
        for i, acts, reads, writes in effects:
            if acts or not writes <= blocks or any(last_write.get(block, -1) >= i for block in reads - blocks):
                blocks -= writes
    return blocks


def _moved(node: OpNode, slots: dict[int, int]) -> OpNode:
    def change(value: Any) -> Buffer:
        return replace(value, slot=slots[value.slot]) if value and value.slot in slots else value

    inputs, outputs, overwrites = ([*map(change, side)] for side in (node.inputs, node.outputs, node.overwrites))
    steps = node.steps and [moved(step, change) for step in node.steps]
    parts = [_moved(part, slots) for part in node.parts]
    return replace(node, inputs=inputs, outputs=outputs, overwrites=overwrites, steps=steps, parts=parts)


def recomputed(
    draft: Draft, segments: Sequence[Segment], done: list[OpNode], nodes: list[OpNode], outer: Collection[int]
) -> list[OpNode]:
    """`nodes`, with copies of the segments' nodes, which are among them or among those that are `done` by then."""
    every = done + nodes
    # The latest comes first, since its nodes are replaced where they read an earlier one's values.
    for segment in reversed(segments):
        segment = segment._replace(inner=segment.inner.difference(outer))
        start = every.index(segment.nodes[0])
        stop = max(start + len(segment.nodes), len(done))
        first = next((i for i in range(stop, len(every)) if not segment.inner.isdisjoint(_reads(every[i]))), None)
        if first is None:
            continue
        slots = {}
        for block in sorted(_recomputable(segment, every[start:first], every[first:])):
            slots[block] = len(draft.blocks)
            draft.blocks.append(replace(draft.blocks[block]))
        copies = [node for node in segment.nodes if not slots.keys().isdisjoint(_writes(node) or node.writes)]
        later = [node if slots.keys().isdisjoint(_reads(node)) else _moved(node, slots) for node in every[first:]]
        every[first:] = [_moved(node, slots) for node in copies] + later
    return every[len(done) :]

"""Turning the tape into few enough boxes to read: modules fold into one box each, and loops roll up."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from autodiff.core import Node
from autodiff.inspection.notes import Call, Note, maker
from autodiff.inspection.text import short


@dataclasses.dataclass(eq=False)
class Box:
    """What a picture shows as one thing. `kind` is "op", "module", "leaf", "constant", "more" or "next"."""

    kind: str
    lines: list[str]
    sources: list["Box"] = dataclasses.field(default_factory=list)


def _contents(shape: Any, value: Any) -> str:
    if type(shape) is int:
        return f"{shape} outputs"
    return str(shape or "scalar") if value is None else f"value {short(value)}"


@dataclasses.dataclass
class Folding:
    """The boxes of a graph, with module calls `depth` below the outermost folded (None: no call is).

    If `rolled`, all calls of a module, and all runs of one place in the code, share a box. Without `leaves`, the
    leaves that have no label are only counted, in the boxes that use them.
    """

    facts: Mapping[Node, Note]
    depth: int | None = None
    rolled: bool = False
    leaves: bool = True

    def __post_init__(self) -> None:
        self._last_uses = {parent: node.number for node in self.facts for parent in node.parents}

    def _call(self, node: Node) -> Call | None:
        """The folded call that a node lies in. Modules without children fold at any depth."""
        origin = self.facts[node].origin
        if self.depth is None or origin is None or not origin.calls:
            return None
        call = origin.calls[: self.depth + 1][-1]
        return call if len(origin.calls) > self.depth or call.childless else None

    def _age(self, nodes: list[Node]) -> float:
        """When a box ends. A leaf counts as made just before its last use."""
        last = nodes[-1]
        return last.number if last.op else self._last_uses.get(last, last.number) - 0.5

    def _key(self, node: Node) -> Hashable:
        node = maker(node)
        call, origin = self._call(node), self.facts[node].origin
        if not self.rolled or origin is None:
            return call or node
        return call.identity if call else (origin[:3], origin.calls and origin.calls[-1].identity, node.name())

    def groups(self) -> dict[Hashable, list[Node]]:
        """The nodes of each box."""
        in_plain_ops = {parent for node in self.facts if not self._call(node) for parent in node.parents}
        groups: dict[Hashable, list[Node]] = {}
        for node, facts in self.facts.items():
            if node.op or facts.label or len(self.facts) == 1 or (self.leaves and node in in_plain_ops):
                groups.setdefault(self._key(node), []).append(node)
        return groups

    def boxes(self, gradients: Mapping[Node, str] | None, next_node: Node | None, most: int) -> list[Box]:
        """The `most` boxes nearest the output, and their constants; one more box stands for the rest."""
        groups = sorted(self.groups().values(), key=self._age)
        advice = [] if any(facts.origin for facts in self.facts.values()) else ["record under ad.watch() to fold them"]
        rest = Box("more", [f"… {len(groups) - most:,} earlier boxes", *advice])
        homes = {node: rest for nodes in groups[:-most] for node in nodes}
        shown = {Box("op", []): nodes for nodes in sorted(groups[-most:], key=lambda nodes: bool(nodes[0].op))}
        homes |= {node: box for box, nodes in shown.items() for node in nodes}
        constants = []
        for box, nodes in shown.items():
            parents = dict.fromkeys(parent for node in nodes for parent in node.parents if parent)
            box.sources = list(dict.fromkeys(homes[p] for p in parents if p in homes and homes[p] is not box))
            self._fill(box, nodes, gradients, [parent for parent in parents if parent not in homes])
            own = self._constants(nodes, box.kind == "op" and self.leaves)
            box.sources += own
            constants += own
            box.kind = "next" if next_node in nodes else box.kind
        return [*([rest] if len(groups) > most else []), *constants, *shown]

    def _constants(self, nodes: list[Node], unlabelled: bool) -> list[Box]:
        found = dict.fromkeys(constant for node in nodes for constant in self.facts[node].constants)
        wanted = [constant for constant in found if constant[0] or (unlabelled and len(nodes) == 1)]
        return [Box("constant", [name, _contents(*rest)] if name else [short(rest[1])]) for name, *rest in wanted]

    def _feeds_itself(self, nodes: list[Node]) -> bool:
        """Whether one of the calls or ops in a box uses the result of another."""
        runs = {node: self._call(node) or maker(node) for node in nodes}
        return any(runs.get(parent, run) is not run for node, run in runs.items() for parent in node.parents)

    def _fill(self, box: Box, nodes: list[Node], gradients: Mapping[Node, str] | None, hidden: list[Node]) -> None:
        call, last = self._call(nodes[0]), nodes[-1]
        facts, ops = self.facts[last], [node for node in nodes if maker(node) is node]
        title = last.name() if call is None else call.kind if call.name == call.kind else f"{call.name}: {call.kind}"
        if facts.label:
            title = f"{facts.label} = {title}" if last.op else facts.label
        runs = len({self._call(node) for node in ops}) if call else len(ops)
        # An op's several outputs are all listed, unless a module or a loop has made more of them.
        outputs = nodes[1:] if not call and runs == 1 and len(nodes) > 1 else [last]
        gradient = short(facts.gradient) if gradients is None else gradients.get(last, "")
        values = sum(math.prod(leaf.shape) for leaf in hidden)
        lines = [
            title + (f" ×{runs:,}" if runs > 1 else "") + " ↺" * self._feeds_itself(nodes),
            ", ".join(_contents(node.shape, self.facts[node].value) for node in outputs[:3])
            + ", …" * (len(outputs) > 3),
            f"grad {gradient}" if gradient and last.shape == () else "",
            f"{values:,} parameters" if hidden else "",
        ]
        box.kind, box.lines = "module" if call else "op" if last.op else "leaf", list(filter(None, lines))


def _choices(facts: Mapping[Node, Note], depth: int | None) -> Iterator[Folding]:
    """Ways to fold a graph, the most detailed first."""
    paths = {known.origin.calls for known in facts.values() if known.origin and known.origin.calls}
    deepest = max(map(len, paths), default=0) - 1
    # Outermost calls fold only if they hold no others, and a lone one only if its ops do not fit.
    depths: list = [*range(deepest, 0, -1)] or ([0] if len(paths) > 1 else [None, 0])
    if depth is not None:
        depths = [depth if depth <= deepest else None]
    for rolled in (False, True):
        for level in depths:
            yield from (Folding(facts, level, rolled, leaves) for leaves in (True, False))


def folding(facts: Mapping[Node, Note], depth: int | None, most: int) -> Folding:
    """The most detailed folding with at most `most` boxes, or else the last one tried."""
    for choice in _choices(facts, depth):
        if len(choice.groups()) <= most:
            break
    return choice

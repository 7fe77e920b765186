"""A Python loop over a dynamic length, as ONNX's Loop.

The model runs every turn, and each node is marked with the turn that made it. The last turn's nodes become the body, if
the earlier turns did the same. What the body reads of the turn before is the loop's state. Afterwards, a value of the
last turn stands for the loop's result, and a join of one value from each turn for all that it has produced.

Where any of this fails, the nodes of the turns stay as they are, and the length is pinned.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from autodiff.onnx.graph import BOOL, INT64, Graph, Node, Turn, Value, concatenate
from autodiff.onnx.lines import users_line
from autodiff.onnx.sizes import Size, is_size, same

# So many turns at the start may differ from the rest, as when a state begins as None. They stay outside the loop.
_SPECIAL_TURNS = 2
# The turns that it takes to tell the state from what is made once.
FEWEST_TURNS = _SPECIAL_TURNS + 2
# From each value of the body, by its number, to its counterpart in one turn.
Counterparts = dict[int, Value]


class Body(NamedTuple):
    """What a Loop repeats. Its first input is the count of turns so far, and the others its state."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]


class Loop:
    """One loop of `count` turns. Iterating over it gives the number of each, as a size."""

    def __init__(self, graph: Graph, count: Any) -> None:
        self.graph, self.count, self.line = graph, count, users_line()
        self.numbers: list[Size] = []
        self._turns: list[list[Node]] = []
        # The assumptions about values of one turn, by their keys in the scope, each with whether it holds.
        self._truths: list[tuple[Any, Value]] = []
        self._node: Node | None = None
        # The values that the turns from `_first` on have in place of the body's.
        self._first, self._counterparts = 0, list[Counterparts]()
        self.is_over = self._is_pinned = False

    def __iter__(self) -> Iterator[Size]:
        graph, is_whole = self.graph, False
        graph.loops.append(self)
        try:
            for i in range(self.count.example):
                graph.turn = Turn(self, i)
                self.numbers.append(graph.counter(self, i))
                start = len(graph.nodes)
                known = len(graph.scope.assumptions)
                yield self.numbers[-1]
                new = [*graph.scope.assumptions.items()][known:]
                self._truths += [(key, graph.truth(assumption)) for key, assumption in new if self._reads(assumption)]
                self._turns.append(graph.nodes[start:])
            is_whole = True
        finally:
            graph.turn = None
            may_roll = is_whole and len(self._turns) >= FEWEST_TURNS and graph.scope.is_open and not self._is_pinned
            if not (may_roll and self._roll()):
                self.pin()
            self.is_over = True

    def pin(self) -> None:
        """Limit the trace to the example's number of turns."""
        self._is_pinned = True
        if self.graph.scope.is_open:
            self.graph.scope.assume("eq", self.count, self.count.example, self.line)

    def _turn_of(self, x: Value | None) -> int | None:
        return x.turn.number if x is not None and x.turn is not None and x.turn.loop is self else None

    def _reads(self, x: Any) -> bool:
        """Whether a size, or an assumption, depends on a value of one of the turns."""
        if not is_size(x):
            return isinstance(x, tuple) and any(map(self._reads, x))
        return any(
            self._turn_of(self.graph.values[y.operands[0]]) is not None
            if y.kind in ("axis", "item")
            else self._reads(y.operands)
            for y in x.unknowns
        )

    def _assume_for_all_turns(self) -> None:
        """Replace the assumptions of the turns that the Loop stands for by a count of the turns in which each fails."""
        assumptions = self.graph.scope.assumptions
        for key, truth in self._truths:
            if (turn := self._turn_of(truth) or 0) >= self._first:
                line = assumptions.pop(key).line
                if turn == len(self._turns) - 1:
                    failures = (~self._stacked(truth)).to(INT64).reduce("Sum", [0])
                    self.graph.scope.assume("eq", self.graph.item(failures, 0, 0), 0, line)

    def _counter(self, turn: int) -> Value:
        return self.graph.value(self.numbers[turn], INT64)

    def _match(self, turn: int) -> Counterparts | None:
        """Find the last turn's nodes, in order, among those of an earlier one."""
        last, candidates = len(self._turns) - 1, iter(self._turns[turn])
        found = {self._counter(last).number: self._counter(turn)}
        for node in self._turns[last]:
            for other in candidates:
                if (node.kind, repr(node.attributes), len(node.inputs)) != (
                    other.kind,
                    repr(other.attributes),
                    len(other.inputs),
                ):
                    continue
                pairs, new = list(zip(node.inputs, other.inputs, strict=True)), dict[int, Value]()
                for x, y in pairs:
                    if self._turn_of(x) == last - 1 and x.number not in found:
                        new.setdefault(x.number, y)
                if all((x and (found.get(x.number) or new.get(x.number) or x)) is y for x, y in pairs):
                    found |= new | {x.number: y for x, y in zip(node.outputs, other.outputs, strict=True)}
                    break
            else:
                return None
        return found

    def _keeps_its_shape(self, x: Value, before: Value) -> bool:
        """Whether what is known of a value's shape holds in every turn."""
        start = self.numbers[0].unknowns[0].number
        return x.ndim == before.ndim and all(
            same(n, m) or (is_size(n) and any(unknown.number >= start for unknown in n.unknowns))
            for n, m in zip(x.shape, before.shape, strict=True)
        )

    def _roll(self) -> bool:
        """Add the Loop, if the turns are alike."""
        graph, last = self.graph, len(self._turns) - 1
        nodes, before = self._turns[last], self._match(last - 1)
        read = {x.number: x for node in nodes for x in node.inputs if x and self._turn_of(x) != last}
        if before is None or any(_SPECIAL_TURNS <= (self._turn_of(x) or 0) < last - 1 for x in read.values()):
            return False
        made = [self._counter(last), *(x for node in nodes for x in node.outputs)]
        successors = {before[x.number].number: x for x in made}
        state = [x for x in read.values() if self._turn_of(x) == last - 1]
        if not all(x.number in successors for x in state) or not all(
            self._keeps_its_shape(x, before[x.number]) for x in made
        ):
            return False
        self._first, self._counterparts = last, [{x.number: x for x in (*made, *state)}]
        while self._first and (found := self._match(self._first - 1)) is not None:
            later = self._counterparts[0]
            if not all(
                found[successors[x.number].number] is later[x.number]
                and found[x.number].dtype == x.dtype
                and self._keeps_its_shape(x, found[x.number])
                for x in state
            ):
                break
            self._first, self._counterparts = self._first - 1, [found, *self._counterparts]
        if self._first > _SPECIAL_TURNS:
            return False
        if self._first:
            graph.scope.assume("gt", self.count, self._first, self.line)
        index = Value(graph, INT64, ())
        counting = Node("Add", [index, graph.constant(self._first, INT64)], [made[0]], {}, "")
        body = Body([index, *state], [counting, *nodes], [successors[x.number] for x in state])
        given = [graph.value(self.count - self._first, INT64), graph.constant(True, BOOL)]
        self._node = Node("Loop", given + [self._counterparts[0][x.number] for x in state], [], {"body": body}, "")
        graph.nodes.append(self._node)
        for x in body.outputs:
            self._output(x, x.shape)
        self._assume_for_all_turns()
        return True

    def _output(self, x: Value, shape: Sequence[Any]) -> Value:
        assert self._node is not None
        self._node.outputs.append(result := Value(self.graph, x.dtype, shape))
        result.node, result.reads_inputs, result.turn = self._node, x.reads_inputs, None
        return result

    def _stacked(self, x: Value) -> Value:
        """A value of the body, for each of the loop's turns along a new first axis."""
        assert self._node is not None
        body = self._node.attributes["body"]
        for own, result in [*zip(body.outputs, self._node.outputs, strict=True)][len(body.inputs) - 1 :]:
            if own is x:
                return result
        body.outputs.append(x)
        return self._output(x, (self.count - self._first, *x.shape))

    def afterwards(self, x: Value) -> Value:
        """What stands for a value of one of the turns, once the loop is over."""
        turn = self._turn_of(x) or 0
        if self._node is None or turn == 0:
            return x
        if turn < _SPECIAL_TURNS:
            self.graph.scope.assume("gt", self.count, turn, self.line)
        elif turn < len(self._turns) - 1:
            self.pin()
        else:
            body = self._node.attributes["body"]
            state = zip(body.outputs[: len(body.inputs) - 1], self._node.outputs, strict=False)
            return next((result for own, result in state if own is x), None) or self._stacked(x).at(0, -1)
        return x

    def joined(self, values: Sequence[Value], axis: int, is_stack: bool) -> Value | None:
        """A stack or a concatenation, if it has a value of each turn in a row, forwards or backwards."""
        last = len(self._turns) - 1
        ends = [i for i, x in enumerate(values) if self._turn_of(x) == last]
        if self._node is None or len(ends) != 1:
            return None
        own = [found[values[ends[0]].number] for found in self._counterparts]
        for step in (1, -1):
            ordered, stop = values[::step], ends[0] + 1 if step == 1 else len(values) - ends[0]
            start = stop - len(own)
            if start >= 0 and all(x is y for x, y in zip(ordered[start:stop], own, strict=True)):
                axis %= own[0].ndim + is_stack
                part = self._stacked(own[-1]).slice(0, step=step).moved(0, axis)
                if not is_stack:
                    shape = own[-1].shape
                    part = part.reshape(*shape[:axis], part.shape[axis] * shape[axis], *shape[axis + 1 :])
                others = [x.unsqueeze(axis) if is_stack else x for x in (*ordered[:start], *ordered[stop:])]
                return concatenate([*others[:start], part, *others[start:]][::step], axis)
        return None


def joined(values: Sequence[Value], axis: int, is_stack: bool) -> Value:
    """Values side by side along an axis, which is a new one if `is_stack`."""
    for loop in {x.turn.loop: None for x in values if x.turn is not None and x.turn.loop.is_over}:
        if len(values) > _SPECIAL_TURNS and (found := loop.joined(values, axis, is_stack)) is not None:
            return found
    return concatenate([x.unsqueeze(axis) for x in values] if is_stack else values, axis)


def counting(count: Size, graph: Graph) -> Iterator[Any]:
    """The numbers of a loop's turns.

    A loop inside another is pinned. One that goes in step with it, as in `zip`, shares its numbers.
    """
    if graph.turn is None:
        yield from Loop(graph, count)
        return
    outer = graph.turn.loop
    for i in range(count.example):
        if graph.turn == (outer, i) and count == outer.count:
            yield outer.numbers[i]
        else:
            outer.pin()
            count.pinned()
            yield i

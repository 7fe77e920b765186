"""The backward pass: visit nodes in falling order, adding up gradients and freeing saved values on the way."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from heapq import heappop, heappush, heappushpop
from typing import Any, NamedTuple

from autodiff.core.gradients import Total, add, fit_all, run_hooks
from autodiff.core.handlers import through_handlers
from autodiff.core.modes import anywhere, mode
from autodiff.core.tape import Node, Op, nodes_behind, writes
from autodiff.kernels.quiet import ERROR_STATE, IGNORING_ERRORS

# Once ops are replayed from records: `visit` with `onward`, in native code (`ops/routes/visiting.py`).
native_visit: Any = None


def leading_to(roots: Sequence[Node], targets: Sequence[Node]) -> set[Node]:
    """The nodes on paths from `roots` to `targets`."""
    seen = nodes_behind(roots, since=min(target.number for target in targets))
    useful = set(targets)
    for node in sorted(seen, key=lambda node: node.number):
        if not useful.isdisjoint(node.parents):
            useful.add(node)
    return useful


def feeds_on_transform(roots: Sequence[Node]) -> bool:
    """Whether any of `roots` depends on an argument that a running `grad`, `vjp` or `jacobian` differentiates for."""
    return bool(mode.differentiating) and not leading_to(roots, mode.differentiating).isdisjoint(roots)


class Pause(Node):
    """A stop after the node `last`, to call `action` with the gradients of `leaves`, which no older node uses.

    It may come late or never, and a leaf that has hooks is left out.
    """

    def __init__(self, last: Node, leaves: Collection[Node], action: Callable[[dict[Node, Any]], None]) -> None:
        super().__init__(None, tuple(leaves), (), action, (), None)
        self.number = last.number - 0.5  # type: ignore[assignment]

    def show(self, pending: dict[Node, Any], on_tensors: bool) -> None:
        complete = [leaf for leaf in self.parents if leaf in pending and not leaf.hooks]
        for leaf in complete:
            if type(pending[leaf]) is Total:
                pending[leaf] = pending[leaf].finish(on_tensors, {})[0]
        self.params({leaf: pending[leaf] for leaf in complete})


class Sweep(NamedTuple):
    """A backward pass under way, as handlers see it. `visit(node, g)` sends a node's gradient on to its parents."""

    roots: Sequence[Node]
    targets: set[Node]
    cut: bool
    # The nodes at which gradients wait, latest first; those gradients; and the ones that have come to rest.
    heap: list[tuple[int, Node]]
    pending: dict[Node, Any]
    found: dict[Node, Any]
    visit: Callable[[Node, Any], None]

    def advance(self) -> None:
        """Visit the latest node that has a gradient."""
        node = heappop(self.heap)[1]
        self.visit(node, self.pending.pop(node))

    def finish(self) -> None:
        """Visit all that remain."""
        while self.heap:
            self.advance()


def backpropagate(
    roots: Sequence[Node],
    seeds: Sequence[Any],
    targets: Sequence[Node] | None = None,
    *,
    retain: bool = False,
    create_graph: bool = False,
    on_tensors: bool = False,
    cut: bool = False,
    pauses: Sequence[Pause] = (),
) -> dict[Node, Any]:
    """The gradients that reach `targets` (default: every leaf), given one seed for each root.

    Seeds and results are tensors if `on_tensors`, else NumPy values. Results may alias each other and the seeds.
    With `cut`, the targets count as leaves without hooks.
    """
    useful = None if targets is None else {None, *leading_to(roots, targets)}
    before = mode.grad, mode.autocast, ERROR_STATE.get()
    try:
        mode.grad, mode.autocast = create_graph, None
        ERROR_STATE.set(IGNORING_ERRORS)
        return _sweep(roots, seeds, set(targets or ()), useful, retain, on_tensors, cut, pauses)
    finally:
        mode.grad, mode.autocast = before[0], before[1]
        ERROR_STATE.set(before[2])


def _sweep(
    roots: Sequence[Node],
    seeds: Sequence,
    targets: set[Node],
    useful: set | None,
    retain: bool,
    on_tensors: bool,
    cut: bool,
    pauses: Sequence[Pause],
) -> dict[Node, Any]:
    pending: dict[Node, Any] = {}
    heap: list[tuple[int, Node]] = []
    found: dict[Node, Any] = {}
    cache: dict = {}

    def settle(node: Node, g: Any) -> tuple[Node, Any, tuple, Callable | None]:
        """What `visit` works with, where a node needs more than a pull: it, its gradient, the parents, and the pull."""
        op, parents, mask, owned = node.op, node.parents, None, False
        if type(node) is Pause:
            node.show(pending, on_tensors)
            return _DEAD_END
        if type(g) is Total:
            may_defer = op is not None and op.view and g.dense is None and not (on_tensors or node.hooks)
            if may_defer and node not in targets and (pieces := g.pieces[0].through_view(g)):
                return _RELAY, pieces, parents * len(pieces), None
            g, mask, owned = g.finish(on_tensors, cache)
        if node.hooks and not (cut and node in targets):
            g, mask, owned = run_hooks(node, g, mask)
        if op is None or node in targets:
            found[node], owned = g, False
            if op is None or cut:
                return _DEAD_END
        if useful is not None:
            parents = tuple([parent if parent in useful else None for parent in parents])
            if not any(parents):
                return _DEAD_END
        if mask is None and not op.consumes:
            return node, g, parents, node.pull
        pull = partial(op.pull, owned=owned) if mask is None else mask.pull
        return node, g, parents, lambda *arguments: fit_all(pull(*arguments), parents, node)

    def visit(node: Node, g: Any, onward: bool = False) -> None:
        """Send a node's gradient to its parents; and if `onward`, that of each node that then has one, in turn."""
        is_plain = onward and useful is None
        while True:
            parents = node.parents
            pull = node.pull
            if type(g) is Total or node.hooks is not None or not (is_plain or passes_all_on(node)):
                node, g, parents, pull = settle(node, g)
            if node.saved is None or node.number < writes.latest:
                writes.check(node)
            gradients = (pull or pull_and_fit)(node, g, parents, on_tensors)
            if not retain and node.op.saves:
                node.saved = None
            latest = None
            position = 0
            for parent in parents:
                g = gradients[position]
                position += 1
                if g is None:
                    continue
                if parent in pending:
                    pending[parent] = add(pending[parent], g, parent)
                    continue
                pending[parent] = g
                # A leaf passes nothing on, so it can wait for the end.
                if parent.op is not None or parent.hooks or not onward:
                    if latest is None and onward:
                        latest = parent
                    else:
                        heappush(heap, (-parent.number, parent))
            del gradients
            if latest is not None:
                # Most often it comes next, and need not pass through the heap.
                node = (
                    heappushpop(heap, (-latest.number, latest))[1] if heap and -heap[0][0] > latest.number else latest
                )
            elif heap and onward:
                node = heappop(heap)[1]
            else:
                return
            g = pending.pop(node)

    def passes_all_on(node: Node) -> bool:
        return node.op is not None and (useful is None or (node not in targets and useful.issuperset(node.parents)))

    for pause in pauses:
        pending[pause] = Total(pause)
        heappush(heap, (-pause.number, pause))
    is_intercepted = bool(anywhere and mode.intercepting)
    start = Node(_HAND_ON, tuple(roots), (), None, (), None)
    if native_visit and not (is_intercepted or pauses):
        native_visit(start, seeds, pending, heap, settle, useful and passes_all_on, bool(retain), on_tensors)
    else:
        visit(start, seeds, not is_intercepted)
    if is_intercepted:
        through_handlers("backward", Sweep.finish, Sweep(roots, targets, cut, heap, pending, found, visit))
    while pending and not is_intercepted:
        node, g = pending.popitem()
        if type(g) is Total or node.hooks:
            settle(node, g)
        else:
            found[node] = g
    return found


def pull_and_fit(node: Node, g: Any, parents: tuple, on_tensors: bool) -> list:
    """The pull of a node that has none of its own."""
    return fit_all(node.op.pull(node, g, parents, on_tensors), parents, node)


class _HandOn(Op):
    """The op of a node whose gradient is one for each parent already, as the seeds are for the roots."""

    name = "backward"

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        return g


_HAND_ON = _HandOn()
# What `settle` gives in place of a node whose gradients are ready for its parents; and of one that passes nothing on.
_RELAY = Node(_HAND_ON, (), (), None, (), None)
_DEAD_END = _RELAY, (), (), None

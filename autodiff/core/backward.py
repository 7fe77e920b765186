"""The backward pass: visit nodes in falling order, adding up gradients and freeing saved values on the way."""

from collections.abc import Callable, Collection, Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple

from autodiff.core.gradients import PIECES, Total, add, fit, run_hooks
from autodiff.core.handlers import through_handlers
from autodiff.core.modes import anywhere, mode
from autodiff.core.tape import Node, nodes_behind, writes
from autodiff.kernels.quiet import ERROR_STATE, IGNORING_ERRORS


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
    useful = None if targets is None else leading_to(roots, targets)
    before = mode.grad, ERROR_STATE.get()
    try:
        mode.grad = create_graph
        ERROR_STATE.set(IGNORING_ERRORS)
        return _sweep(roots, seeds, set(targets or ()), useful, retain, on_tensors, cut, pauses)
    finally:
        mode.grad = before[0]
        ERROR_STATE.set(before[1])


def _sweep(
    roots: Sequence[Node],
    seeds: Sequence,
    targets: set[Node],
    useful: set[Node] | None,
    retain: bool,
    on_tensors: bool,
    cut: bool,
    pauses: Sequence[Pause],
) -> dict[Node, Any]:
    pending: dict[Node, Any] = {}
    heap: list[tuple[int, Node]] = []
    found: dict[Node, Any] = {}
    cache: dict = {}
    is_intercepted = bool(anywhere and mode.intercepting)

    def send(parents: Sequence, gradients: Sequence, source: Node | None) -> None:
        if len(gradients) != len(parents):
            raise ValueError(f"{source and source.name()} gave {len(gradients)} gradients for {len(parents)} inputs")
        for parent, gradient in zip(parents, gradients):  # noqa: B905 (a keyword makes zip three times as slow)
            if parent is None or gradient is None:
                continue
            if gradient.shape != parent.shape or gradient.dtype is not parent.dtype:
                # Loops send many pieces, so those skip `fit` and `add`.
                if type(gradient) in PIECES and type(total := pending.get(parent)) is Total:
                    total.pieces.append(gradient)
                    continue
                gradient = fit(gradient, parent, source)
            if parent in pending:
                pending[parent] = add(pending[parent], gradient, parent)
            else:
                pending[parent] = gradient
                # A leaf passes nothing on, so it can wait for the end.
                if parent.op is not None or parent.hooks or is_intercepted:
                    heappush(heap, (-parent.number, parent))

    def visit(node: Node, g: Any) -> None:
        op, parents, mask, owned = node.op, node.parents, None, False
        if type(g) is Total:
            may_defer = op is not None and op.view and g.dense is None and not (on_tensors or node.hooks)
            if may_defer and node not in targets and (pieces := g.pieces[0].through_view(g)):
                send(parents * len(pieces), pieces, node)
                return
            g, mask, owned = g.finish(on_tensors, cache)
        if cut and node in targets:
            found[node] = g
            return
        if node.hooks:
            g, mask, owned = run_hooks(node, g, mask)
        if op is None or node in targets:
            if type(node) is Pause:
                node.show(pending, on_tensors)
                return
            found[node], owned = g, False
        if useful is not None:
            parents = tuple([parent if parent in useful else None for parent in parents])
        if not any(parents):
            return
        if node.saved is None or node.number < writes.latest:
            writes.check(node)
        if mask is not None:
            send(parents, mask.pull(node, g, parents, on_tensors), node)
        elif op.consumes:
            send(parents, op.pull(node, g, parents, on_tensors, owned), node)
        else:
            send(parents, op.pull(node, g, parents, on_tensors), node)
        if op.saves and not retain:
            node.saved = None

    send(roots if useful is None else [root if root in useful else None for root in roots], seeds, None)
    for pause in pauses:
        pending[pause] = None
        heappush(heap, (-pause.number, pause))
    if is_intercepted:
        through_handlers("backward", Sweep.finish, Sweep(roots, targets, cut, heap, pending, found, visit))
        return found
    following = None
    while following is not None or heap:
        node, following = following or heappop(heap)[1], None
        g, rules = pending.pop(node), node.rules
        if rules is None or on_tensors or type(g) is Total or node.hooks or (targets and node in targets):
            visit(node, g)
            continue
        # `visit` and `send` for a small elementwise op, written out because scalar programs spend their time here.
        saved, number, position = node.saved, node.number, 0
        if saved is None or number < writes.latest:
            writes.check(node)
        for parent in node.parents:
            if parent is not None and (useful is None or parent in useful):
                gradient = rules[position](g, saved)
                if parent in pending:
                    total = pending[parent]
                    pending[parent] = total.add(gradient) if type(total) is Total else total + gradient
                else:
                    pending[parent] = gradient
                    if parent.number == number - 1:  # nothing on the heap can come first
                        following = parent
                    elif parent.op is not None or parent.hooks:
                        heappush(heap, (-parent.number, parent))
            position += 1  # noqa: SIM113 (enumerate costs a twentieth of the op)
        if not retain and node.op.saves:
            node.saved = None
    while pending:
        node, g = pending.popitem()
        if type(g) is Total or node.hooks:
            visit(node, g)
        else:
            found[node] = g
    return found

"""The ops of the nodes that a replay leaves on the tape, for a backward pass that comes after the call."""

import functools
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.compiler.guards import Guards
from autodiff.compiler.recorder import Recorder
from autodiff.core import Node, Op, Tensor, backpropagate, mode, nodes_behind, using, without, wrap, writes
from autodiff.core.levels import levels
from autodiff.core.op import Output
from autodiff.graph.fusion import without_dead_work
from autodiff.graph.lowering import lowered
from autodiff.graph.nodes import Graph
from autodiff.graph.patterns import rewritten
from autodiff.graph.recomputing import recomputed
from autodiff.graph.scheduling import program
from autodiff.kernels import physical_order
from autodiff.ops.casting import Region, in_force
from autodiff.ops.effects import forbid_replay
from autodiff.trees import leaves

# Each result has a backward program of its own, for when the others get no gradient. Where there are more, as with a
# transformer's cache, only the first few do, and the program for all is given zeros.
_MOST_APART, _FIRST_APART = 16, 2


class Backward(Op):
    """The op of the node that stands for the whole call. If users' rules take part, its params are a `PendingCall`."""

    name = "compiled"
    saves = True

    def __init__(self, recorder: Recorder, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        draft, self.draft = recorder.draft, recorder.draft
        forward_nodes, forward_blocks, written = recorder.nodes, len(draft.blocks), set(draft.written)
        roots, targets = [y._node for y in outputs], [x._node for x in sources]
        self.orders = [physical_order(y.shape, y._array.strides) for y in outputs]
        self.every, apart = tuple(range(len(outputs))), len(outputs) if len(outputs) <= _MOST_APART else _FIRST_APART
        choices = {self.every, *((i,) for i in range(apart))}
        # For each result, its shape and dtype, and the numbers of the sources that it depends on.
        self.kinds = [(y.shape, y.dtype) for y in outputs]
        behind = (nodes_behind([root], recorder.started) for root in roots)
        self.reaches = [{i for i, node in enumerate(targets) if node in nodes} for nodes in behind]
        self.drafted: dict[tuple, tuple] = {}
        needed: set[int] = set()
        for choice in sorted(choices):
            recorder.nodes = []
            seeds = [
                kernels.zeros(outputs[i].shape, outputs[i].dtype, self.orders[i], like=outputs[i]._array)
                for i in choice
            ]
            given = [recorder.given(seed) for seed in seeds]
            chosen: Any = [roots[i] for i in choice]
            found = backpropagate(chosen, list(map(wrap, seeds)), targets, retain=True, on_tensors=True, cut=True)  # type: ignore[arg-type]
            results = {i: recorder.copied(found[node]) for i, node in enumerate(targets) if node in found}
            nodes = recomputed(draft, recorder.forgetter.segments, forward_nodes, recorder.nodes, ())
            graph = rewritten(Graph(draft, nodes, given, list(results.values())))
            steps = without_dead_work(recorder.unwatched(functools.partial(lowered, graph)), results.values())
            self.drafted[choice] = steps, given, results
            needed.update(*(step.reads for step in steps))
        recorder.nodes = forward_nodes
        # The blocks of the forward pass that the backward one reads; constants that nothing wrote need no saving.
        self.saved = sorted(
            b
            for b in needed
            if (0 <= b < forward_blocks and (b in written or draft.blocks[b].values is None)) or b in recorder.inputs
        )
        self.programs: dict[tuple, Any] = {}

    def _run(self, choice: tuple, node: Node, g: tuple) -> dict[int, np.ndarray]:
        steps, given, results = self.drafted[choice]
        if choice not in self.programs:
            self.programs[choice] = program(self.draft, steps, [*self.saved, *given], list(results.values()))
        seeds = [kernels.as_array(g[i]) for i in choice]
        for at, (i, block) in enumerate(zip(choice, given, strict=True)):
            if seeds[at].strides != self.draft.blocks[block].strides:
                seeds[at] = kernels.copy(seeds[at], order=self.orders[i])
        return dict(zip(results, self.programs[choice].run([*node.saved, *seeds]), strict=True))

    def pull(self, node: Node, g: tuple, parents: tuple, on_tensors: bool) -> Sequence:
        if on_tensors and not (mode.grad or levels()):
            # A handler is watching, as when the `backward` of a function that runs in parts is being recorded.
            forbid_replay("backward reaches a compiled function that ran before this one was called")
            with without(mode.handlers):
                found = self.pull(node, tuple(x if x is None else x._values("backward") for x in g), parents, False)
            return [x if x is None else wrap(x) for x in found]
        if on_tensors:
            raise NotImplementedError(
                "a compiled function has first derivatives only, outside transforms; "
                "compile the function that takes the gradient instead"
            )
        if node.params and (change := node.params.rules.changed()):
            return node.params.pull_uncompiled(g, parents, change)
        reached = tuple(i for i, gradient in enumerate(g) if gradient is not None)
        choices = [reached] if reached in self.drafted else [(i,) for i in reached]
        if all(choice in self.drafted for choice in choices):
            parts = [self._run(choice, node, g) for choice in choices]
        else:
            like, wanted = kernels.as_array(g[reached[0]]), set().union(*(self.reaches[i] for i in reached))
            g = tuple(
                kernels.zeros(*kind, like=like) if x is None else x for x, kind in zip(g, self.kinds, strict=True)
            )
            parts = [{i: x for i, x in self._run(self.every, node, g).items() if i in wanted}]
        terms = ([part[i] for part in parts if i in part] for i in range(len(parents)))
        return [functools.reduce(np.add, found) if found else None for found in terms]


class Freed(Op):
    """The op of a result whose graph the function's own backward pass used up."""

    name = "the compiled function"
    saves = True


# The op of a result from which another was computed. That one's gradient goes straight to the inputs.
PASSED_BY = Output(Backward.name)
PASSED_BY.sees_whole_gradient = False


class _PassedByView(Op):
    """The same for a view, which a replay makes anew: the op of a node that stands in front of the view's own."""

    name, sees_whole_gradient = Backward.name, False

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        return [g]


PASSED_BY_VIEW = _PassedByView()


class RuleGuards:
    """What users' rules read as their steps were drafted. It may change between a call and its backward pass.

    `check` guards the forward pass; it is None if that has effects, and so cannot run again. `places` are the
    positions of the tracked results among the leaves of what `function` returns.
    """

    def __init__(self, guards: Guards, function: Callable, check: Callable | None, places: list[int]) -> None:
        self._check_rules, self._origins = guards.build(), guards.origins
        self.function, self.check, self.places = function, check, places

    def changed(self) -> tuple[str, str] | None:
        """The line of a rule that reads something that has changed, and its name."""
        found = self._check_rules((), {})
        return self._origins[found] if type(found) is int else None


class PendingCall:
    """A replayed call whose backward pass has users' rules, and what it takes to run it again uncompiled."""

    def __init__(self, rules: RuleGuards, args: tuple, kwargs: dict, tensors: Sequence[Tensor]) -> None:
        self.rules, self._args, self._kwargs, self._autocast = rules, args, kwargs, in_force()
        self._inputs = Node(Backward, (), [tensor._array for tensor in tensors], None, (), None)

    def pull_uncompiled(self, g: tuple, parents: tuple, change: tuple[str, str]) -> list:
        """The gradients, from a new graph whose rules read what holds now."""
        with using(grad=True), Region(*self._autocast):
            tensors = self.rules.check and self.rules.check(self._args, self._kwargs)
            if not isinstance(tensors, list) or not all(map(is_, (x._array for x in tensors), self._inputs.saved)):
                raise RuntimeError(
                    f"backward: {change[0]}: this rule reads {change[1]}, which has changed since the compiled "
                    "function was called; change it before the call, or compile the whole step, with its backward"
                )
            writes.check(self._inputs)
            results = leaves(self.rules.function(*self._args, **self._kwargs))
        reached = [i for i, gradient in enumerate(g) if gradient is not None]
        roots = [results[self.rules.places[i]]._node for i in reached]
        found = backpropagate(roots, [g[i] for i in reached], [*filter(None, parents)], cut=True)
        return [found.get(parent) for parent in parents]

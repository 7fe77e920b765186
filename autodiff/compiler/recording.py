"""A finished recording: the guards that say when it applies, and the programs that stand in for the function."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter, call, is_
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from autodiff import kernels
from autodiff.compiler.guards import Guards
from autodiff.compiler.purity import Unreplayable
from autodiff.compiler.recorder import Recorder
from autodiff.compiler.stores import Stores
from autodiff.compiler.tape_ops import PASSED_BY, PASSED_BY_VIEW, Backward, Freed, PendingCall, RuleGuards
from autodiff.compiler.user_ops import Stopped
from autodiff.core import Node, Tensor, all_writable, nodes_behind, own_attributes, storage_of, using, wrap, writes
from autodiff.core.op import output_nodes
from autodiff.core.storage import origin, replay, steps_of
from autodiff.devices import strided
from autodiff.graph.lowering import lowered
from autodiff.graph.nodes import Graph
from autodiff.graph.patterns import rewritten
from autodiff.graph.recomputing import recomputed
from autodiff.graph.scheduling import program
from autodiff.kernels import Buffer, DeviceArray, array_at, owner
from autodiff.kernels.draft import room_for
from autodiff.trees import leaves

_WRITER = "a compiled function"
_array_of = attrgetter("_array")


class Whole(NamedTuple):
    """What a part knows of the function that it has been cut from."""

    # See `Recorder.needs_tape`.
    needs_tape: bool
    # How many of the cuts that have led here were made at a line that only may be the obstacle.
    guesses: int


class _Input(int):
    """Stands, in a result, for the outside tensor with this number."""


class _Result(int):
    """Stands for the program's result with this number."""


def _value(label: Any, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> Any:
    return results[label] if type(label) is _Result else tensors[label] if type(label) is _Input else label


def _is_foreign(tensor: Tensor) -> bool:
    """Whether a tensor's memory came by DLPack or from a buffer, so that an alias may have another `owner`."""
    if tensor._storage is None or not tensor._storage.external:
        return False
    # On the GPU, imported memory has no `base` to show where it came from.
    return isinstance(tensor._array, DeviceArray) or owner(tensor._array).base is not None


def _view_of(tensor: Tensor, roots: Sequence[Tensor]) -> tuple[Tensor, list] | None:
    """The one of `roots` that a tensor is a view of, or is detached from, and the view ops that lead from there."""
    if tensor._storage is None or tensor._grad is not None or own_attributes(tensor):
        return None
    for root in roots:
        steps = steps_of(tensor._recipe, root._recipe) if root._storage is tensor._storage else None
        follows_root = steps and origin(tensor)[0] is origin(root)[0] and not (tensor._node and tensor._node.hooks)
        if steps is not None and (follows_root or not tensor.requires_grad):
            return root, steps
    return None


def _viewed(root: Tensor, steps: list, is_tracked: bool, is_passed_by: bool) -> Tensor:
    with using(grad=True):
        view = replay(root if is_tracked else root.detach(), steps)
    if is_passed_by:
        view._node = Node(PASSED_BY_VIEW, (view._node,), (), None, view.shape, view._array.dtype)
    return view


def _upstream(tensors: Sequence[Tensor], since: int) -> set[Node]:
    """The nodes from which any of these tensors was computed."""
    return nodes_behind([parent for y in tensors if y.requires_grad and y._node for parent in y._node.parents], since)


def _check_part(outputs: Sequence[Tensor], read_only: list, needs_tape: bool) -> None:
    """Refuse a part of a function if the rest of it could tell the results of a replay from the real ones."""
    if read_only or any(type(y) is not Tensor for y in outputs):
        raise Unreplayable("its results share memory, or are of a subclass of Tensor")
    if needs_tape and any(y.requires_grad for y in outputs):
        raise Unreplayable("the function needs the whole graph of its results")


class Recording:
    """`claim(tensors)` and then `replay` repeat a call, on the tensors that the guards' check returned."""

    def __init__(self, recorder: Recorder, function: Callable, returned: Any, part_of: Whole | None) -> None:
        guards = recorder.guards
        self._results: list[int] = []
        self._labels: dict[int, Any] = {}
        stores = Stores(recorder, returned)
        outputs, naming = self._name_tensors(recorder, stores)
        self._before, self._after, self._store_on_error = stores.before(), stores.after(naming), stores.on_error()
        self._steps = {step.function: i for i, (step, _) in enumerate(recorder.gradients_at)}
        blocks = [recorder.planned(y._array).block for y in outputs]
        if not recorder.inputs.keys().isdisjoint(blocks):
            raise Unreplayable("it returns a view of a tensor made outside it; return a clone()")
        # Results that share memory come back apart, so a write to one must not pass unseen by the other.
        self._read_only = [self._labels[id(y)] for y, b in zip(outputs, blocks, strict=True) if blocks.count(b) > 1]
        if part_of:
            _check_part(outputs, self._read_only, part_of.needs_tape)
        self._record_gradients(recorder)
        self._bind_inputs(recorder)
        rule_guards = self._record_backward(recorder, [y for y in outputs if y.requires_grad])
        given = self._bind_inputs(recorder)
        self._sources = [int(self._label(recorder, tensor)) for _, (_, (tensor, *_)) in sorted(recorder.inputs.items())]
        written = {recorder.planned(tensor._array).block for tensor, _ in recorder.journal}
        self._written = [i for i, block in zip(self._sources, given, strict=True) if block in written]
        self._read = [i for i, block in zip(self._sources, given, strict=True) if block not in written]
        # The arrays that the latest replay wrote, the ids of their owners, and their entries in `writes`.
        self._claimed: tuple[list, set[int], list] = [lambda: None], set(), []
        saved = self._backward.saved if isinstance(self._backward, Backward) else []
        if not written.isdisjoint(saved):
            raise Unreplayable("it writes in place to a tensor that its backward pass reads")
        self._returned = len(self._results)
        self._results += [block for block in saved if block not in given]
        self._blocks = [*given, *self._results]
        self._saved = [*map(self._blocks.index, saved)]
        self._copied = [i for i in self._saved if i < len(given)]
        if self.overlaps(guards.tensors):
            # Calls on tensors that lie apart can still be replayed.
            places = ", ".join(guards.variables[id(tensor)] for tensor in guards.tensors)
            guards.require(f"{guards.constant(self.overlaps)}([{places}])")
            raise Unreplayable("it writes in place to memory that two of its tensors share")
        if recorder.watcher.obstacle is None:
            nodes = recomputed(recorder.draft, recorder.forgetter.segments, [], recorder.nodes, self._results)
            graph = rewritten(Graph(recorder.draft, nodes, given, self._results), recorder.has_exchanged)
            # A function without tensor arguments would fold to nothing, and a loop that times it would time nothing.
            varies = [*map(guards.is_given, guards.tensors)]
            steady = [block for i, block in zip(self._sources, given, strict=True) if not varies[i] and any(varies)]
            # Not the graph itself, which holds every constant.
            self.listing = str(graph)
            self.program = program(graph.draft, lowered(graph), given, self._results, steady=steady)
        flipped = {*guards.changes.flipped()}
        self._flips = [(i, tensor.requires_grad) for i, tensor in enumerate(guards.tensors) if tensor in flipped]
        self._rules = rule_guards and self._guard_rules(recorder, rule_guards, function, returned)
        del self._labels

    def _record_gradients(self, recorder: Recorder) -> None:
        """Note the `grad`s that the call leaves, and those that it would leave if one of its Python steps raised."""
        left: list[tuple[Any, Any]] = [
            (tensor, recorder.located(tensor._grad)) for tensor in recorder.assigned.values()
        ]
        if any(tensor._grad is not None and tensor._grad.requires_grad for tensor, _ in left):
            raise Unreplayable("it leaves a `grad` that has a graph")
        lasting = {place.slot for _, place in left if isinstance(place, Buffer)}
        self._on_error: dict[Callable, list[tuple[int, Any]]] = {}
        kept: set[int] = set()
        for step, gradients in recorder.gradients_at:
            labels = self._on_error[step.function] = []
            for tensor, place in gradients:
                # A scheduler's step is no reason to store a gradient that the function goes on to drop.
                if isinstance(place, Buffer) and (step.inputs or place.slot in lasting):
                    kept.add(place.slot)
                else:
                    place = None if isinstance(place, Buffer) else self._label(recorder, place)
                labels.append((self._label(recorder, tensor), place))
        own = {block: _Result(len(self._results) + i) for i, block in enumerate(sorted(kept - recorder.inputs.keys()))}
        self._results += own
        for tensor, place in left:
            is_whole = isinstance(place, Buffer) and place.slot in own and place == recorder.draft.whole(place.slot)
            if is_whole and not own_attributes(tensor._grad):
                self._labels.setdefault(id(tensor._grad), own.pop(place.slot))
        self._gradients = [(self._label(recorder, tensor), self._label(recorder, tensor._grad)) for tensor, _ in left]
        # An old gradient that nothing reads, and that no error could leave in place, is dropped first, to save memory.
        replaced = [tensor for tensor, _ in (recorder.gradients_at[0][1] if recorder.gradients_at else left)]
        self._cleared = [self._label(recorder, x) for x in replaced if id(x) not in recorder.first_gradients]

    def _name_tensors(self, recorder: Recorder, stores: Stores) -> tuple[list[Tensor], list[str]]:
        """Of the tensors that the call returns or stores: those that the program gives, and a line that names each."""
        outputs, lines = [], []
        roots = {id(x): f"tensors[{i}]" for i, x in enumerate(recorder.guards.tensors)}
        sharing = defaultdict(list)
        for x in recorder.guards.tensors:
            sharing[id(x._storage)].append(x)
        # A view comes after what it may be a view of, and a detached tensor after its original.
        order = sorted(
            enumerate(stores.tensors), key=lambda x: (not x[1].requires_grad, len(steps_of(x[1]._recipe) or ()))
        )
        upstream = _upstream(stores.tensors, recorder.started)
        for i, y in order:
            if not recorder.is_outside(y) and (view := _view_of(y, sharing[id(y._storage)])):
                how = f"{stores.constant(view[1])}, {y.requires_grad}, {y._node in upstream}"
                source = f"{stores.constant(_viewed)}({roots[id(view[0])]}, {how})"
            else:
                label = self._label(recorder, y)
                source = roots[id(y)] = f"{'results' if type(label) is _Result else 'tensors'}[{label}]"
                sharing[id(y._storage)].append(y)
                outputs += [(i, y)] if type(label) is _Result else []
            lines.append(f"t{i} = {source}")
        return [y for _, y in sorted(outputs, key=lambda x: x[0])], lines

    def _guard_rules(self, recorder: Recorder, rule_guards: Guards, function: Callable, returned: Any) -> RuleGuards:
        guards, labels = recorder.guards, [self._labels.get(id(y)) for y in leaves(returned)]
        labels = [label if type(label) is _Result else None for label in labels]
        places = [labels.index(label) for label in self._tracked if label in labels]
        has_effects = recorder.has_effects or self._written or self._gradients or self._flips or guards.changes.made
        can_repeat = not has_effects and len(places) == len(self._tracked)
        rules = RuleGuards(rule_guards, function, guards.build() if can_repeat else None, places)
        guards.where, guards.what = next(iter(rule_guards.number_sources.values()), (guards.where, "a backward rule"))
        guards.require(f"not {guards.constant(rules.changed)}()")
        return rules

    def _label(self, recorder: Recorder, value: Any) -> Any:
        """What stands for a tensor that the call returns or stores, or for None."""
        if value is None:
            return None
        if id(value) not in self._labels:
            if recorder.is_outside(value):
                recorder.guards.adopt(value)
                self._labels[id(value)] = _Input(next(i for i, x in enumerate(recorder.guards.tensors) if x is value))
            elif value.layout is not strided:
                raise Unreplayable("it returns a sparse tensor; return its values()")
            elif value._grad is not None or own_attributes(value):
                raise Unreplayable("it returns a tensor that it gave a `grad` or an attribute; return that beside it")
            else:
                value.requires_grad  # noqa: B018 (brings a view up to date)
                self._labels[id(value)] = _Result(len(self._results))
                self._results.append(recorder.copied(value))
        return self._labels[id(value)]

    @staticmethod
    def _bind_inputs(recorder: Recorder) -> list[int]:
        """Decide which outside tensors supply each block."""
        guards = recorder.guards
        for array, holders in recorder.inputs.values():
            holders[:] = [tensor for tensor in holders if guards.knows(tensor)] or holders
            for tensor in holders:
                guards.adopt(tensor)
            if guards.knows(array):  # the function may have used it by that name too
                guards.require(f"{guards.variables[id(holders[0])]}._array is {guards.variables[id(array)]}")
            for other in holders[1:]:
                guards.require(f"{guards.variables[id(holders[0])]}._array is {guards.variables[id(other)]}._array")
        return sorted(recorder.inputs)

    def _record_backward(self, recorder: Recorder, tracked: list[Tensor]) -> Guards | None:
        """Draft the gradients of the results. Returns the guards of users' rules, if any take part."""
        self._tracked = [self._labels[id(y)] for y in tracked]
        self._backward: Any = Freed
        roots = [y._node for y in tracked if y._node]
        nodes = nodes_behind(roots, recorder.started)
        outside = {x._node: x for x in recorder.guards.tensors if x._node in nodes}
        self._parents = [self._label(recorder, x) for x in outside.values()]
        inner = [node for node in nodes if node.number > recorder.started]
        if not tracked or any(node.saved is None for node in inner):
            return None
        others = nodes - outside.keys()
        # A leaf that nothing holds any more has no use for a gradient.
        lost = any(node.number < recorder.started or (node.op is None and node.params() is not None) for node in others)
        if lost or any(node.hooks for node in inner) or not outside:
            raise Unreplayable("the graph of its result has hooks, or leaves that it made")
        upstream = _upstream(tracked, recorder.started)
        self._passed_by = [i for i, y in enumerate(tracked) if y._node in upstream]
        try:
            with using(grad=False), recorder.rehearsing() as rehearsal:
                self._backward = Backward(recorder, tracked, list(outside.values()))
        except Stopped as stopped:
            reason, where = stopped.args
            recorder.refuse(f"{reason}, in a rule that runs after the call", where)
            return None
        except Exception as error:
            # The caller may never ask for this gradient, and gets the error from `backward` if it does.
            raise Unreplayable(f"the gradient of its result fails ({error})") from error
        return rehearsal.guards if rehearsal.has_run else None

    def overlaps(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these tensors alias each other in a way that the program does not expect."""
        if len(set(tensors)) < len(tensors):
            return True
        if not self._written:
            return False
        used = self._written + self._read
        owners_differ = len({id(owner(tensors[i]._array)) for i in used}) == len(used)
        suspects = [i for i in used if _is_foreign(tensors[i])] if owners_differ else self._written
        return any(
            i != j and np.may_share_memory(tensors[i]._array, tensors[j]._array)
            for i in suspects
            for j in (used if i in self._written else self._written)
        )

    def claim(self, tensors: Sequence[Tensor]) -> bool:
        """Note the writes that a replay on these tensors is about to make. False if they overlap, and it cannot run."""
        references, memory, entries = self._claimed
        if len(set(tensors)) == len(tensors) and all(
            map(is_, map(_array_of, map(tensors.__getitem__, self._written)), map(call, references))
        ):
            # A training step writes the same arrays every time.
            for i in self._read if memory else ():
                if id(owner(tensors[i]._array)) in memory or _is_foreign(tensors[i]):
                    break
            else:
                writes.stamp(entries, _WRITER, lasting=True)
                return True
        if self.overlaps(tensors):
            return False
        arrays = all_writable([tensors[i] for i in self._written], _WRITER)
        writes.stamp(entries := [*map(writes.entry, arrays)], _WRITER, lasting=True)
        if not any(_is_foreign(tensors[i]) for i in self._written):
            self._claimed = [*map(weakref.ref, arrays)], {id(owner(array)) for array in arrays}, entries
        return True

    def replay(self, tensors: Sequence[Tensor], args: tuple, kwargs: dict) -> Any:
        """What the function would return, with the same effects, once `claim` has agreed."""
        for i, wanted in self._flips:
            tensors[i].requires_grad = wanted
        if self._before:
            self._before(tensors)
        arrays = [
            array
            if type(array := tensors[i]._array) is ndarray or isinstance(array, DeviceArray)
            else np.asarray(array)
            for i in self._sources
        ]
        for i in self._cleared:
            tensors[i]._grad = None
        try:
            made = self.program.run(arrays)
        except Exception as error:
            self._leave_gradients(tensors, *vars(error).pop("progress", (None, ())))
            raise
        for entry in self._claimed[2]:
            entry.writer = get_ident()  # the writes have ended, so this thread may keep copies again
        results = [*map(wrap, made[: self._returned])]
        for i in self._read_only:
            storage_of(results[i]).array.flags.writeable = False
        if self._tracked:
            pending = self._rules and PendingCall(self._rules, args, kwargs, tensors)
            self._join_tape(tensors, arrays + made, results, pending)
        for i, label in self._gradients:
            tensors[i]._grad = results[label] if type(label) is _Result else _value(label, tensors, results)
        return self._after(tensors, results)

    def _leave_gradients(self, tensors: Sequence[Tensor], function: Any, arrays: Sequence[Any]) -> None:
        """The Python step that has `function` has raised."""
        if self._store_on_error and function in self._steps:
            self._store_on_error(tensors, self._steps[function])
        for i, place in self._on_error.get(function, ()):
            if isinstance(place, Buffer):
                part = array_at(arrays[self._blocks.index(place.slot)], place, place.byte_strides)
                tensors[i]._grad = wrap(kernels.copy(part))
            else:
                tensors[i]._grad = _value(place, tensors, ())

    def _join_tape(self, tensors: Sequence[Tensor], arrays: list, results: list[Tensor], pending: Any) -> None:
        parents = tuple([tensors[i]._node for i in self._parents])
        if self._backward is Freed:
            for i in self._tracked:
                y = results[i]
                y._node = Node(Freed, parents, None, None, y._array.shape, y._array.dtype)
            return
        tracked = [results[i] for i in self._tracked]
        for i in self._copied:
            if (storage := tensors[self._sources[i]]._storage) is not None and storage.external:
                arrays[i] = _same_layout_copy(arrays[i])
        node = Node(self._backward, parents, tuple([arrays[i] for i in self._saved]), pending, len(tracked), None)
        for y, made in zip(tracked, output_nodes(node, tuple(tracked)), strict=True):
            y._node = made
        for i in self._passed_by:
            tracked[i]._node.op = PASSED_BY


def _same_layout_copy(array: np.ndarray) -> np.ndarray:
    """A copy with the very same strides, which a program was planned for."""
    if isinstance(array, DeviceArray):
        return array.same_layout_copy()
    copy = room_for(array)
    copy[...] = array
    return copy

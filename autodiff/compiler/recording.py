"""A finished recording: the guards that say when it applies, and the programs that stand in for the function."""

import functools
import weakref
from collections.abc import Sequence
from operator import attrgetter, call, is_
from typing import Any

import numpy as np
from numpy import ndarray

from autodiff import kernels
from autodiff.compiler.guards import added_attributes
from autodiff.compiler.purity import PLAIN, Unreplayable, is_record
from autodiff.compiler.recorder import Recorder
from autodiff.core.backward import backpropagate
from autodiff.core.modes import using
from autodiff.core.primitive import Output, output_nodes
from autodiff.core.storage import all_writable, storage_of
from autodiff.core.tape import Node, writes
from autodiff.core.tensor import Tensor, wrap
from autodiff.kernels.buffers import owner, physical_order
from autodiff.kernels.cuda.array import DeviceArray, on_gpu
from autodiff.transforms.trees import leaves, map_leaves, refill

# Each tracked output has a backward program of its own, for when others get no gradient.
_MOST_TRACKED_OUTPUTS = 16
_WRITER = "a compiled function"
_array_of = attrgetter("_data")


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
    return type(tensor._data) is DeviceArray or owner(tensor._data).base is not None


def _copied(recorder: Recorder, tensor: Tensor) -> int:
    """A block of its own with a tensor's values, as they are now."""
    return recorder.planned(recorder.run("result", kernels.copy, [tensor._data])).block


def _check_dicts(tree: Any) -> None:
    """Refuse a result that would not be put together again as it is."""
    if isinstance(tree, dict) and type(tree) is not dict:
        raise Unreplayable(f"it returns a {type(tree).__name__}; return a plain dict")
    for branch in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ():
        _check_dicts(branch)


class _Backward:
    """The op of the node that a replay leaves on the tape."""

    name = "compiled"
    saves = True
    elementwise = consumes = carries_mask = False

    def __init__(self, recorder: Recorder, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        draft, self.draft = recorder.draft, recorder.draft
        forward_steps, forward_blocks = draft.steps, len(draft.blocks)
        roots, targets = [y._node for y in outputs], [x._node for x in sources]
        self.orders = [physical_order(y.shape, y._data.strides) for y in outputs]
        choices = {tuple(range(len(outputs))), *((i,) for i in range(len(outputs)))}
        self.drafted: dict[tuple, tuple] = {}
        needed: set[int] = set()
        for choice in sorted(choices):
            draft.steps = []
            seeds = [
                kernels.zeros(outputs[i].shape, outputs[i].dtype, self.orders[i], like=outputs[i]._data) for i in choice
            ]
            given = [recorder.given(seed) for seed in seeds]
            chosen: Any = [roots[i] for i in choice]
            found = backpropagate(chosen, list(map(wrap, seeds)), targets, retain=True, on_tensors=True, cut=True)  # type: ignore[arg-type]
            results = {i: _copied(recorder, found[node]) for i, node in enumerate(targets) if node in found}
            steps = kernels.native("fusion").without_dead_work(draft.steps, results.values())
            self.drafted[choice] = steps, given, results
            needed.update(*(step.reads for step in steps))
        draft.steps = forward_steps
        written = set().union(*(step.writes for step in forward_steps))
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
            self.programs[choice] = self.draft.program(steps, [*self.saved, *given], list(results.values()))
        seeds = [kernels.as_array(g[i]) for i in choice]
        for at, (i, block) in enumerate(zip(choice, given, strict=True)):
            if seeds[at].strides != self.draft.blocks[block].strides:
                seeds[at] = kernels.copy(seeds[at], order=self.orders[i])
        return dict(zip(results, self.programs[choice].run([*node.saved, *seeds]), strict=True))

    def pull(self, node: Node, g: tuple, parents: tuple, on_tensors: bool) -> Sequence:
        if on_tensors:
            raise NotImplementedError(
                "a compiled function has first derivatives only, outside transforms and other compiled functions; "
                "compile the function that takes the gradient instead"
            )
        reached = tuple(i for i, gradient in enumerate(g) if gradient is not None)
        parts = [
            self._run(choice, node, g) for choice in ([reached] if reached in self.drafted else [(i,) for i in reached])
        ]
        terms = ([part[i] for part in parts if i in part] for i in range(len(parents)))
        return [functools.reduce(np.add, found) if found else None for found in terms]


class _Freed:
    """The op of a result whose graph the function's own backward pass used up."""

    name = "the compiled function"
    saves = True
    elementwise = consumes = carries_mask = False


class _PassedBy(Output):
    """The op of a result from which another was computed. That one's gradient goes straight to the inputs."""

    sees_whole_gradient = False


_PASSED_BY = _PassedBy(_Backward.name)


class Recording:
    """`claim(tensors)` and then `replay(tensors)` repeat a call, on the tensors that the guards' check returned."""

    def __init__(self, recorder: Recorder, returned: Any) -> None:
        guards = recorder.guards
        self._results: list[int] = []
        self._labels: dict[int, Any] = {}
        _check_dicts(returned)
        self._form = map_leaves(lambda leaf: self._label(recorder, leaf), returned)
        outputs = list({id(y): y for y in leaves(returned) if type(self._labels.get(id(y))) is _Result}.values())
        blocks = [recorder.planned(y._data).block for y in outputs]
        if not recorder.inputs.keys().isdisjoint(blocks):
            raise Unreplayable("it returns a view of a tensor made outside it; return a clone()")
        # Results that share memory come back apart, so a write to one must not pass unseen by the other.
        self._read_only = [self._labels[id(y)] for y, b in zip(outputs, blocks, strict=True) if blocks.count(b) > 1]
        self._gradients = [
            (self._label(recorder, tensor), self._label(recorder, tensor._grad))
            for tensor in recorder.assigned.values()
        ]
        if any(tensor._grad is not None and tensor._grad.requires_grad for tensor in recorder.assigned.values()):
            raise Unreplayable("it leaves a `grad` that has a graph")
        # Old gradients that the call never reads are dropped first, as zero_grad would.
        self._cleared = [
            self._label(recorder, x) for key, x in recorder.assigned.items() if key not in recorder.first_gradients
        ]
        self._bind_inputs(recorder)
        self._record_backward(recorder, [y for y in outputs if y.requires_grad])
        given = self._bind_inputs(recorder)
        self._sources = [int(self._label(recorder, tensor)) for _, (_, (tensor, *_)) in sorted(recorder.inputs.items())]
        written = {recorder.planned(tensor._data).block for tensor, _ in recorder.journal}
        self._written = [i for i, block in zip(self._sources, given, strict=True) if block in written]
        self._read = [i for i, block in zip(self._sources, given, strict=True) if block not in written]
        # The arrays that the latest replay wrote, the ids of their owners, and their entries in `writes`.
        self._claimed: tuple[list, set[int], list] = [lambda: None], set(), []
        saved = self._backward.saved if isinstance(self._backward, _Backward) else []
        if not written.isdisjoint(saved):
            raise Unreplayable("it writes in place to a tensor that its backward pass reads")
        self._returned = len(self._results)
        self._results += [block for block in saved if block not in given]
        self._saved = [[*given, *self._results].index(block) for block in saved]
        self._copied = [i for i in self._saved if i < len(given)]
        if self.overlaps(guards.tensors):
            # Calls on tensors that lie apart can still be replayed.
            places = ", ".join(guards.variables[id(tensor)] for tensor in guards.tensors)
            guards.require(f"{guards.constant(self.overlaps)}([{places}])")
            raise Unreplayable("it writes in place to memory that two of its tensors share")
        if recorder.watcher.obstacle is None:
            self.program = recorder.draft.program(recorder.draft.steps, given, self._results)
        self._flip = recorder.watcher.switches.flipper(guards.tensors)
        del self._labels

    def _label(self, recorder: Recorder, value: Any) -> Any:
        """What stands for a value that the call returns or stores."""
        if not isinstance(value, Tensor):
            if not isinstance(value, PLAIN) and (is_record(value) or not recorder.watcher.existed(value)):
                raise Unreplayable(f"it returns a {type(value).__name__}; return tensors, in lists, tuples or dicts")
            return value
        if id(value) not in self._labels:
            if recorder.is_outside(value):
                recorder.guards.adopt(value)
                self._labels[id(value)] = _Input(next(i for i, x in enumerate(recorder.guards.tensors) if x is value))
            elif value._grad is not None or added_attributes(value):
                raise Unreplayable("it returns a tensor that it gave a `grad` or an attribute; return that beside it")
            else:
                value.requires_grad  # noqa: B018 (brings a view up to date)
                self._labels[id(value)] = _Result(len(self._results))
                self._results.append(_copied(recorder, value))
        return self._labels[id(value)]

    @staticmethod
    def _bind_inputs(recorder: Recorder) -> list[int]:
        """Decide which outside tensors supply each block."""
        guards = recorder.guards
        for _, holders in recorder.inputs.values():
            holders[:] = [tensor for tensor in holders if guards.knows(tensor)] or holders
            for tensor in holders:
                guards.adopt(tensor)
            for other in holders[1:]:
                guards.require(f"{guards.variables[id(holders[0])]}._data is {guards.variables[id(other)]}._data")
        return sorted(recorder.inputs)

    def _record_backward(self, recorder: Recorder, tracked: list[Tensor]) -> None:
        self._tracked = [self._labels[id(y)] for y in tracked]
        self._backward: Any = _Freed
        self._parents: list[_Input] = []
        nodes = recorder.nodes_under([y._node for y in tracked if y._node])
        outside = {x._node: x for x in recorder.guards.tensors if x._node in nodes}
        self._parents = [self._label(recorder, x) for x in outside.values()]
        inner = [node for node in nodes if node.number > recorder.started]
        if not tracked or any(node.saved is None for node in inner):
            return
        if len(tracked) > _MOST_TRACKED_OUTPUTS:
            raise Unreplayable(
                f"it returns over {_MOST_TRACKED_OUTPUTS} tensors that require grad; stack or detach them"
            )
        others = nodes - outside.keys()
        # A leaf that nothing holds any more has no use for a gradient.
        lost = any(node.number < recorder.started or (node.op is None and node.params() is not None) for node in others)
        if lost or any(node.hooks for node in inner) or not outside:
            raise Unreplayable("the graph of its result has hooks, or leaves that it made")
        upstream = recorder.nodes_under([parent for y in tracked for parent in y._node.parents if parent])  # type: ignore[union-attr]
        self._passed_by = [i for i, y in enumerate(tracked) if y._node in upstream]
        try:
            with using(grad=False):
                self._backward = _Backward(recorder, tracked, list(outside.values()))
        except Exception as error:
            # The caller may never ask for this gradient, and gets the error from `backward` if it does.
            raise Unreplayable(f"the gradient of its result fails ({error})") from error

    def overlaps(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these tensors alias each other in a way that the program does not expect."""
        if len(set(tensors)) < len(tensors):
            return True
        if not self._written:
            return False
        used = self._written + self._read
        owners_differ = len({id(owner(tensors[i]._data)) for i in used}) == len(used)
        suspects = [i for i in used if _is_foreign(tensors[i])] if owners_differ else self._written
        return any(
            i != j and np.may_share_memory(tensors[i]._data, tensors[j]._data)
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
                if id(owner(tensors[i]._data)) in memory or _is_foreign(tensors[i]):
                    break
            else:
                writes.stamp(entries, _WRITER)
                return True
        if self.overlaps(tensors):
            return False
        arrays = all_writable([tensors[i] for i in self._written], _WRITER)
        if not any(_is_foreign(tensors[i]) for i in self._written):
            self._claimed = [*map(weakref.ref, arrays)], {id(owner(array)) for array in arrays}, writes.entries(arrays)
        return True

    def replay(self, tensors: Sequence[Tensor]) -> Any:
        """What the function would return, with the same effects, once `claim` has agreed."""
        if self._flip:
            self._flip(tensors)
        arrays = [
            array if type(array := tensors[i]._data) is ndarray or type(array) is DeviceArray else np.asarray(array)
            for i in self._sources
        ]
        for i in self._cleared:
            tensors[i]._grad = None
        made = self.program.run(arrays)
        results = [*map(wrap, made[: self._returned])]
        for i in self._read_only:
            storage_of(results[i]).array.flags.writeable = False
        if self._tracked:
            self._join_tape(tensors, arrays + made, results)
        for i, label in self._gradients:
            tensors[i]._grad = results[label] if type(label) is _Result else _value(label, tensors, results)
        if type(self._form) is _Result:
            return results[self._form]
        return refill(self._form, (_value(label, tensors, results) for label in leaves(self._form)))

    def _join_tape(self, tensors: Sequence[Tensor], arrays: list, results: list[Tensor]) -> None:
        parents = tuple([tensors[i]._node for i in self._parents])
        if self._backward is _Freed:
            for i in self._tracked:
                y = results[i]
                y._node = Node(_Freed, parents, None, None, y._data.shape, y._data.dtype)
            return
        tracked = [results[i] for i in self._tracked]
        for i in self._copied:
            if (storage := tensors[self._sources[i]]._storage) is not None and storage.external:
                arrays[i] = _same_layout_copy(arrays[i])
        node = Node(self._backward, parents, tuple([arrays[i] for i in self._saved]), None, len(tracked), None)
        for y, made in zip(tracked, output_nodes(node, tuple(tracked)), strict=True):
            y._node = made
        for i in self._passed_by:
            tracked[i]._node.op = _PASSED_BY


def _same_layout_copy(array: np.ndarray) -> np.ndarray:
    """A copy with the very same strides, which a program was planned for."""
    if type(array) is DeviceArray:
        return on_gpu("program").same_layout_copy(array)
    low, high = np.lib.array_utils.byte_bounds(array)
    start = array.__array_interface__["data"][0] - low
    copy = np.ndarray(array.shape, array.dtype, np.empty(high - low, np.uint8), start, array.strides)
    copy[...] = array
    return copy

"""The engine's side of a recording. Each op really runs, so that a function that cannot be replayed loses nothing."""

import contextlib
import functools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.autograd.engine import accumulating
from autodiff.compiler.forgetting import Forgetter
from autodiff.compiler.heap import Heap
from autodiff.compiler.purity import Unreplayable
from autodiff.compiler.user_ops import Body, BodyWatcher, Rehearsal, RehearsedBody, has_users_code, within
from autodiff.compiler.watcher import Watcher
from autodiff.core import (
    ArrayOp,
    Node,
    Op,
    Partial,
    Sweep,
    Tensor,
    mode,
    nodes_behind,
    refresh,
    tick,
    without,
    wrap,
    writes,
)
from autodiff.devices import strided
from autodiff.graph import attention
from autodiff.graph.folding import Folder
from autodiff.graph.lowering import traced
from autodiff.graph.nodes import ALIAS, OpNode
from autodiff.kernels import Call, DeviceArray, Draft, Planned, owner, quietly
from autodiff.kernels.draft import map_results
from autodiff.ops.effects import Replaying
from autodiff.random import current_generator
from autodiff.trees import leaves, map_leaves, refill

_RESULT = ArrayOp("result", kernels.copy)


class _Journal(list):
    """Keeps only what undoes writes to outside tensors."""

    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = weakref.proxy(recorder)

    def append(self, entry: tuple[Tensor, np.ndarray]) -> None:
        recorder, storage = self.recorder, entry[0]._storage
        block = recorder.planned(entry[0]._array).block
        if entry[1].size:  # a write to no elements needs no step
            recorder.unexplained[block] = recorder.guards.where
        recorder.originals.pop(block, None)
        if block in recorder.inputs:
            super().append(entry)
        elif storage is not None and storage.external and recorder.draft.blocks[block].values is not None:
            recorder.refuse("it writes to a NumPy array through a tensor; make that tensor outside the function")


def _hold(holders: dict[int, dict[int, Tensor]], tensor: Tensor) -> None:
    """File a tensor under the id of its array, and then its own."""
    if tensor.layout is not strided:  # its values are a tensor of their own
        return
    if tensor._storage is not None and tensor._storage.deferred:
        refresh(tensor)
    tensor._array = kernels.as_array(tensor._array)
    holders[id(tensor._array)][id(tensor)] = tensor


class Recorder(Replaying):
    """Turns what the engine computes into the nodes of a graph."""

    def __init__(self, heap: Heap, locks: contextlib.ExitStack) -> None:
        # What is held until the first replay has ended.
        self._locks = locks
        self.draft = Draft()
        self.nodes: list[OpNode] = []
        self.heap, self.watcher = heap, Watcher(heap)
        self.watcher.repeats_changes = True
        self.guards, self.refuse, self.started = self.watcher.guards, self.watcher.refuse, tick()
        # Where in the draft each live array lies, by id.
        self._places: dict[int, tuple[int, int, Any]] = {}
        self._holders: dict[int, dict[int, Tensor]] = defaultdict(dict)
        # The ids of the owners of those arrays.
        self._owners: set[int] = set()
        self.watcher.on_tensor = functools.partial(_hold, self._holders)
        # For each block that outside tensors hold: its array, and those tensors.
        self.inputs: dict[int, tuple[np.ndarray, list[Tensor]]] = {}
        # The arrays that constant blocks were copied from, for as long as no step has written those.
        self.originals: dict[int, np.ndarray] = {}
        # Whether a view has moved an outside tensor to C order.
        self.reordered = False
        self.journal = _Journal(self)
        # Blocks that were opened for writing, and that no step has written since, each with the line that opened it.
        self.unexplained: dict[int, str] = {}
        # What the effects may change in a replay, such as a scheduler and its optimizer's groups.
        self._affected: list[Any] = []
        # Tensors that the effects write, of which a program knows nothing.
        self._counts: list[Tensor] = []
        # Outside tensors whose `grad` was assigned; and those whose `grad` was read first, with what it was.
        self.assigned: dict[int, Tensor] = {}
        self.first_gradients: dict[int, tuple[Tensor, Any]] = {}
        # Each Python step, with the tensors in `assigned` by then and their `located` gradients.
        self.gradients_at: list[tuple[Any, list[tuple[Tensor, Any]]]] = []
        # For each call of a user's op: its name, and what watched its body.
        self._bodies: list[tuple[str, BodyWatcher]] = []
        # The Python steps that run users' code, which may read anything: the number and the name of each.
        self.users_steps: list[tuple[int, str]] = []
        # Whether a step does more than compute, so that the call could not be made a second time.
        self.has_effects = False
        # Whether an `exchange` has passed on what the ops computed one by one. Replays must then give the same bits.
        self.has_exchanged = False
        self.has_returned = False
        self._folder, self._attention, self.forgetter = Folder(), attention.Finder(self), Forgetter(self)
        # Whether the function does more with its graph than one plain backward pass, and so needs every node of it.
        self.needs_tape = self._has_swept = False
        # The ops outside backward passes, the elements that they give, and whether such a pass followed the obstacle.
        self.op_count, self.element_count, self.sweeps_late = 0, 0, False
        writes.finish_readers()
        self.adopt(current_generator()._state)
        heap.listen(self._meet)

    def _meet(self, tensor: Tensor) -> None:
        """The function is about to use an outside tensor for the first time."""
        self.unwatched(functools.partial(self.adopt, tensor))
        if (place := self._places.get(id(array := tensor._array))) is not None:
            # An op has used its array already: through another tensor, or as a NumPy array, and so as a constant.
            held, holders = self.inputs.get(place[0], (None, []))
            if held is not array:
                del self._places[id(array)]
            elif not any(holder is tensor for holder in holders):
                holders.append(tensor)

    @property
    def active(self) -> bool:
        """Whether a replay still looks possible."""
        return self.watcher.obstacle is None

    def remember(self, planned: Planned) -> np.ndarray:
        """Note where an array lies in the draft, and return it."""
        places, key = self._places, id(planned.array)
        places[key] = planned.block, planned.offset, weakref.ref(planned.array, lambda _: places.pop(key, None))
        return planned.array

    def is_variable(self, array: Any) -> bool:
        """Whether an array's values may differ in a replay."""
        if id(array) in self._places:
            block = self._places[id(array)][0]
            return self.draft.blocks[block].values is None or block in self.draft.written
        return bool(self._holders_of(array))

    def _holders_of(self, array: Any) -> list[Tensor]:
        """The outside tensors whose array this is."""
        is_array = isinstance(array, np.ndarray | DeviceArray)
        if id(array) not in self._holders and is_array and id(owner(array)) in self._owners:
            self.heap.meet_all()  # it was reached through the storage of an alias, and not through its own tensor
        return [tensor for tensor in self._holders.get(id(array), {}).values() if tensor._array is array]

    def planned(self, array: Any) -> Planned:
        """Where an array lies in the draft. One that no op made belongs to an outside tensor, or is a constant."""
        if id(array) in self._places:
            block, offset, _ = self._places[id(array)]
            if block in self.originals and self.originals[block].tobytes() != self.draft.blocks[block].values.tobytes():
                self.refuse("it changes a NumPy array that an op has used; change a copy")
            return Planned(array, block, offset)
        holders = self._holders_of(array)
        planned = self.draft.adopt(array) if holders else self.draft.constant(array)
        if holders:
            self.inputs[planned.block] = array, holders
        elif planned.array is array:
            self.originals[planned.block] = array
        if planned.array is array:
            self.remember(planned)
        return planned

    def adopt(self, tensor: Tensor) -> None:
        """Count as outside state a tensor that the library has just made to keep, such as an optimizer's moment."""
        _hold(self._holders, tensor)
        self._owners.add(id(owner(tensor._array)))

    def adopt_count(self, tensor: Tensor) -> None:
        """`adopt` an optimizer's count of steps, which an effect advances."""
        self.adopt(tensor)
        self._counts.append(tensor)

    def given(self, array: np.ndarray) -> int:
        """The number of a new block, for an array that each replay supplies."""
        planned = self.draft.adopt(array)
        self.remember(planned)
        return planned.block

    def _add(self, op: Op, params: dict, function: Callable, arrays: Sequence, native: bool, acts: bool = False) -> Any:
        """A node for `op`, whose value is `function(*arrays)`. If `native`, that may be tried on planned arrays.

        If it `acts`, it runs even where nothing uses its result.
        """
        with self.watcher.paused(), without([self], journal=None):
            if not self.active:
                return quietly(function, *arrays)
            planned = [x if x is None else self.planned(x) for x in arrays]
            try:
                node, result = traced(self.draft, op, params, function, planned, native, acts)
            except Exception:
                self.refuse(f"it goes on after {op.name} has raised")
                raise
            self.has_effects |= acts
            self.forgetter.note(node, function if native else None, planned, result)
            if self._keep(node, waits=not (native or acts)) and self.watcher.is_inside_try(native):
                self.refuse(f"{op.name} may raise, and a replay would not enter the `try` statement's handler")
            return map_results(self.remember, result)

    def _keep(self, node: OpNode, waits: bool) -> bool:
        """Add a node, and note the gradients that an error in it would leave. Returns whether it can raise."""
        self.nodes.append(node)
        for block in set().union(*(step.writes for step in self.draft.steps)):
            self.unexplained.pop(block, None)
            self.originals.pop(block, None)
        calls = [step for step in self.draft.steps if isinstance(step, Call)]
        for call in calls:
            call.function = functools.partial(call.function)  # so that it tells this step from all others
            call.waits = waits
            if not self.has_returned:
                self.gradients_at.append((call, [(x, self.located(x._grad)) for x in self.assigned.values()]))
                self.guards.changes.clock = len(self.gradients_at)
        return bool(calls)

    def located(self, gradient: Tensor | None) -> Any:
        """The buffer that a gradient lies in now; or the gradient itself, if it is None or an outside tensor."""
        if gradient is None or self.is_outside(gradient):
            return gradient
        return self.draft.buffer(self.planned(gradient._array))

    def copied(self, tensor: Tensor) -> int:
        """A block of its own with a tensor's values, as they are now."""
        return self.planned(self._add(_RESULT, {}, kernels.copy, [tensor._array], native=True)).block

    def apply(self, op: Op, inputs: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        # With no other handler, such an op runs none of the user's code, and watching its calls would only take time.
        tracer = sys.gettrace()
        sys.settrace(None if op.built_in and not (op.made_of_ops or op.writes) and len(mode.handlers) == 1 else tracer)
        try:
            result = proceed(op, inputs, params)
            self._folder.note(op, inputs, result)
            self.op_count += 1
            self.element_count += sum(y._array.size for y in leaves(result) if isinstance(y, Tensor))
            if op in attention.STEPS and self.active and len(mode.intercepting) == 1:
                product = self.nodes[-1]
                if self._attention.note(op, inputs, params, result):
                    self.nodes[-1].parts = [product]
            return result
        finally:
            sys.settrace(tracer)

    def compute(self, op: Op, arrays: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        if op.made_of_ops:
            return op.forward(*arrays, **params)
        if op.view and self.active:
            with without([self]):
                view = op.forward(*arrays, **params)
            if owner(view) is owner(arrays[0]):
                return self.view(view, arrays[0], op, params)
        return self._run_op(op, op, arrays, params)

    def _run_op(self, op: Any, work: Any, arrays: Sequence[Any], params: dict) -> Any:
        """`work` is the op itself, or stands for its fused gradient."""
        name, function = work.name, functools.partial(work.forward, **params)
        if op.built_in or not self.active:
            return self._add(work, params, function, arrays, op.built_in)
        watcher = RehearsedBody(self.heap, self.guards) if self.has_returned else BodyWatcher(self.heap)
        watcher.guards.where = self.guards.where
        self.unwatched(functools.partial(watcher.hold, op, params, self))
        result = self._add(work, params, Body(name, function, watcher), arrays, native=False)
        if self.active:
            # On other values, a body whose result is unused may still raise or print.
            self.draft.steps[-1].acts = not self.has_returned
            self.has_effects |= not watcher.is_pure
            self._bodies.append((name, watcher))
            self.users_steps.append((self.guards.changes.clock - 1, name))
            if self.has_returned:
                self.unwatched(functools.partial(watcher.report, name, self))
        return result

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[Rehearsal]:
        """The function has returned, and the rules that run in this block are not meant to have any effect."""
        rehearsal, refuse = Rehearsal(self.heap, self.guards), self.refuse
        self.refuse = rehearsal.refuse
        try:
            with rehearsal.watching():
                yield rehearsal
        finally:
            self.refuse = refuse

    def fused_gradients(self, node: Node, g: Any, needs: tuple[bool, ...]) -> list | None:
        op, saved, params = node.op, tuple(node.saved), node.params | {"needs": needs}
        is_traced = any(x is not None and x._trace is not None for x in leaves(g))
        if mode.grad or is_traced or any(isinstance(x, Tensor) for x in leaves(saved)):
            return None  # eager mode would not run the fused rule either
        given = map_leaves(lambda x: x._array if isinstance(x, Tensor) else x, (g, saved))
        form = map_leaves(lambda _: None, given)
        kinds: list = []

        def rule(*arrays: Any, **params: Any) -> list:
            gradients = op.first_order(*refill(form, arrays), params)
            kinds[:] = [type(x) if isinstance(x, Partial) else None for x in gradients]
            return [
                part for x in gradients for part in ((x.gradient, x.where) if isinstance(x, Partial) else (x, None))
            ]

        found = self._run_op(op, ArrayOp(f"{op.name} backward", rule), leaves(given), params)
        parts = [x if x is None else wrap(x) for x in found]
        return [kind(x, where) if kind else x for kind, x, where in zip(kinds, parts[::2], parts[1::2], strict=True)]

    def view(self, view: np.ndarray, source: np.ndarray, op: Any = ALIAS, options: dict | None = None) -> Any:
        """Note that `view` is a NumPy view of `source`, which `op` has taken, and return it."""
        if self.active and view is not source:
            planned = self.planned(source)
            if planned.array is source or owner(planned.array) is owner(source):
                old, new = self.draft.buffer(planned), self.draft.buffer(viewed := planned.viewed(view))
                options = {"place": replace(new, offset=new.offset - old.offset)} if options is None else options
                self.nodes += [] if new == old else [OpNode(op, options, [old], [new], steps=[])]
                return self.remember(viewed)
        return view

    def on_reorder(self, alias: Tensor, ordered: np.ndarray) -> None:
        self.view(alias._array, ordered)
        self.reordered |= self.is_outside(alias)

    def checkpoint(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        """Make a call whose inner values the replays compute a second time, where the backward pass needs them."""
        return self.forgetter.checkpoint(function, args, kwargs, self._attention.fused_nodes)

    def unwatched(self, action: Callable[[], Any]) -> Any:
        """Call `action`, of which the recording is to know nothing."""
        with self.watcher.paused(), without([self], journal=None):
            return action()

    def effect(self, name: str, action: Callable[[], Any], arguments: Any = (), waits: bool = False) -> Any:
        """Call `action` now and in every replay. It gives an array of a fixed shape, or None.

        Effects keep their order. One that may read a tensor `waits` for the kernels before it too.
        """
        if self.has_returned:
            self.refuse(f"it needs {name}")
        if any(isinstance(x, Tensor) for x in leaves(arguments)):
            self.refuse(f"{name} reads a tensor's values in Python")
        with self.watcher.paused(), without([self], journal=None):
            self._affected += within(arguments)
            with self.guards.changes.forbidden(self.refuse):
                result = action()
            if not self.active:
                return result
            self._affected += (affected := within(arguments))
            for value in filter(self.guards.knows, affected):
                self.guards.pin(value)
            if any(map(has_users_code, affected)):
                self.users_steps.append((self.guards.changes.clock, name))
            # The replay that ends this recording must not act a second time.
            unused = [result] * 2
            work = ArrayOp(name, action)
            node, planned = traced(self.draft, work, {}, lambda: unused.pop() if unused else action(), [], False, True)
            self._keep(node, waits)
            self.has_effects = True
            return map_results(self.remember, planned)

    def exchange(self, name: str, action: Callable[..., tuple], arrays: Sequence[Any]) -> Any:
        """`action(*arrays)`, which other processes wait for, and so runs exactly once for each call of the function."""
        if self.has_returned:
            raise Unreplayable(f"it needs {name}; compile the whole step, with its backward")
        self.has_exchanged = True
        unused: list[tuple] = []

        def act(*arrays: Any) -> tuple:
            # As in `effect`, the replay that ends this recording takes the result that is there.
            return unused.pop() if unused else action(*arrays)

        result = self._add(ArrayOp(name, action), {}, act, arrays, native=False, acts=True)
        unused.append(tuple([x if x is None else np.array(x) for x in result]))
        return result

    def require_that(self, condition: str, *objects: Any) -> None:
        """Replay only while `condition` holds. It is source in which {0}, {1}... stand for `objects`."""
        if self.guards.first_time((condition, *map(id, objects))):
            self.guards.require(condition.format(*map(self.guards.constant, objects)))

    def require_items(self, container: list | dict) -> None:
        """Replay only while a list, or the keys and values of a dict, are the very objects that they are now."""
        self.guards.require_items(container)

    def require_attributes(self, holder: object, names: Sequence[str]) -> None:
        """Guard attributes that trusted code reads of an outside object. A tensor among them becomes an input."""
        with self.watcher.paused():
            self.guards.adopt(holder)
            for name in names:
                self.guards.note(f"{self.guards.variables[id(holder)]}.{name}", getattr(holder, name))

    def on_fields(self, record: object, names: Sequence[str]) -> None:
        """A dataclass is being taken apart. If it is outside state, guard its fields and all that they hold."""
        if self.active and self.watcher.is_outside(record):
            try:
                with self.watcher.paused():
                    self.guards.adopt(record)
                    for name in names:
                        self.guards.use(self.guards.note_attribute(record, name))
            except Unreplayable as error:
                self.refuse(str(error))

    def on_options(self, options: dict) -> None:
        """An effect is about to read `options`. A replay would not repeat the function's own changes to them."""
        if id(options) in self.guards.number_sources:
            now = [*options.values()]
            self.guards.what = "an optimizer's options"
            self.require_that("[*{0}.values()] == {1}", options, now)

    def on_values(self, tensor: Tensor, asker: str) -> None:
        if self.active and self.is_variable(tensor._array):
            self.refuse(f"{asker} reads a tensor's values in Python")

    def on_gradient(self, tensor: Tensor, assigning: bool) -> None:
        if not self.active or id(tensor) in self.assigned or not self.is_outside(tensor):
            return
        with self.watcher.paused():  # which would follow the guards' own use of `inspect`
            self.guards.adopt(tensor)
            if assigning:
                self.assigned[id(tensor)] = tensor
            elif id(tensor) not in self.first_gradients:
                self._locks.enter_context(accumulating)
                self.first_gradients[id(tensor)] = tensor, tensor._grad
                self.guards.note(f"{self.guards.variables[id(tensor)]}._grad", tensor._grad)

    def backward(self, sweep: Sweep, proceed: Callable[[Sweep], None]) -> None:
        if not (self.has_returned or self.needs_tape):
            inner = (node for node in nodes_behind(sweep.roots, self.started) if node.op is not None)
            self.needs_tape = self._has_swept or mode.grad or any(x.hooks or x in sweep.targets for x in inner)
            self._has_swept = True
        if not sweep.cut and min((node.number for node in sweep.targets), default=0) < self.started:
            for node in nodes_behind(sweep.roots, self.started):
                if node.number < self.started and (node.op is not None or node.hooks):
                    self.refuse("backward reaches hooks, or ops that ran before the function was called")
        self.sweeps_late |= not self.active
        counts = self.op_count, self.element_count
        with self._folder.folding(sweep), self._attention.shortcuts(sweep):
            proceed(sweep)
        self.op_count, self.element_count = counts

    def is_outside(self, tensor: Tensor) -> bool:
        """Whether a tensor is outside state."""
        return self.watcher.is_outside(tensor) or id(tensor) in self._holders.get(id(tensor._array), ())

    def check_finished(self, same_settings: bool) -> None:
        """The function has returned: refuse it if it changed what no step changes."""
        self.has_returned = True
        if not same_settings:
            self.refuse("it changes the grad mode or a setting")
        for where in self.unexplained.values():
            self.refuse("it seeds a generator, or writes a tensor in a way that cannot be recorded", where)
        for name, watcher in self._bodies:
            watcher.report(name, self)
        for value in self._affected:
            if id(value) in self.guards.number_sources:
                where, what = self.guards.number_sources[id(value)]
                self.refuse(f"it reads {what}, which a scheduler's step may change; read it outside", where)
        if self.active:
            self.guards.changes.finish(self._affected)
        if any(tensor._array is not array for array, holders in self.inputs.values() for tensor in holders):
            self.refuse("it replaces the memory of a tensor made outside it")
        counts = {id(owner(count._array)) for count in self._counts}
        if any(id(owner(array)) in counts for array, _ in self.inputs.values()):
            self.refuse("it uses the count of steps that its optimizer advances; keep a count of your own in a tensor")
        for tensor in self.guards.tensors:
            if tensor._node is not None and tensor._node.op is not None and tensor._node.number > self.started:
                self.refuse("it records a write on a tensor made outside it")

    def undo_gradients(self) -> None:
        """Put back each `grad` that the function read before it assigned it."""
        for tensor, gradient in self.first_gradients.values():
            tensor._grad = gradient

    def unchanged_state(self, check: Callable, args: tuple, kwargs: dict) -> list[Tensor]:
        """The outside tensors. Refuses a function that has changed what a replay does not, and so fails its guards."""
        now = [(tensor, tensor._grad) for tensor, _ in self.first_gradients.values()]
        self.undo_gradients()
        with self.guards.changes.as_before():
            found = check(args, kwargs)
        for tensor, gradient in now:
            tensor._grad = gradient
        if (failed := self.guards.first_failure(found)) is not None:
            where, what = self.guards.origins[failed]
            self.refuse(f"it changes {what}, which is state outside it", where)
        return found

"""`compile`, and the cache of recordings behind a compiled function."""

import contextlib
import functools
import itertools
import sys
import traceback
import types
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autodiff import backends, devices, dtypes, marks
from autodiff.autograd.engine import accumulating
from autodiff.compiler.heap import Heap
from autodiff.compiler.parts.running import Parts, Trail, as_function, trail_to
from autodiff.compiler.purity import Unreplayable, is_record
from autodiff.compiler.recorder import Recorder
from autodiff.compiler.recording import Recording, Whole
from autodiff.conventions import pytorch
from autodiff.core import Tensor, as_operand, mode, storage_of, using
from autodiff.kernels import get_num_threads
from autodiff.kernels.buffers import pool
from autodiff.ops import casting, overriding
from autodiff.ops.index.writes import undo
from autodiff.ops.memory import put_in_order
from autodiff.transforms.boundary import as_argument, is_differentiable, like_inputs, to_tensor
from autodiff.trees.parameters import leaves, map_leaves

# For one set of argument shapes. A part has fewer, since numbers that the function reads from tensors flow into it.
MOST_RECORDINGS, _MOST_FOR_A_PART = 12, 5
# Past `MOST_RECORDINGS` in all, other shapes run eagerly until they have come this often, and so are likely to repay.
CALLS_TO_EARN_A_RECORDING = 20
MOST_IN_ALL = 128
# A part with fewer ops than this runs faster as it is.
_LEAST_OPS = 4
# So does a whole step below both of these counts, if it would be cut before its `backward`.
_LEAST_OPS_TO_CUT, _LEAST_ELEMENTS_TO_CUT = 24, 1 << 17
_MOST_GUESSES = 3
# Once the cache is full, or this many recordings in a row have failed, the next one waits for some calls: twice as
# many each time, so that a function whose state keeps changing spends next to nothing on them.
MOST_FAILURES = 3
CALLS_BETWEEN_RECORDINGS = 200


class EagerWarning(UserWarning):
    """A compiled function runs uncompiled."""


class _Entry(NamedTuple):
    check: Callable[[tuple, dict], Any]
    origins: list[tuple[str, str]]
    # None if calls that pass the check run eagerly, because of `obstacle`.
    recording: Recording | None
    obstacle: str | None
    # Weak references to the objects that the check needs, whose callbacks retire the entry.
    references: list[weakref.ref]
    shapes: tuple
    # Held from the check to the end of the replay, since other threads may add to a `grad` that this one adds to.
    lock: Any = contextlib.nullcontext()


def _retire(owner: "weakref.ref[Compiled]", guard: int, dead: weakref.ref) -> None:
    """An object has died, so no call can pass its guard. Free the entry that has it, which may hold a model's state."""
    if (compiled := owner()) is not None:
        # It still takes up a place, or a function that is given a new object at each call would record at each call.
        compiled._entries = [
            _Entry(
                lambda args, kwargs: guard,
                entry.origins,
                None,
                entry.obstacle or "what it used is gone",
                [],
                entry.shapes,
            )
            if any(reference is dead for reference in entry.references)
            else entry
            for entry in compiled._entries
        ]


def _settings() -> tuple:
    defaults = dtypes.get_default_dtype(), devices.default.device
    return mode.grad, get_num_threads(), *defaults, *backends.in_force(), *casting.in_force()


def _as_input(value: Any) -> Any:
    numeric = type(value) is np.ndarray and value.dtype in dtypes.NUMERIC
    return as_argument(as_operand(value), value) if numeric else value


def _shapes(arguments: Any) -> tuple:
    """The shapes of the tensors among some arguments, and in the fields of those that are records."""
    found = leaves(arguments)
    found += leaves([getattr(x, "__dict__", None) for x in found if not isinstance(x, Tensor) and is_record(x)])
    return tuple([x._array.shape for x in found if isinstance(x, Tensor)])


def _put_in_order(arguments: Any) -> bool:
    """Move the tensors among `arguments` to C order. Returns whether any has moved."""
    tensors = [x for x in leaves(arguments) if isinstance(x, Tensor) and storage_of(x).aliases is not None]
    for tensor in tensors:
        put_in_order(tensor)
    return bool(tensors)


class Compiled:
    """A function that replays recordings of itself. See `compile`."""

    def __init__(self, function: Callable, fullgraph: bool, part_of: Whole | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._fullgraph = function, fullgraph
        self._entries: list[_Entry] = []
        self._part_of, self._is_too_small = part_of, False
        # What runs in place of the function where it cannot be replayed whole.
        self._parts: Parts | None = None
        self._needs_tape = bool(part_of and part_of.needs_tape)
        # How often each set of shapes has run eagerly for want of a recording.
        self._misses: Counter[tuple] = Counter()
        self._calls_to_earn = CALLS_TO_EARN_A_RECORDING
        self._calls_since_recording = self._failures = self._reorders = self._fills = 0
        self._pause, self._warned = CALLS_BETWEEN_RECORDINGS, False
        # A transform takes floats and arrays, and then gives NumPy values.
        self._is_transform = marks.is_transform(function) and not part_of

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple:
        return Compiled, (self._function, self._fullgraph)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_transform and args and not any(isinstance(x, Tensor) for x in leaves(args)):
            given = map_leaves(lambda x: as_argument(to_tensor(x), x) if is_differentiable(x) else x, args)
            if any(isinstance(x, Tensor) for x in leaves(given)):
                return like_inputs(self(*given, **kwargs), args)
        if np.ndarray in map(type, (*args, *kwargs.values()) if kwargs else args) and not self._part_of:
            args, kwargs = tuple(map(_as_input, args)), {name: _as_input(value) for name, value in kwargs.items()}
        if mode.handlers or mode.differentiating or mode.journal is not None or self._is_too_small:
            return self._function(*args, **kwargs)
        if overriding.reasons and any(map(overriding.is_foreign, overriding.overriders(leaves((args, kwargs))))):
            return self._eagerly("an argument has a __torch_function__", args, kwargs)
        self._calls_since_recording += 1
        entries, failed, shapes = self._entries, None, None
        for entry in entries:
            if shapes is not None and entry.shapes != shapes:
                continue
            with entry.lock:
                tensors = entry.check(args, kwargs)
                if type(tensors) is int:
                    shapes = _shapes((args, kwargs)) if shapes is None else shapes
                    failed = failed or (entry.shapes == shapes and entry.origins[tensors])
                    continue
                if entry is not entries[0]:
                    self._entries = [entry, *(other for other in entries if other is not entry)]
                if entry.recording is None:
                    return self._eagerly(entry.obstacle, args, kwargs)
                if entry.recording.claim(tensors):
                    return entry.recording.replay(tensors, args, kwargs)
        if self._reorders and _put_in_order((args, kwargs)):
            return self(*args, **kwargs)
        return self._without_recording(args, kwargs, failed or ("", "its tensors"))

    def _without_recording(self, args: tuple, kwargs: dict, failed: tuple[str, str]) -> Any:
        """Make a call that no entry fits, and record it if that is likely to pay. `failed` is the origin of a guard."""
        entries, shapes = self._entries, _shapes((args, kwargs))
        most = _MOST_FOR_A_PART if self._part_of else MOST_RECORDINGS
        if sum(entry.shapes == shapes for entry in entries) < most and self._failures < MOST_FAILURES:
            # Where each new shape fills a package's cache, too, only those that come again are worth a recording.
            is_choosy = len(entries) >= most or self._fills >= MOST_FAILURES
            if is_choosy and not self._fullgraph and not self._has_earned(shapes):
                return self._function(*args, **kwargs)
            return self._record(args, kwargs, shapes)
        if self._calls_since_recording > self._pause:
            self._pause *= 2
            return self._record(args, kwargs, shapes)
        if self._failures:
            return self._eagerly(entries[0].obstacle, args, kwargs)
        where, what = failed
        self._cut({}, where, what)
        return self._eagerly(f"{where}: {what} keeps changing; pass what varies as a tensor", args, kwargs)

    def _has_earned(self, shapes: tuple) -> bool:
        if len(self._misses) > 100 * MOST_IN_ALL:
            self._misses.clear()
        self._misses[shapes] += 1
        if self._misses[shapes] < self._calls_to_earn:
            return False
        del self._misses[shapes]
        if len(self._entries) >= MOST_IN_ALL:
            self._calls_to_earn *= 2  # or shapes would push each other out for ever
        return True

    def _cut(self, trail: Trail, where: str, what: str = "") -> None:
        """Cut the function into parts along a trail, or else at a line of its own that reads or does `what`."""
        (function, bound), guesses = as_function(self._function), self._part_of.guesses if self._part_of else 0
        if self._parts is not None or self._fullgraph or function is None or self._is_transform:
            return
        if function.__code__ not in trail and guesses < _MOST_GUESSES:
            name = what.removeprefix("argument ") if what.startswith("argument ") else None
            names = function.__code__.co_varnames[len(bound) : function.__code__.co_argcount]
            name = dict(zip(map(str, itertools.count(1)), names, strict=False)).get(name or "", name)
            trail, guesses = trail_to(function, where, name), guesses + 1
        if function.__code__ in trail:
            whole = Whole(self._needs_tape, guesses)
            self._parts = Parts(function, trail, functools.partial(Compiled, fullgraph=False, part_of=whole))

    def _eagerly(self, obstacle: str | None, args: tuple, kwargs: dict) -> Any:
        self._report(obstacle)
        if self._parts:
            function, bound = as_function(self._function)
            if function is self._parts.function:
                return self._parts(*bound, *args, **kwargs)
        return self._function(*args, **kwargs)

    def _report(self, obstacle: str | None) -> None:
        if self._fullgraph:
            raise Unreplayable(f"{self._name()} cannot be replayed: {obstacle}")
        if not (self._warned or self._part_of):
            self._warned, frames = True, traceback.walk_stack(sys._getframe(1))
            level = next(i for i, (frame, _) in enumerate(frames, 2) if frame.f_globals is not globals())
            how = "in parts, with a line uncompiled," if self._parts else "uncompiled"
            warnings.warn(
                f"{self._name()} runs {how} on calls like this one: {obstacle}", EagerWarning, stacklevel=level
            )

    def _name(self) -> str:
        return getattr(self, "__name__", type(self._function).__name__)

    def _record(self, args: tuple, kwargs: dict, shapes: tuple) -> Any:
        with contextlib.ExitStack() as locks:
            with contextlib.closing(Heap()) as heap:
                recorder = Recorder(heap, locks)
                entry, tensors, result = self._watch(recorder, args, kwargs, shapes)
                calls, has_stored = recorder.watcher.calls, bool(recorder.guards.changes.made)
                self._needs_tape |= recorder.needs_tape
                is_small = recorder.op_count < _LEAST_OPS_TO_CUT and recorder.element_count < _LEAST_ELEMENTS_TO_CUT
                pays_to_cut = not (is_small and recorder.sweeps_late)
                del recorder
            if entry is None:
                return result
            alike = [other for other in self._entries if other.shapes == shapes][MOST_RECORDINGS - 1 :]
            others = [other for other in self._entries if not any(other is x for x in alike)]
            self._entries, self._calls_since_recording = [entry, *others[: MOST_IN_ALL - 1]], 0
            self._failures = 0 if entry.recording else self._failures + 1
            if entry.recording is None:
                # A first call that fills a cache says nothing of the later ones.
                if (
                    self._fullgraph
                    or self._failures > 1
                    or not has_stored
                    or type(entry.check(args, kwargs)) is not int
                ):
                    trail = {code: {line for other, line in calls if other is code} for code, _ in calls}
                    if pays_to_cut:
                        self._cut(trail, (entry.obstacle or "").partition(": ")[0])
                    self._report(entry.obstacle)
                return result
            # Replays keep their intermediate values in one arena, and need few of the blocks that this call has used.
            pool.release()
            entry.recording.claim(tensors)
            return entry.recording.replay(tensors, args, kwargs)

    def _watch(self, recorder: Recorder, args: tuple, kwargs: dict, shapes: tuple) -> tuple[_Entry | None, Any, Any]:
        """Make the call. Gives its entry, its outside tensors, and its result, unless it is undone to be replayed."""
        guards, watcher, recording, settings = recorder.guards, recorder.watcher, None, _settings()
        code = getattr(getattr(self._function, "forward", self._function), "__code__", None)
        guards.where = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(self._function)
        guards.what = "the grad mode or a setting"
        recorder.require_that("{0}() == {1}", _settings, settings)
        with _refusals(recorder):
            guards.note_call(self._function, args, kwargs)
        with recorder, using(journal=recorder.journal), casting.OwnCasts():
            result = watcher.call(self._function, args, kwargs)
            if self._part_of and recorder.active and sum(bool(node.steps) for node in recorder.nodes) < _LEAST_OPS:
                self._is_too_small = True
                return None, [], result
            if recorder.active:
                pool.release()  # so that the passes do not add their memory to that of the call
            if filled := watcher.filled_cache():
                recorder.refuse(f"it keeps adding to the cache of {filled}")
            with _refusals(recorder):
                recorder.check_finished(settings == _settings())
                recording = Recording(recorder, self._function, result, self._part_of) if recorder.active else None
        if recorder.reordered and self._reorders < MOST_FAILURES:
            # A replay cannot move a tensor, so from now on the arguments move before the call.
            self._reorders += 1
            return None, [], result
        self._fills = self._fills + 1 if filled else 0
        if 0 < self._fills <= MOST_FAILURES:  # the next call will find it filled
            return None, [], result
        check = guards.build()
        tensors = recorder.unchanged_state(check, args, kwargs)
        references = [
            weakref.ref(value, functools.partial(_retire, weakref.ref(self), guard))
            for value, guard in guards.weakly_held
        ]
        entry = _Entry(
            check, guards.origins, recording if recorder.active else None, watcher.obstacle, references, shapes
        )
        if entry.recording is None:
            return entry, tensors, result
        # The first call's result comes from the program too, so that a resumed run equals an unbroken one.
        recorder.undo_gradients()
        guards.changes.undo()
        undo(recorder.journal)
        return entry._replace(lock=accumulating) if recorder.first_gradients else entry, tensors, None

    def explain(self, *, ops: bool = False) -> str:
        """The latest call's steps, with what was fused, or with `ops` its graph of ops; or why it is not replayed."""
        if not self._entries:
            return "not called yet"
        if (recording := self._entries[0].recording) is None:
            parts = self._parts.explain_parts() if self._parts else []
            return "\n".join([f"runs {'in parts' if parts else 'uncompiled'}: {self._entries[0].obstacle}", *parts])
        return recording.listing if ops else "\n".join(recording.program.description)

    def explain_parts(self) -> list[str]:
        """A line for this part if it is replayed, or else for each of its own that is."""
        replayed = [entry.recording for entry in self._entries if entry.recording]
        code = self._function.__code__
        name = f"{code.co_filename}:{code.co_firstlineno} in {code.co_qualname}"
        own = [f"replayed {name}: {len(x.program.description)} steps" for x in replayed[:1] if not self._is_too_small]
        return own + (self._parts.explain_parts() if self._parts else [])


@contextlib.contextmanager
def _refusals(recorder: Recorder) -> Any:
    try:
        yield
    except (Unreplayable, NotImplementedError) as reason:
        recorder.refuse(str(reason))


def compile(function: Any = None, *, fullgraph: bool = False, disable: bool = False, **torch_options: Any) -> Any:
    """A function or a module that gives what `function` gives, by replaying its ops as fused native code.

    `function` may call `zero_grad`, `backward` and `optimizer.step`; its results stay differentiable. It is recorded
    again when a shape, or any Python value that it read, has changed. If a line cannot be replayed, that runs as it is
    and the parts around it are replayed, with one warning that names it; with `fullgraph` the call raises. The result's
    `explain()` lists what was fused. Array arguments arrive as tensors. A compiled module shares all its state with the
    original. With `disable`, the result is `function` itself.
    """
    if unknown := torch_options.keys() - {
        "mode",
        "backend",
        "dynamic",
        "options",
        "name",
        "recompile_limit",
        "isolate_recompiles",
    }:
        raise TypeError(f"compile: unknown options {sorted(unknown)}")
    if function is None:
        return functools.partial(compile, fullgraph=fullgraph, disable=disable)
    if not callable(function):
        raise TypeError(f"compile: expected a function or a module, got {type(function).__name__}")
    if disable:
        return function
    compiled = Compiled(function, fullgraph and not pytorch.fullgraph_warns)
    if not hasattr(function, "named_parameters"):
        return compiled
    # A class is part of a cycle, so it is the instance that keeps the module alive.
    proxy, again = weakref.proxy(compiled), functools.partial(compile, fullgraph=fullgraph)
    members = {
        "__slots__": ("_compiled",),
        "__call__": staticmethod(proxy),
        "explain": lambda twin, **options: proxy.explain(**options),
        "__reduce_ex__": lambda twin, protocol: (again, (proxy._function,)),
    }
    twin: Any = object.__new__(type(type(function).__name__, (type(function),), members))
    object.__setattr__(twin, "__dict__", vars(function))
    object.__setattr__(twin, "_compiled", compiled)
    return twin

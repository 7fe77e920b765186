"""`checkpoint` in the call that records: the tape forgets a segment's inner values, as it does uncompiled.

When a rule asks for one, the ops that made it run again on arrays, unseen by the recording, and the new array takes the
old one's place in the draft. So the function's Python runs once, and the graph is as if nothing were forgotten.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.compiler.watcher import Watcher
from autodiff.core import Node, Primitive, Tensor, mode, nodes_behind, tick, without, writes
from autodiff.graph.nodes import OpNode
from autodiff.graph.recomputing import Segment
from autodiff.kernels import Buffer, Planned, array_at, owner, quietly
from autodiff.kernels.buffers import extent
from autodiff.kernels.draft import Block, results_of, room_for
from autodiff.kernels.strided import identity
from autodiff.ops.memory import last_write
from autodiff.trees import leaves

# An operand below this size is copied at once, which costs less than a watch for writes to it.
_WATCHED_BYTES = 4096


def _laid_out(values: Any, strides: tuple[int, ...]) -> np.ndarray:
    """A copy with these strides, in memory that has never been written."""
    copy = room_for(Block(values.shape, values.dtype, strides))
    copy[...] = values
    return copy


class _Kept:
    """An operand that cannot be computed again. While it is among `writes.readers`, a write makes it take a copy."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def reads(self) -> list:
        """The arrays that must not be written before `compute`."""
        return [self.array]

    def stand_in(self) -> np.ndarray:
        """Never None, which would tell `graph/deferral.py` to `compute` it at once."""
        return self.array

    def compute(self) -> None:
        """Take the copy."""
        self.array = _laid_out(self.array, self.array.strides)
        writes.readers.pop(self, None)


class _Made(NamedTuple):
    """An operand or a saved value that lies in a block which a `_Recipe` fills."""

    place: Buffer

    def among(self, blocks: dict[int, np.ndarray]) -> np.ndarray:
        return array_at(blocks[self.place.slot], self.place, self.place.byte_strides)


class _Recipe(NamedTuple):
    """`function(*operands)` fills each of the blocks of `outputs`."""

    function: Callable
    operands: list[_Kept | _Made | None]
    outputs: list[Buffer]


def _stop_watching(operands: Iterable[_Kept]) -> None:
    for operand in operands:
        writes.readers.pop(operand, None)


class _Repeater:
    """Computes one segment's forgotten values. It lives for as long as a node may ask for them."""

    def __init__(self, recorder: Any, recipes: Sequence[_Recipe], wanted: set[int], since: int) -> None:
        self._recorder, self._holding, self._since = weakref.ref(recorder), recorder.forgetter.holding, since
        # The recipes that lead to the `wanted` blocks, each with the blocks that nothing needs after it.
        self._work: list[tuple[_Recipe, set[int]]] = []
        needed = set(wanted)
        for recipe in reversed(recipes):
            if not needed.isdisjoint(made := {x.slot for x in recipe.outputs}):
                used = {x.place.slot for x in recipe.operands if isinstance(x, _Made)}
                self._work.append((recipe, (used | made) - needed))
                needed |= used
        self._work.reverse()
        self.kept = {x for recipe, _ in self._work for x in recipe.operands if isinstance(x, _Kept)}
        weakref.finalize(self, _stop_watching, self.kept)
        self._blocks: dict[int, np.ndarray] = {}

    def _repeat(self) -> None:
        # Backward takes the segments in turn, so only one holds its values at a time.
        for other in self._holding:
            other._blocks = {}
        blocks: dict[int, np.ndarray] = {}
        for (function, operands, outputs), finished in self._work:
            arrays = [x.among(blocks) if isinstance(x, _Made) else x and x.array for x in operands]
            for place, value in zip(outputs, map(np.asarray, results_of(quietly(function, *arrays))), strict=True):
                # Recycled memory may bear the date of a write, which would make the nodes look stale.
                is_fresh = last_write(value) < self._since and all(
                    x is None or owner(x) is not owner(value) for x in arrays
                )
                fits = is_fresh and value.strides == place.byte_strides
                blocks[place.slot] = value if fits else _laid_out(value, place.byte_strides)
            for block in finished:
                del blocks[block]
        self._blocks = blocks
        self._holding.clear()
        self._holding.add(self)

    def restored(self, saved: Any) -> Any:
        """What a node saved, with an array for each forgotten one."""
        if type(saved) is tuple:
            return tuple(map(self.restored, saved))
        if not isinstance(saved, _Made):
            return saved
        recorder, place = self._recorder(), saved.place
        if not self._blocks:
            with Watcher.paused(), without(mode.handlers, journal=None):
                self._repeat()
        array = saved.among(self._blocks)
        if recorder is not None and recorder.active:
            if place.slot in recorder.forgetter.overwritten:
                recorder.refuse("it writes in place to an inner value of a checkpoint, which backward reads")
            recorder.remember(Planned(array, place.slot, place.offset))
        return array


class _Saved(Sequence):
    """Stands in for the tuple that a node saved."""

    def __init__(self, repeater: _Repeater, saved: tuple) -> None:
        self._repeater, self._saved = repeater, saved

    def __len__(self) -> int:
        return len(self._saved)

    def __getitem__(self, at: Any) -> Any:
        return self._repeater.restored(self._saved[at])

    def __iter__(self) -> Iterator:
        return map(self._repeater.restored, self._saved)


class Forgetter:
    """Notes how the ops of a checkpointed call make their results, and then takes those results off the tape."""

    def __init__(self, recorder: Any) -> None:
        self._recorder = weakref.ref(recorder)
        self.segments: list[Segment] = []
        # The blocks that an op has written in place, and the repeater that holds its values now.
        self.overwritten: set[int] = set()
        self.holding: weakref.WeakSet[_Repeater] = weakref.WeakSet()
        # When the outermost running checkpoint began, or 0 if there is none.
        self._since = 0
        self._recipes: list[_Recipe] = []
        # When each block that has a recipe was filled.
        self._filled: dict[int, int] = {}
        # The kept operands and when each was first read, by block and layout; and those that no repeater watches yet.
        self._kept: dict[int, dict[tuple, tuple[_Kept, int]]] = {}
        self._watched: set[_Kept] = set()

    def checkpoint(self, function: Callable, args: tuple, kwargs: dict, off_tape: Callable[[], list[Node]]) -> Any:
        """Make the call, and note its segment. `off_tape` gives further nodes that may have saved its values."""
        if self._since:
            return function(*args, **kwargs)  # as a part of the segment around it
        recorder: Any = self._recorder()
        start, first_block, self._since = len(recorder.nodes), len(recorder.draft.blocks), tick()
        try:
            result = function(*args, **kwargs)
            if recorder.active and len(recorder.nodes) > start and not recorder.has_returned:
                outputs = [y for y in leaves(result) if isinstance(y, Tensor)]
                returned = {recorder.planned(y._array).block for y in outputs}
                inner = {*range(first_block, len(recorder.draft.blocks))} - returned - recorder.inputs.keys()
                self.segments.append(Segment(recorder.nodes[start:], inner))
                with Watcher.paused():
                    self._forget([*nodes_behind([y._node for y in outputs], self._since), *off_tape()], inner)
            return result
        finally:
            self._end()

    def _has_recipe(self, x: Planned) -> bool:
        return x.block not in self.overwritten and last_write(x.array) < self._filled.get(x.block, 0)

    def _operand(self, recorder: Any, x: Planned) -> _Kept | _Made:
        if self._has_recipe(x):
            return _Made(x.buffer)
        if (values := recorder.draft.blocks[x.block].values) is not None and x.block not in recorder.draft.written:
            return _Kept(array_at(values, x.buffer, x.buffer.byte_strides))
        known = self._kept.setdefault(x.block, {})
        kept, since = known.get(identity(x.buffer), (None, 0))
        if kept is not None and last_write(x.array) < since:
            return kept
        kept, holders = _Kept(x.array), recorder.inputs.get(x.block, (None, ()))[1]
        known[identity(x.buffer)] = kept, tick()
        if x.array.nbytes < _WATCHED_BYTES or any(y._storage is not None and y._storage.external for y in holders):
            kept.compute()
        else:
            writes.readers[kept] = 0
            self._watched.add(kept)
        return kept

    def note(self, node: OpNode, function: Callable | None, inputs: Sequence[Any], result: Any) -> None:
        """An op has run on planned arrays. If it is pure, `function` repeats it."""
        for place in node.overwrites:
            self.overwritten.add(place.slot)
            if any(kept in writes.readers for kept, _ in self._kept.pop(place.slot, {}).values()):
                self._filled.clear()  # the write gave no notice, so the recipes so far have lost an operand
        if not self._since or function is None or node.overwrites or node.acts:
            return
        recorder: Any = self._recorder()
        outputs = results_of(result)
        if any(x is not None and type(x.array) is not np.ndarray for x in (*inputs, *outputs)):
            return
        if len({y.block for y in outputs}) < len(outputs):
            return
        for y in outputs:
            size = recorder.draft.blocks[y.block].nbytes
            spanned = extent(y.array.shape, y.array.strides, y.array.itemsize)
            if y.block in node.reads or y.offset or y.array.nbytes != size or spanned != (0, size):
                return
        operands = [x if x is None else self._operand(recorder, x) for x in inputs]
        self._recipes.append(_Recipe(function, operands, [y.buffer for y in outputs]))
        self._filled |= dict.fromkeys([y.block for y in outputs], tick())

    def _forget(self, nodes: Iterable[Node], inner: set[int]) -> None:
        """Take from these nodes what they saved in the `inner` blocks, where recipes can make it again."""
        recorder: Any = self._recorder()
        wanted: set[int] = set()

        def without_values(saved: Any) -> Any:
            if type(saved) is tuple:
                return tuple(map(without_values, saved))
            x = (
                recorder.planned(saved)
                if type(saved) is np.ndarray and saved.size > 1 and recorder.is_variable(saved)
                else None
            )
            if x is None or x.block not in inner or not self._has_recipe(x):
                return saved
            wanted.add(x.block)
            return _Made(x.buffer)

        plain = [x for x in nodes if isinstance(x.op, Primitive) and x.op.built_in and not x.op.made_of_ops]
        forgotten = {x: without_values(x.saved) for x in plain if x.number > self._since and type(x.saved) is tuple}
        repeater = _Repeater(recorder, self._recipes, wanted, self._since)
        for node, saved in forgotten.items():
            if _lacks_values(saved):
                node.saved = _Saved(repeater, saved)
        self._watched -= repeater.kept

    def _end(self) -> None:
        _stop_watching(self._watched)
        self._since, self._recipes, self._filled, self._kept, self._watched = 0, [], {}, {}, set()


def _lacks_values(saved: Any) -> bool:
    return any(map(_lacks_values, saved)) if type(saved) is tuple else isinstance(saved, _Made)

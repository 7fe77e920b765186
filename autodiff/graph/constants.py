"""Folding constants: work that depends on nothing but weights is done once, for as long as they stay as they are.

Whether a weight will be written cannot be seen in one call. So a program starts as it was recorded, and watches the
inputs that are not the call's arguments. After a few calls it splits in two: a first part that runs once, and a second
that takes its results, and packed copies of the large weights. Both ways make the same sums in the same order.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from operator import call, is_
from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.fusion import without_dead_work
from autodiff.kernels import Buffer, Call, Draft, Step, array_at, tuning
from autodiff.kernels.draft import Launch, Packing
from autodiff.kernels.strided import describe
from autodiff.ops.memory import Copy
from autodiff.ops.neural import kept_weights


def _bytes_moved(step: Step) -> int:
    return tuning.FOLD_LAUNCH_BYTES + sum(buffer.nbytes for buffer in (*step.inputs, *step.outputs))


def foldable(draft: Draft, steps: Sequence[Step], steady: Collection[int], outer: Collection[int]) -> set[Step]:
    """The steps that need only constants and the `steady` blocks, and whose blocks no other step writes.

    There are none if they are too little work to repay a second program.
    """
    writers, readers = defaultdict[int, list[Step]](list), defaultdict[int, list[Step]](list)
    for step in steps:
        for users, blocks in ((writers, step.writes), (readers, step.reads)):
            for block in blocks:
                users[block].append(step)
    places = {step: at for at, step in enumerate(steps)}
    given = [block for block in readers if block >= 0 and block not in writers and draft.blocks[block].values is None]
    varying = {*outer, *given}.difference(steady)
    waiting = [
        x for x in steps if (isinstance(x, Call) and not x.is_pure) or not varying.isdisjoint(x.reads | x.writes)
    ]
    found = set(steps)
    while waiting:
        if (step := waiting.pop()) in found:
            found.remove(step)
            # What a step reads before its last write would not be there to read.
            early = {block for block in step.reads if writers[block] and places[writers[block][-1]] > places[step]}
            for block in (step.writes | early) - varying:
                varying.add(block)
                waiting += readers[block] + writers[block]
    work = sum(tuning.FOLD_CALL_BYTES if isinstance(step, Call) else _bytes_moved(step) for step in found)
    return found if work >= tuning.FOLD_LEAST_BYTES * len(steps) else set()


def _packings(steps: Sequence[Step], fixed: Collection[int]) -> list[Packing]:
    """The offers to use a packed copy of a weight in one of the `fixed` blocks."""
    offers = (step.packing for step in steps if isinstance(step, Launch) and step.packing)
    return [offer for offer in offers if offer.weight.slot in fixed]


class _Large(Copy):
    """Tells its watch before a large array changes."""

    __slots__ = ("has_changed", "watch")
    has_changed: bool
    watch: "weakref.ref[_Watch]"

    def release(self) -> None:
        super().release()
        self.has_changed = True
        if (watch := self.watch()) is not None and watch.is_strict:
            watch.kept = None


class _Watch:
    """Tells whether some of a program's inputs still hold what they held. `kept` is what was made from those values.

    Writes to a large array are heard of. A small one may be open to NumPy unnoticed, and so is compared.
    """

    def __init__(self, arrays: Sequence[np.ndarray], places: Sequence[int], is_strict: bool) -> None:
        # If it `is_strict`, a write frees what is kept at once.
        self.places, self.is_strict = places, is_strict
        self.kept: list | None = []
        self._arrays = [weakref.ref(arrays[at]) for at in places]
        self._small = {at: arrays[at].tobytes() for at in places if arrays[at].nbytes < tuning.COPY_LEAST_BYTES}
        self._large = {at: _Large() for at in places if at not in self._small}
        for at, large in self._large.items():
            large.watch, large.has_changed = weakref.ref(self), False
            if not large.follow(arrays[at]):
                large.release()

    def unchanged(self, arrays: Sequence[np.ndarray]) -> list[int]:
        """The places of the inputs that are as they were."""
        return [
            at
            for at, array in zip(self.places, self._arrays, strict=True)
            if array() is arrays[at]
            and (arrays[at].tobytes() == self._small[at] if at in self._small else not self._large[at].has_changed)
        ]

    def current(self, arrays: Sequence[np.ndarray]) -> list | None:
        """What is kept, if no input has changed."""
        is_same = all(map(is_, map(arrays.__getitem__, self.places), map(call, self._arrays)))
        small = map(np.ndarray.tobytes, map(arrays.__getitem__, self._small))
        return self.kept if is_same and [*small] == [*self._small.values()] else None


class _Split(NamedTuple):
    """A program in two parts. `rest` takes its own inputs, the results of `first`, and then the packed weights."""

    key: tuple
    first: Any
    rest: Any


class Folding:
    """A program that comes to fold its constants. `schedule(draft, steps, given, results)` makes a plain one."""

    def __init__(
        self,
        schedule: Callable,
        draft: Draft,
        steps: Sequence[Step],
        given: Sequence[int],
        results: Sequence[int],
        steady: Collection[int],
    ) -> None:
        self._schedule, self._steps, self._given, self._results = schedule, steps, given, results
        self._plain = self._latest = schedule(draft, steps, given, results)
        self._draft = draft.only_for(steps)
        self._candidates = [at for at, block in enumerate(given) if block in steady]
        self._split: _Split | None = None
        self._folded: tuple[_Watch, Any] | None = None
        self._trial: _Watch | None = None
        # Calls until the next look at the inputs; how long to rest after a trial; and the calls that a fold has served.
        self._wait, self._pause, self._served = 1, 1, 0

    @property
    def description(self) -> list[str]:
        """The steps of the latest call."""
        is_folded = self._split is not None and self._latest is self._split.rest
        once = self._split.first.description if is_folded else []  # type: ignore[union-attr]
        packed = len(self._split.key[1]) if is_folded else 0  # type: ignore[union-attr]
        lines = [f"once    {line.split(None, 1)[1].partition(': ')[0]}" for line in once]
        return lines + [f"once    packing {packed} of the weights"] * bool(packed) + self._latest.description

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """As a plain program's."""
        if (folded := self._folded) is not None:
            if (kept := folded[0].current(arrays)) is not None:
                self._served, self._latest = self._served + 1, folded[1]
                try:
                    return folded[1].run([*arrays, *kept])
                except Exception as error:
                    if progress := vars(error).get("progress"):
                        vars(error)["progress"] = progress[0], (*arrays, *progress[1][len(arrays) + len(kept) :])
                    raise
            self._folded = None
            self._rest()
        # First, so that a fold never meets values on which a step raises.
        self._latest = self._plain
        results = self._plain.run(arrays)
        self._wait -= 1
        if self._wait <= 0:
            self._look(arrays)
        return results

    def _rest(self) -> None:
        """Weights that keep changing are looked at less and less often."""
        self._pause = 1 if self._served >= tuning.FOLD_REPAID_CALLS else min(2 * self._pause, tuning.FOLD_MOST_PAUSE)
        self._wait, self._served = self._pause, 0

    def _look(self, arrays: Sequence[np.ndarray]) -> None:
        trial, self._trial = self._trial, None
        if trial is None:
            self._trial, self._wait = _Watch(arrays, self._candidates, is_strict=False), tuning.KEPT_USES - 1
        elif not self._fold(arrays, trial.unchanged(arrays)):
            self._rest()

    def _fold(self, arrays: Sequence[np.ndarray], places: list[int]) -> bool:
        """Do the work that needs only the inputs at these places. False if there is none."""
        draft, steps = self._draft, self._steps
        at_hand = {self._given[at]: arrays[at] for at in places}
        first = foldable(draft, steps, at_hand, {*self._given, *self._results})
        made = {block for step in first for block in step.writes}
        kept = sorted(made.intersection(block for step in steps if step not in first for block in step.reads))
        if sum(draft.blocks[block].nbytes for block in kept) > kept_weights.room():
            first, kept = set(), []
        offers = _packings([step for step in steps if step not in first], at_hand)
        read = {block for step in first for block in step.reads} | {offer.weight.slot for offer in offers}
        # The watch begins before the values are read, so that no write falls between the two.
        watch = _Watch(arrays, [at for at in places if self._given[at] in read], is_strict=True)
        wanted = {(offer.weight, offer.target.dtype): None for offer in offers}
        tried = {key: _packed(at_hand[key[0].slot], draft.whole(key[0].slot), *key) for key in wanted}
        copies = {key: copy for key, copy in tried.items() if copy is not None}
        if not first and not copies:
            return False
        if (split := self._split) is None or split.key != (first, [*copies]):
            split = self._split = self._in_two(first, kept, copies)
        values = split.first.run(arrays)
        kept_weights.count(values)
        if watch.kept is not None:
            watch.kept += [*values, *copies.values()]
        self._folded = watch, split.rest
        return True

    def _in_two(self, first: set[Step], kept: list[int], copies: dict[tuple, np.ndarray]) -> _Split:
        draft = self._draft.only_for(self._steps)
        packed = {key: describe(draft.adopt(copy).block, copy) for key, copy in copies.items()}
        rest: list[Step] = []
        replaced = set()
        for step in (step for step in self._steps if step not in first):
            offer = step.packing if isinstance(step, Launch) else None
            if offer is None or (copy := packed.get((offer.weight, offer.target.dtype))) is None:
                rest.append(step)
            elif offer.target not in replaced:
                replaced.add(offer.target)
                rest += draft.with_packing(offer, copy, step.names[0])
        given = [*self._given, *kept, *(buffer.slot for buffer in packed.values())]
        rest = without_dead_work(rest, {*self._given, *self._results})
        once = self._schedule(draft, [step for step in self._steps if step in first], self._given, kept)
        return _Split((first, [*copies]), once, self._schedule(draft, rest, given, self._results))


def _packed(array: np.ndarray, whole: Buffer, weight: Buffer, precision: np.dtype) -> np.ndarray | None:
    """A packed copy of a weight in an array. Other programs and eager calls share that of a whole array."""
    if weight == whole:
        return kept_weights.packed_now(array, precision)
    copy = kept_weights.packed_now(array_at(array, weight, weight.byte_strides), precision)
    kept_weights.count([] if copy is None else [copy])
    return copy


def may_fold(draft: Draft, steps: Sequence[Step], steady: Collection[int], outer: Collection[int]) -> bool:
    """Whether there is work to save, should the `steady` blocks keep their values."""
    return bool(_packings(steps, steady) or foldable(draft, steps, steady, outer))

"""Comparing the file with the model, at the example and at other sizes.

Those runs also settle the trace's assumptions. One that fails while the results agree was harmless, and is dropped.
The file tests the others whenever it runs.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff import dtypes
from autodiff.core import Handler, Op, Primitive, Tensor
from autodiff.onnx.axes import Dim, Input, lengths_of, resized
from autodiff.onnx.files import ONNXProgram, as_array
from autodiff.onnx.graph import INT64, Graph, Value, concatenate
from autodiff.onnx.lines import ExportError
from autodiff.onnx.sizes import Assumption, Doubt, is_from_data

Arrays = list[np.ndarray]
# Runs the model on tensors, and gives its results and its random draws. The same draws come each time.
Model = Callable[[Sequence[Tensor]], tuple[Arrays, Arrays]]
# The difference allowed, as a share of an output's largest element, by the bytes of the narrowest float in use.
_TOLERANCES = {2: 3e-2, 4: 2e-4, 8: 1e-6}
_ADVICE = (
    "A branch on a size is fixed. So is a size that goes to int, float or NumPy, or that counts a loop's unlike turns. "
    "Use arithmetic, min, max, math.floor and tensor ops instead, or make the axis a fixed one."
)
_LOOP_ADVICE = "In the file all turns are alike, so Python must not count them, nor slice or measure a list of them."
# The long trials end at this length, or at so many elements in all the ops' results, of which each has a least cost.
_LONGEST, _MOST_WORK, _WORK_OF_AN_OP = 4096, 2**25, 2**13
_LACKING_ADVICE = ". It lacks that operator for this dtype: export in float32, or for another runtime with verify=False"
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def described(assumption: Assumption) -> str:
    """An assumption, in words."""
    comparison, left, right, line, *_ = assumption
    if is_from_data(left) or is_from_data(right):
        return f"{line} tests the input's values"
    if comparison == "eq" and type(right) in (int, float):
        return f"{line} holds only where a size is {right}, as in the example"
    if comparison == "ne" and type(right) is int and not right:
        return f"{line} tests a number that depends on sizes, and found it true in the example"
    return f"{line} compares sizes, and found {left} {_SIGNS[comparison]} {right} in the example"


def guarded(graph: Graph, output: Value, assumptions: Sequence[Assumption]) -> Value:
    """An output that a runtime cannot compute if an assumption fails. The error names a node, and so the line."""
    zero = shift = graph.constant([0], INT64)
    for assumption in assumptions:
        label = f"This file does not serve these inputs: {described(assumption)}"
        shift = zero.op("Gather", (~graph.truth(assumption)).to(INT64), label=label).op("Add", shift)
    if not assumptions:
        return output
    return output.unsqueeze(0).op("Gather", shift.op("Squeeze", axes=[0]), axis=0, shape=output.shape)


def by_draw(draws: Sequence[Any]) -> dict[str, Any]:
    """The names under which a program that is being checked takes the model's random draws as inputs."""
    return {f"(draw {i})": draw for i, draw in enumerate(draws)}


class _Trial(NamedTuple):
    lengths: dict[Dim, int]
    tensors: list[Tensor]
    wanted: Arrays
    draws: Arrays


def _share_off(got: np.ndarray, wanted: np.ndarray) -> float:
    """The largest difference, as a share of the largest element. Shapes, integers and NaNs must be equal."""
    if got.shape != wanted.shape:
        return np.inf
    if wanted.dtype not in dtypes.FLOATING:
        return 0.0 if np.array_equal(got, wanted) else np.inf
    got, wanted = got.astype(float), wanted.astype(float)
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return np.inf
    # Masks hold numbers near the lowest, which must not set the scale of the rest.
    sizes = np.abs(wanted[finite])
    scale = np.maximum(sizes, max(sizes[sizes < 1e8].max(initial=0), 1e-3))
    return float((np.abs(got[finite] - wanted[finite]) / scale).max(initial=0))


class _Rounding(Handler):
    """Changes each fraction that an op computes by about `noise` times its size."""

    def __init__(self, noise: float) -> None:
        self.noise, self.rng = noise, np.random.default_rng(0)

    def compute(self, op: Op, arrays: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        y = proceed(op, arrays, params)
        if isinstance(op, Primitive) and not op.view and type(y) is np.ndarray and y.dtype in dtypes.FLOATING:
            moved = y * (1 + self.noise * self.rng.standard_normal(y.shape, np.float32))
            return np.where(y == np.round(y), y, moved.astype(y.dtype))
        return y


class _Work(Handler):
    """Counts the elements that ops compute."""

    total = 0

    def compute(self, op: Op, arrays: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        y = proceed(op, arrays, params)
        self.total += max(getattr(y, "size", 0), _WORK_OF_AN_OP)
        return y


class Check:
    """Compares programs with a model, whose `narrowest` floats have so many bytes."""

    def __init__(self, model: Model, inputs: Sequence[Input], outputs: Sequence[str], narrowest: int) -> None:
        self.model, self.inputs, self.outputs, self.tolerance = model, inputs, outputs, _TOLERANCES[narrowest]
        self.lengths = lengths_of(inputs)
        tensors = resized(inputs, self.lengths)
        self.example = _Trial(self.lengths, tensors, *model(tensors))

    def _trial(self, changes: Mapping[Dim, int]) -> _Trial | None:
        """The model's results at other lengths, or None if it does not take those."""
        lengths = self.lengths | dict(changes)
        if lengths == self.lengths or not all((dim.min or 1) <= n <= (dim.max or n) for dim, n in changes.items()):
            return None
        tensors = resized(self.inputs, lengths)
        try:
            return _Trial(lengths, tensors, *self.model(tensors))
        except Exception:
            return None

    def _others(self) -> Iterator[_Trial]:
        """Trials in which each dynamic axis has another length. Doubling all keeps the relations between them."""
        if trial := self._trial({dim: 2 * n or 2 for dim, n in self.lengths.items()}):
            yield trial
            return
        for length in set(self.lengths.values()):
            alike = [dim for dim, n in self.lengths.items() if n == length]
            choices = 2 * length, length // 2, length + 1, length - 1
            groups = [alike] if len(alike) == 1 else [alike, *([dim] for dim in alike)]
            for group in groups:
                trials = (self._trial(dict.fromkeys(group, n)) for n in choices)
                if trial := next(filter(None, trials), None):
                    yield trial
                    if group is alike:
                        break
                elif len(group) == 1:
                    warnings.warn(
                        f"onnx.export: the model takes none of the lengths {choices} along {group[0].name!r}, so the "
                        f"file is checked only for {length}",
                        stacklevel=5,
                    )

    def _extremes(self) -> Iterator[_Trial | None]:
        """Trials at the lengths that code most often treats apart: odd ones, and 1."""
        yield self._trial({dim: n + 1 + 2 * (n > 4) for dim, n in self.lengths.items()})
        for dim in self.lengths:
            yield self._trial({dim: 1})

    def _growing(self, dims: Sequence[Dim]) -> Iterator[_Trial]:
        """Trials with some axes 2, 8, 32 times as long and so on, while the model takes that and it is cheap."""
        lengths = {dim: 2 * self.lengths[dim] for dim in dims}
        while lengths:
            with _Work() as work:
                trial = self._trial(lengths)
            if trial is None:
                return
            yield trial
            lengths = {dim: 4 * n for dim, n in lengths.items()}
            if 4 * work.total > _MOST_WORK or max(lengths.values()) > _LONGEST:
                return

    def _long(self) -> Iterator[_Trial]:
        """`_growing` for each axis, and then for those that the model lets grow only together."""
        tied = list(self.lengths)
        for dim in self.lengths:
            for trial in self._growing([dim]):
                tied = [other for other in tied if other is not dim]
                yield trial
        yield from self._growing(tied)

    def _feeds(self, trial: _Trial) -> dict[str, np.ndarray]:
        feeds = {x.name: as_array(tensor) for x, tensor in zip(self.inputs, trial.tensors, strict=True)}
        return feeds | by_draw(trial.draws)

    def _problem(self, program: ONNXProgram, trial: _Trial) -> tuple[str, Any]:
        """What is wrong in a trial, if anything; and the program's last output, unless it fails to run."""
        try:
            got = program.run(self._feeds(trial))
        except Exception as error:  # ONNX Runtime's errors have no common class
            advice = _LACKING_ADVICE if "NOT_IMPLEMENTED" in str(error) else ""
            return f"ONNX Runtime fails with: {error}{advice}", None
        if len(trial.wanted) != len(self.outputs):
            return f"the model gives {len(trial.wanted)} results, and the file {len(self.outputs)}", got[-1]
        for i, (name, ours, wanted) in enumerate(zip(self.outputs, got, trial.wanted, strict=False)):
            if (off := _share_off(ours, wanted)) > self.tolerance and not self._is_unstable(trial, i, off):
                if ours.shape != wanted.shape:
                    return f"{name} has the shape {ours.shape} in the file, and {wanted.shape} in the model", got[-1]
                with np.errstate(invalid="ignore"):
                    most = np.abs(ours.astype(float) - wanted.astype(float)).max()
                return f"{name} differs from the model's by up to {most:.3g}", got[-1]
        return "", got[-1]

    def _failing(self, truths: Callable[[int], ONNXProgram], trial: _Trial, count: int) -> np.ndarray:
        """Which assumptions fail, where the whole graph does not run. Those before its error can still be tested."""
        low, high, holds = 0, count + 1, np.ones(count, bool)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                holds[:middle], low = truths(middle).run(self._feeds(trial))[0], middle
            except Exception:
                high = middle
        return ~holds

    def _is_unstable(self, trial: _Trial, position: int, off: float) -> bool:
        """Whether the model's own result moves as far when its ops round otherwise, as where scores tie."""
        wanted, rounding = trial.wanted[position], _Rounding(self.tolerance / 20)
        if _share_off(self.model(trial.tensors)[0][position], wanted) > self.tolerance:
            return False  # it has a state
        for _ in range(3):
            with rounding:
                moved = self.model(trial.tensors)[0][position]
            if 2 * _share_off(moved, wanted) >= off:
                warnings.warn(
                    f"onnx.export: {self.outputs[position]} is not checked. It differs from the model's, but no more "
                    "than the model's own does when its ops round otherwise, as where scores tie. Try another example",
                    stacklevel=6,
                )
                return True
        return False

    def _failure(self, trial: _Trial, problem: str, suspects: Sequence[Assumption], loops: Sequence[str] = ()) -> str:
        place = ", ".join(f"{dim.name}={n}" for dim, n in trial.lengths.items())
        causes = "".join(f"\n  {line}" for line in dict.fromkeys(map(described, suspects)))
        where = "for the example" if trial is self.example else f"for {place}"
        found = f"onnx.export: {where}, {problem.strip().rstrip('.')}"
        if loops and not causes and trial is not self.example:
            return "\n  ".join([f"{found}.\nThe model loops over a dynamic length at", *loops]) + f"\n{_LOOP_ADVICE}"
        return f"{found}.\nThe trace has kept what Python did for the example:{causes}\n{_ADVICE}" if causes else found

    def at_example(self, program: ONNXProgram) -> None:
        """Raise unless a program gives the model's results for the example."""
        if problem := self._problem(program, self.example)[0]:
            raise ExportError(self._failure(self.example, problem, ()))

    def settle(
        self,
        program: ONNXProgram,
        truths: Callable[[int], ONNXProgram],
        assumptions: Sequence[Assumption],
        loops: Sequence[str],
    ) -> list[Assumption]:
        """Raise unless a program gives the model's results. Gives the assumptions that the file must test.

        The program has one more output than the model, if there are assumptions: whether each holds. `truths(n)` is a
        program with only that output, for the first n. `loops` are the lines of the loops over dynamic lengths.
        """

        def tried(trial: _Trial) -> tuple[str, np.ndarray]:
            problem, holds = self._problem(program, trial)
            is_known = assumptions and holds is not None
            return problem, ~holds if is_known else self._failing(truths, trial, len(assumptions))

        harmless, harmful = np.zeros((2, len(assumptions)), bool)
        required = [self.example, *self._others()]
        for trial in itertools.chain(required, filter(None, self._extremes() if assumptions else ())):
            problem, failed = tried(trial)
            if not problem:
                harmless |= failed
                continue
            suspects = [*itertools.compress(assumptions, failed & ~harmless)]
            if not failed.any() or any(trial is other for other in required):
                raise ExportError(self._failure(trial, problem, suspects, loops))
            blamed = failed & ~harmless if (failed & ~harmless).any() else failed
            if not (blamed & harmful).any():
                warnings.warn(self._failure(trial, "the file will raise an error", suspects), stacklevel=4)
            harmful |= blamed
        kept = harmful | ~harmless
        doubts = np.array([x.doubt for x in assumptions], int) * ~kept
        for trial in self._long() if loops or doubts.any() else ():
            problem, failed = tried(trial)
            if problem and not (failed & kept).any():
                suspects = [*itertools.compress(assumptions, failed & (doubts > Doubt.NONE))]
                raise ExportError(self._failure(trial, problem, suspects, loops))
        for line in dict.fromkeys(x.line for x in itertools.compress(assumptions, doubts == Doubt.WARN)):
            warnings.warn(
                f"onnx.export: {line} takes a dynamic size as a plain number, and the file keeps the example's. That "
                "has changed no result at the lengths that were tried, but may at others",
                stacklevel=4,
            )
        return [*itertools.compress(assumptions, kept)]


def truths_of(graph: Graph, assumptions: Sequence[Assumption]) -> Value:
    """Whether each assumption holds, as a vector."""
    return concatenate([graph.truth(assumption) for assumption in assumptions], 0)

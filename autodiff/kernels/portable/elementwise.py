"""Formulas of arrays, and sums in place."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import chain, combinations, pairwise, starmap, zip_longest
from operator import attrgetter
from typing import Any

import numpy as np

from autodiff.dtypes import FALLBACK, FLOATING, NARROW_FLOATS, NUMERIC, float32
from autodiff.kernels import buffers, tuning
from autodiff.kernels.arrays import ON_HOST, Array, DeviceArray, is_on_gpu
from autodiff.kernels.formula import ADD_IN_PLACE, Formula
from autodiff.kernels.planned import Planned, drafting
from autodiff.kernels.portable.copies import cleared, copy_into
from autodiff.kernels.portable.widening import run_widened, widened
from autodiff.kernels.quiet import quiet
from autodiff.kernels.registry import Entry, Kernel

# Which dtypes a loop can take depends on the formula, so its planner decides.
_LOOPS = None, Entry("cpu.loops.elementwise", NUMERIC), Entry("cuda.elementwise", NUMERIC)
_EVALUATE, _UPDATE = Kernel("evaluate", *_LOOPS), Kernel("update", *_LOOPS)
_ON_CPU = _EVALUATE.entries["cpu"][float32]
_shape_of = attrgetter("shape")


@functools.lru_cache(maxsize=1024)
def broadcast_size(*shapes: tuple[int, ...]) -> int:
    """The elements in the result of these shapes, if they broadcast together."""
    return math.prod(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))


def evaluate(formula: Formula, *values: Any) -> Any:
    """`formula` of arrays and NumPy scalars that broadcast together. With a 16-bit float among them, it gives those."""
    least, bound, narrow = tuning.NATIVE_LONG_ELEMENTS if formula.is_long else tuning.NATIVE_ELEMENTS, 1, None
    for value in values:
        if value.dtype in NARROW_FLOATS:
            least, narrow = tuning.NATIVE_NARROW_ELEMENTS, value.dtype
        if value.size >= least or type(value) not in ON_HOST:
            break
        bound *= value.size
    else:
        # A short row and a short column can make a large result.
        if bound < least or broadcast_size(*map(_shape_of, values)) < least:
            if narrow is None:
                return quiet().run(formula.numpy, *values)
            return quiet().run(_widely, narrow, formula, values)
    # Most often there is a plan, and the registry would take as long as a small loop does.
    if not (run := _ON_CPU.run) or (result := run(values, {"formula": formula})) is NotImplemented:
        result = _EVALUATE.call(*values, formula=formula)
    if result is not None:
        return result
    for value in values:
        if value.dtype in NARROW_FLOATS:
            return run_widened(functools.partial(evaluate, formula), values, value.dtype)
    return quiet().run(formula.numpy, *values)


def evaluator(formula: Formula, values: Sequence[Any], size: int) -> Callable | None:
    """A faster `evaluate` for values like these, whose result has `size` elements; None unless a loop will run."""
    least = tuning.NATIVE_NARROW_ELEMENTS if any(x.dtype in NARROW_FLOATS for x in values) else tuning.NATIVE_ELEMENTS
    run, options = _ON_CPU.run, {"formula": formula}
    if size < least or run is None or type(run(tuple(values), options)) is not np.ndarray:
        return None

    def planned(*values: Any) -> Any:
        return evaluate(formula, *values) if (result := run(values, options)) is NotImplemented else result

    return planned


def _widely(dtype: np.dtype, formula: Formula, values: tuple) -> Any:
    """`run_widened` for a formula of small NumPy values, in a third of the time."""
    result = formula.numpy(*[x.astype(FALLBACK[dtype]) if x.dtype in NARROW_FLOATS else x for x in values])
    return result.astype(dtype) if result.dtype in FLOATING else result


def evaluate_as(dtype: np.dtype, formula: Formula, *values: Any) -> Any:
    """`evaluate` on any mix of float32 and 16-bit floats, where a float result is to have one of those dtypes."""
    is_native = max([x.size for x in values]) >= tuning.NATIVE_NARROW_ELEMENTS and not any(map(is_on_gpu, values))
    result = _EVALUATE.call(*values, formula=formula, dtype=dtype) if is_native else None
    return run_widened(functools.partial(evaluate, formula), values, dtype) if result is None else result


def update(formula: Formula, rows: Sequence[Sequence[Array]], numbers: Any, natively: bool = False) -> None:
    """For each row of same-shaped arrays, overwrite the leading ones with the tuple `formula(*row, *numbers)`.

    natively: even if they are tiny. That is for callers that have waited for the compiler already.
    """
    least, arrays = 0 if natively else tuning.NATIVE_UPDATE_ELEMENTS, [*chain.from_iterable(rows)]
    large = (rows and rows[0][0].size >= least) or sum([row[0].size for row in rows]) >= least
    if large or drafting.draft or not ON_HOST.issuperset(map(type, arrays)):
        packed = numbers if type(numbers) is Planned else np.array(numbers, np.float64)
        # A device does its own rows, and returns the others.
        if (others := _UPDATE.call(packed, *arrays, formula=formula)) is not None:
            if others:
                update(formula, others, numbers)
            return
    for row in rows:
        wide = [*map(widened, row)]
        results = quiet().run(formula.numpy, *wide, *map(wide[0].dtype.type, numbers))
        # A result may be one of the inputs, which an earlier write must not change.
        for array, result in zip(row, [np.array(result) for result in results], strict=False):
            copy_into(array, result)


def add_into(target: Array, values: Array) -> None:
    """target += values, which has its shape and dtype."""
    if target.size < tuning.NATIVE_ELEMENTS and type(target) in ON_HOST and not isinstance(values, DeviceArray):
        target += values
    else:
        update(ADD_IN_PLACE, [(target, values)], ())


def _are_apart(places: Sequence[Array]) -> bool:
    """Whether these views are known to share no element."""
    if len(places) <= tuning.PIECES_APART:
        return not any(starmap(buffers.may_overlap, combinations(places, 2)))
    # Of many, only large ones repay the question, and only those that lie one after another.
    if not all(type(place) is np.ndarray and place.size >= tuning.NATIVE_MOVE_ELEMENTS for place in places):
        return False
    return all(first[1] <= second[0] for first, second in pairwise(sorted(map(np.lib.array_utils.byte_bounds, places))))


def assemble_into(total: Array, places: Sequence[Array], pieces: Sequence[Array]) -> None:
    """Overwrite `total` with zeros plus each piece at its place, which is a view of `total`."""
    apart = _are_apart(places)
    if not apart or sum([place.size for place in places]) < total.size:
        cleared(total)
    for place, piece in zip(places, pieces, strict=True):
        (copy_into if apart else add_into)(place, piece)

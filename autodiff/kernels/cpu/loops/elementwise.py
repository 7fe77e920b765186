"""Generated loops: one fused, vectorised pass for any elementwise formula."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from autodiff.dtypes import FALLBACK, KERNEL_FLOATS, LAYER_FLOATS, NARROW_FLOATS, float64
from autodiff.kernels import tuning
from autodiff.kernels.cpu.loops.copying import add_copy, dense
from autodiff.kernels.cpu.runtime import Plan, planner
from autodiff.kernels.cpu.runtime.shares import share_elements
from autodiff.kernels.cpu.simd import keep_rolled, lanes_of, load_like, prefetch_ahead, store
from autodiff.kernels.cpu.simd.codegen import BIT, Lanes
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, Variable, emitter, for_range, while_loop
from autodiff.kernels.cpu.simd.target import TARGET
from autodiff.kernels.cpu.simd.vector_math import ATOMS, CONVERSIONS, SINGLE_PRECISION_ONLY, lanewise_formula
from autodiff.kernels.cpu.simd.vectors import map_vectors
from autodiff.kernels.formula import COPY, MULTIPLY, Formula, Symbol
from autodiff.kernels.strided import LOOP_RANK, Buffer, broadcast_shapes, leading_order, merge_axes

_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)


def _splat(builder: Builder, pointer: Address, model: Address) -> Lanes:
    values = Lanes.splat(builder, pointer.get(), model.lanes)
    return values.to(BIT if pointer.dtype == _BOOL else model.element)


def _store_results(builder: Builder, results: Any, outputs: Sequence[Address], count: Int | None) -> None:
    for output, result in zip(outputs, results if isinstance(results, tuple) else [results], strict=True):
        store(builder, output, result, count)


@functools.cache
def _one_element(inputs: int) -> Callable:
    """The kernel for a single element. A scalar program is a chain of these, each waiting for the last one's stores."""

    @emitter
    def generated(builder: Builder, part: Int, parts: Int, formula: Callable, model: Address, pointers: tuple) -> None:
        values = [_splat(builder, pointer, model) for pointer in pointers[:inputs]]
        _store_results(builder, formula(*values), pointers[inputs:], part.like(1))

    return generated


@functools.cache
def _short_loop(moving: tuple[bool, ...], is_whole: bool) -> Callable:
    """The kernel for one short row, on one thread. It compiles in a fifth of the time that `_loop` takes."""

    @emitter
    def generated(
        builder: Builder, part: Int, parts: Int, formula: Callable, model: Address, size: Int, pointers: tuple
    ) -> None:
        with for_range(0, size, model.lanes) as at:
            keep_rolled(builder)
            count = None if is_whole else size - at
            values = [
                load_like(builder, pointer + at, model, count) if moves else _splat(builder, pointer, model)
                for pointer, moves in zip(pointers, moving, strict=False)
            ]
            _store_results(builder, formula(*values), [pointer + at for pointer in pointers[len(moving) :]], count)

    return generated


@functools.cache
def _loop(moving: tuple[bool, ...], streams: tuple[int, ...], step: int) -> Callable:
    """The kernel for inputs that each move along a row or stay, and that takes `step` elements at a time.

    It prefetches the operands numbered `streams`.
    """

    def emit_rows(builder: Builder, formula: Callable, model: Address, firsts: list, start: Int, stop: Int) -> None:
        constant = [None if moves else _splat(builder, row, model) for row, moves in zip(firsts, moving, strict=False)]

        def get(at: Int, count: Int | None) -> list[Lanes]:
            keep_rolled(builder)
            for n in streams:
                for line in range(0, step, 64 // firsts[n].dtype.itemsize):
                    prefetch_ahead(builder, firsts[n] + at + line)
            return [value or load_like(builder, firsts[n] + at, model, count) for n, value in enumerate(constant)]

        def put(at: Int, count: Int | None, results: Any) -> None:
            _store_results(builder, results, [row + at for row in firsts[len(moving) :]], count)

        map_vectors(start, stop, model.lanes, get, lambda values: formula(*values), put)

    @emitter
    def generated(
        builder: Builder,
        part: Int,
        parts: Int,
        formula: Callable,
        model: Address,
        shape: tuple,
        pointers: tuple,
        strides: Address,
    ) -> None:
        model.lanes = step
        variables = [*map(Variable, share_elements(builder, shape, part, parts))]
        steps = [strides[3 * n + 2] for n in range(len(pointers))]
        with while_loop(builder, lambda: variables[0].get() > 0):
            left, i, j, k, start = (variable.get() for variable in variables)
            # As many whole rows of the last two axes as are left, or else a piece of one.
            stop, rows = (start + left).at_most(shape[3]), Variable(shape[2] - k)
            with builder.if_then(((start > 0) | (left < rows.get() * shape[3])).value):
                rows.set(((start > 0) | (left < shape[3])).pick(1, left // shape[3]))
            offsets = [i * strides[3 * n] + j * strides[3 * n + 1] + k * along for n, along in enumerate(steps)]
            firsts = [Variable(pointer + offset) for pointer, offset in zip(pointers, offsets, strict=True)]
            with for_range(0, rows.get()):
                emit_rows(builder, formula, model, [first.get() for first in firsts], start, stop)
                for first, along in zip(firsts, steps, strict=True):
                    first.set(first.get() + along)
            left, k = left - rows.get() * (stop - start), k + rows.get()
            j, k = (k == shape[2]).pick(j + 1, j), (k == shape[2]).pick(0, k)
            i, j = (j == shape[1]).pick(i + 1, i), (j == shape[1]).pick(0, j)
            for variable, value in zip(variables, (left, i, j, k, start.like(0)), strict=True):
                variable.set(value)

    return generated


@functools.lru_cache(tuning.PLANS_PER_KERNEL)
def _native_dtypes(formula: Formula) -> Collection[np.dtype]:
    """The dtypes in which a loop can compute a formula."""
    if not formula.atoms.keys() <= ATOMS.keys() or not all(isinstance(result, Symbol) for result in formula.results):
        return ()
    if formula.atoms.keys() & SINGLE_PRECISION_ONLY:
        return {np.dtype(np.float32)}
    # Integers take sums, products and comparisons only: a formula's & and | give truth values.
    suits_integers = formula.atoms.keys() <= {"where"} and not re.search(r"[./&|~]|abs|float", formula.source)
    return {*KERNEL_FLOATS, _INT64} if suits_integers else KERNEL_FLOATS


def _vector_type(formula: Formula, operands: Sequence[Buffer]) -> np.dtype | None:
    """The dtype to compute in, or None if this is work for NumPy."""
    dtypes = {FALLBACK[x.dtype] if x.dtype in LAYER_FLOATS else x.dtype for x in operands} - {_BOOL}
    return dtypes.pop() if len(dtypes) == 1 and dtypes.issubset(_native_dtypes(formula)) else None


def _with_longer_rows(plan: Plan, operands: list[Buffer], step: int) -> list[list[Buffer]]:
    """The operands of one loop; or, if rows are short, of one that has them side by side, and of one for the rest.

    Rows side by side fill vectors of `step`. A row that is broadcast is repeated in scratch.
    """
    if operands[0].ndim != 2:
        return [operands]
    rows, width = operands[0].shape
    if width >= step or rows * width < tuning.NATIVE_ELEMENTS:
        return [operands]
    if not all(
        x.strides in ((width, 1), (0, 0)) or (x.strides == (0, 1) and x.dtype in LAYER_FLOATS) for x in operands
    ):
        return [operands]
    together = tuning.JOINED_ROW_VECTORS // width * step
    firsts = [dense(plan, x.view((together, width), x.strides)) if x.strides == (0, 1) else x for x in operands]
    steps = [(x.strides[0] * together, x.strides[1]) for x in operands]
    whole, rest = rows // together, rows % together
    loops = [
        [x.view(shape, along, start * along[0]) for x, along in zip(firsts, steps, strict=True)]
        for shape, start in (((whole, together * width), 0), ((1, rest * width), whole))
    ]
    return [loop for loop in loops if loop[0].size]


def add_short_loop(
    plan: Plan, formula: Formula, dtype: np.dtype, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> bool:
    """`add_formula` for a drafted loop. False, with nothing added, unless that is one short row."""
    (size, *others), step = outputs[0].shape, lanes_of(dtype)
    is_whole = size % step == 0
    if others or size > step * (tuning.SHORT_LOOP_VECTORS if is_whole else tuning.SHORT_LOOP_MASKED_VECTORS):
        return False
    function, model, pointers = lanewise_formula(formula), Buffer.absent(dtype), (*inputs, *outputs)
    if size == 1:
        plan.launch(_one_element(len(inputs)), 1, function, model, pointers)
    else:
        plan.launch(
            _short_loop(tuple([bool(x.strides[0]) for x in inputs]), is_whole), 1, function, model, size, pointers
        )
    return True


def add_formula(
    plan: Plan, formula: Formula, dtype: np.dtype, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> bool:
    """Add to a plan `outputs = formula(*inputs)`, computed in `dtype`. False if the layouts are beyond the loop."""
    shape, order = outputs[0].shape, outputs[0].order
    if not outputs[0].size:
        return True
    fastest = next((axis for axis in reversed(order) if shape[axis] > 1), None)
    operands = []
    for operand in inputs:
        operand = operand.view((1,) * (len(shape) - operand.ndim) + operand.shape, operand.broadcast(shape).strides)
        if fastest is not None and operand.strides[fastest] not in (0, 1):
            if operand.dtype == _BOOL:
                return False
            operand = dense(plan, operand, order)
        operands.append(operand.broadcast(shape))
    merged = merge_axes([*operands, *outputs], order)
    # Copies take any number of axes, and an input that has been copied lets the loop's axes merge.
    for n, operand in enumerate(operands if formula is not COPY else ()):
        if merged[0].ndim > LOOP_RANK and operand.dtype != _BOOL and any(operand.strides):
            operands[n] = dense(plan, operand, order)
            merged = merge_axes([*operands, *outputs], order)
    operands = merged
    extra = LOOP_RANK - operands[0].ndim
    if extra < 0 or any(output.strides[-1] != 1 for output in operands[len(inputs) :]):
        return False
    if plan.draft is not None:
        plan.draft.defer(formula, dtype, operands[: len(inputs)], operands[len(inputs) :])
        return True
    function, model = lanewise_formula(formula), Buffer.absent(dtype)
    if outputs[0].size == 1:
        plan.launch(_one_element(len(inputs)), 1, function, model, tuple(operands))
        return True
    effort = 1 + len(formula.atoms.keys() - CONVERSIONS)
    # A register holds twice as many 16-bit floats, and one instruction rounds them all.
    is_paired = TARGET.has_mask_registers and any(x.dtype in NARROW_FLOATS for x in operands)
    step = lanes_of(dtype) * (2 if is_paired else 1)
    for views in _with_longer_rows(plan, operands, step):
        strides = plan.table([((0,) * extra + x.strides)[:-1] for x in views])
        streams = tuple([n for n, x in enumerate(views) if all(x.strides) and x not in views[n + 1 :]])
        loop = _loop(tuple([bool(x.strides[-1]) for x in views[: len(inputs)]]), streams, step)
        parts, shape = plan.parts(views[0].size * effort), (1,) * extra + views[0].shape
        plan.launch(loop, parts, function, model, shape, tuple(views), strides)
    return True


@planner
def evaluate(plan: Plan, *inputs: Buffer, formula: Formula, dtype: np.dtype | None = None) -> Buffer | None:
    """`kernels.evaluate` or `evaluate_as`, laid out as the largest input is. None if it is work for NumPy."""
    computed, shape = _vector_type(formula, inputs), broadcast_shapes(*(operand.shape for operand in inputs))
    if computed is None:
        return None
    order = leading_order([operand.broadcast(shape) for operand in inputs])
    if dtype is None:
        dtype = next((x.dtype for x in inputs if x.dtype in NARROW_FLOATS), computed)
    result = plan.output(shape, _BOOL if formula.result.is_bool else dtype, order)
    return result if add_formula(plan, formula, computed, list(inputs), [result]) else None


@planner
def update(plan: Plan, numbers: Buffer, *arrays: Buffer, formula: Formula) -> tuple | None:
    """`kernels.update`, with its rows laid end to end. None if it is work for NumPy."""
    width = formula.arity - numbers.size
    scalars = [numbers.view((), start=i) for i in range(numbers.size)]
    for start in range(0, len(arrays), width):
        row = list(arrays[start : start + width])
        dtype = _vector_type(formula, row)
        if dtype is None or not add_formula(plan, formula, dtype, row + scalars, row[: len(formula.result)]):
            return None
    return ()


def add_assignment(plan: Plan, target: Buffer, source: Buffer, *, overlap: bool = False) -> tuple | None:
    """`kernels.copy_into`: as a loop where it can be one, so that it prefetches, and fuses in a draft."""
    pair = {source.dtype, target.dtype}
    floats = [FALLBACK[dtype] for dtype in pair & LAYER_FLOATS]
    # By way of float32, a float64 would be rounded to 16 bits twice.
    if overlap or not floats or not pair - {_BOOL} <= (KERNEL_FLOATS if float64 in pair else LAYER_FLOATS):
        return None
    fills = plan.draft is None and target.size >= tuning.THREADED_FILL_ELEMENTS and not any(source.strides)
    suits_copy = floats[0] == floats[-1] and _BOOL not in pair
    if suits_copy and (fills or source.broadcast(target.shape).order != target.order):
        add_copy(plan, target, source)
    elif not add_formula(plan, COPY, max(floats), [source], [target]):
        if not suits_copy:
            return None
        add_copy(plan, target, source)
    return ()


copy_into = planner(add_assignment)


@planner
def copy(plan: Plan, source: Buffer, *, order: tuple[int, ...], dtype: np.dtype | None = None) -> Buffer | None:
    """A copy of a float array, laid out in `order` and cast to `dtype`. None if the cast is work for NumPy."""
    target = plan.output(source.shape, source.dtype if dtype is None else dtype, order)
    return None if add_assignment(plan, target, source) is None else target


@planner
def scale_each(plan: Plan, factor: Buffer, *arrays: Buffer) -> tuple:
    """Each array times `factor`, which has no axes."""
    results = tuple(plan.output(x.shape, x.dtype, x.order) for x in arrays)
    for x, result in zip(arrays, results, strict=True):
        add_formula(plan, MULTIPLY, FALLBACK[x.dtype], [dense(plan, x, x.order), factor], [result])
    return results

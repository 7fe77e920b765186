"""Generated loops: one fused, vectorised pass for any elementwise formula."""

import re
from collections.abc import Sequence

import numpy as np

from autodiff.dtypes import KERNEL_FLOATS
from autodiff.kernels import tuning
from autodiff.kernels.cpu.loops.copying import add_copy, dense
from autodiff.kernels.cpu.runtime import Plan, helper, planner, share
from autodiff.kernels.cpu.simd import lanes_of
from autodiff.kernels.cpu.simd.vector_math import ATOMS, CONVERSIONS, SINGLE_PRECISION_ONLY
from autodiff.kernels.formula import COPY, MULTIPLY, Formula, Symbol
from autodiff.kernels.strided import LOOP_RANK, Buffer, leading_order, merge_axes

_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)
_PREAMBLE = f"""\
from {__name__} import share_elements
from autodiff.kernels.cpu.runtime import kernel
from autodiff.kernels.cpu.simd import keep_rolled, lanes, lanewise, load_like, prefetch_ahead, splat, store
from autodiff.kernels.cpu.simd.vector_math import ATOMS
globals().update(ATOMS)
@lanewise
"""
_LOOP = """
@kernel
def body(part, parts, shape, model, p, s):
    left, i, j, k, start = share_elements(shape, part, parts)
    {steps}
    while left > 0:
        stop, rows = min(shape[3], start + left), shape[2] - k
        if start or left < rows * shape[3]:
            rows = 1 if start else max(left // shape[3], 1)
        {firsts}
        for _ in range(rows):
            {splats}
            for at in range(start, stop, lanes(model)):
                keep_rolled()
                count = stop - at
                {prefetch}
                {results} = formula({loads})
                {stores}
            {moves}
        left, start, k = left - rows * (stop - start), 0, k + rows
        if k == shape[2]:
            j, k = j + 1, 0
            if j == shape[1]:
                i, j = i + 1, 0
"""
# A scalar program is a long chain of these, each waiting for the last one's stores.
_ONE_ELEMENT = """
@kernel
def body(part, parts, model, p):
    {results} = formula({loads})
    {stores}
"""


@helper
def share_elements(shape: tuple, part: int, parts: int) -> tuple[int, int, int, int, int]:
    """How many elements fall to a part, and the index of its first. Parts meet on cache lines."""
    size = shape[0] * shape[1] * shape[2] * shape[3]
    if parts == 1:
        return size, 0, 0, 0, 0
    first, stop = share((size + 63) // 64, part, parts)
    row = first * 64 // shape[3]
    left = min(stop * 64, size) - first * 64
    return left, row // (shape[1] * shape[2]), row // shape[2] % shape[1], row % shape[2], first * 64 % shape[3]


def _splat(place: str, operand: Buffer) -> str:
    return f"splat(model, {place}[0]){' != 0' * (operand.dtype == _BOOL)}"


def _results(formula: Formula, written: range) -> str:
    return ", ".join(f"v{n}" for n in written) + "," * isinstance(formula.result, tuple)


def _one_element_source(formula: Formula, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> str:
    written = range(len(inputs), len(inputs) + len(outputs))
    body = _ONE_ELEMENT.format(
        results=_results(formula, written),
        loads=", ".join(_splat(f"p[{n}]", operand) for n, operand in enumerate(inputs)),
        stores="; ".join(f"store(p[{n}], v{n}, 1)" for n in written),
    )
    return _PREAMBLE + formula.source + body


def _source(formula: Formula, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> str:
    operands = range(len(inputs) + len(outputs))
    streams = {operand: n for n, operand in enumerate((*inputs, *outputs)) if all(operand.strides)}
    loads, splats = [], []
    for n, operand in enumerate(inputs):
        if operand.strides[-1]:
            loads.append(f"load_like(row{n} + at, model, count)")
        else:
            splats.append(f"v{n} = {_splat(f'row{n}', operand)}")
            loads.append(f"v{n}")
    written = operands[len(inputs) :]
    loop = _LOOP.format(
        prefetch="; ".join(f"prefetch_ahead(row{n} + at)" for n in streams.values()),
        steps="; ".join(f"step{n} = s[{3 * n + 2}]" for n in operands),
        firsts="; ".join(f"row{n} = p[{n}] + (i * s[{3 * n}] + j * s[{3 * n + 1}] + k * step{n})" for n in operands),
        splats="; ".join(splats),
        results=_results(formula, written),
        loads=", ".join(loads),
        stores="; ".join(f"store(row{n} + at, v{n}, count)" for n in written),
        moves="; ".join(f"row{n} += step{n}" for n in operands),
    )
    return _PREAMBLE + formula.source + loop


def _vector_type(formula: Formula, operands: Sequence[Buffer]) -> np.dtype | None:
    """The dtype to compute in, or None if this is work for NumPy."""
    dtypes = {operand.dtype for operand in operands} - {_BOOL}
    supported = formula.atoms.keys() <= ATOMS.keys() and all(isinstance(result, Symbol) for result in formula.results)
    # Integers take sums, products and comparisons only: a formula's & and | give truth values.
    suits_integers = formula.atoms.keys() <= {"where"} and not re.search(r"[./&|~]|abs|float", formula.source)
    known = {*KERNEL_FLOATS, _INT64} if suits_integers else set(KERNEL_FLOATS)
    if formula.atoms.keys() & SINGLE_PRECISION_ONLY:
        known = {np.dtype(np.float32)}
    return dtypes.pop() if supported and len(dtypes) == 1 and dtypes <= known else None


def _with_longer_rows(plan: Plan, operands: list[Buffer], step: int) -> list[Buffer]:
    """Short rows side by side, so that they fill vectors of `step`. A row that is broadcast is repeated in scratch."""
    if operands[0].ndim != 2:
        return operands
    rows, width = operands[0].shape
    together = max(n for n in range(1, max(tuning.JOINED_ROW_VECTORS * step // width, 1) + 1) if rows % n == 0)
    joinable = all(
        x.strides in ((width, 1), (0, 0)) or (x.strides == (0, 1) and x.dtype in KERNEL_FLOATS) for x in operands
    )
    if width >= step or together == 1 or rows * width < tuning.NATIVE_ELEMENTS or not joinable:
        return operands

    def joined(x: Buffer) -> Buffer:
        first = dense(plan, x.view((together, width), x.strides)) if x.strides == (0, 1) else x
        return first.view((rows // together, together * width), (x.strides[0] * together, x.strides[1]))

    return list(map(joined, operands))


def add_formula(plan: Plan, formula: Formula, dtype: np.dtype, inputs: list[Buffer], outputs: list[Buffer]) -> bool:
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
    operands = merge_axes(operands + outputs, order)
    extra = LOOP_RANK - operands[0].ndim
    if extra < 0 or any(output.strides[-1] != 1 for output in operands[len(inputs) :]):
        return False
    if plan.draft is not None:
        plan.draft.defer(formula, dtype, operands[: len(inputs)], operands[len(inputs) :])
        return True
    if outputs[0].size == 1:
        source = _one_element_source(formula, operands[: len(inputs)], operands[len(inputs) :])
        plan.launch(source, 1, Buffer.absent(dtype), tuple(operands))
        return True
    operands = _with_longer_rows(plan, operands, lanes_of(dtype))
    strides = plan.table([((0,) * extra + operand.strides)[:-1] for operand in operands])
    source = _source(formula, operands[: len(inputs)], operands[len(inputs) :])
    parts = plan.parts(outputs[0].size * (1 + len(formula.atoms.keys() - CONVERSIONS)))
    plan.launch(source, parts, (1,) * extra + operands[0].shape, Buffer.absent(dtype), tuple(operands), strides)
    return True


@planner
def evaluate(plan: Plan, *inputs: Buffer, formula: Formula) -> Buffer | None:
    """`formula` of arrays that broadcast together, laid out as the largest is. None if it is work for NumPy."""
    dtype, shape = _vector_type(formula, inputs), np.broadcast_shapes(*(operand.shape for operand in inputs))
    if dtype is None:
        return None
    order = leading_order([operand.broadcast(shape) for operand in inputs])
    result = plan.output(shape, _BOOL if formula.result.is_bool else dtype, order)
    return result if add_formula(plan, formula, dtype, list(inputs), [result]) else None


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
    floats = [x.dtype for x in (source, target) if x.dtype in KERNEL_FLOATS]
    if overlap or not floats or not {source.dtype, target.dtype} <= {*KERNEL_FLOATS, _BOOL}:
        return None
    if source.dtype == target.dtype and source.broadcast(target.shape).order != target.order:
        add_copy(plan, target, source)
    elif not add_formula(plan, COPY, max(floats), [source], [target]):
        if source.dtype != target.dtype:
            return None
        add_copy(plan, target, source)
    return ()


copy_into = planner(add_assignment)


@planner
def copy(plan: Plan, source: Buffer, *, order: tuple[int, ...]) -> Buffer:
    """A copy of a float array, laid out in `order`."""
    target = plan.output(source.shape, source.dtype, order)
    add_assignment(plan, target, source)
    return target


@planner
def scale_each(plan: Plan, factor: Buffer, *arrays: Buffer) -> tuple:
    """Each array times `factor`, which has their dtype and no axes."""
    results = tuple(plan.output(x.shape, x.dtype, x.order) for x in arrays)
    for x, result in zip(arrays, results, strict=True):
        add_formula(plan, MULTIPLY, x.dtype, [dense(plan, x, x.order), factor], [result])
    return results

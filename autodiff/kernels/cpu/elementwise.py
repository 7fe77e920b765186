"""Generated loops: one fused, vectorised pass for any elementwise formula."""

import re
from collections.abc import Sequence

import numpy as np

from autodiff.kernels.cpu.compiler import helper, share
from autodiff.kernels.cpu.copying import add_copy, dense
from autodiff.kernels.cpu.plans import Buffer, Plan, merge_axes, planner
from autodiff.kernels.cpu.vector_math import ATOMS
from autodiff.kernels.formula import Formula, Symbol
from autodiff.kernels.general import COPY, FLOATS

RANK = 4
_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)
_PREAMBLE = f"""\
from {__name__} import share_elements
from autodiff.kernels.cpu.compiler import kernel
from autodiff.kernels.cpu.vector_math import ATOMS
from autodiff.kernels.cpu.vectors import lanes, lanewise, load_beside, splat, store
globals().update(ATOMS)
@lanewise
"""
_LOOP = """
@kernel
def body(part, parts, shape, model, p, s):
    left, i, j, k, start = share_elements(shape, part, parts)
    while left > 0:
        stop = min(shape[3], start + left)
        {rows}
        for at in range(start, stop, lanes(model)):
            count = stop - at
            {results} = formula({loads})
            {stores}
        left, start, k = left - (stop - start), 0, k + 1
        if k == shape[2]:
            j, k = j + 1, 0
            if j == shape[1]:
                i, j = i + 1, 0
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


def _source(formula: Formula, inputs: Sequence[Buffer], outputs: int) -> str:
    operands = range(len(inputs) + outputs)
    rows = [f"row{n} = p[{n}] + (i * s[{3 * n}] + j * s[{3 * n + 1}] + k * s[{3 * n + 2}])" for n in operands]
    loads = []
    for n, operand in enumerate(inputs):
        if operand.strides[-1]:
            loads.append(f"load_beside(row{n} + at, model, count)")
        else:
            rows.append(f"v{n} = splat(model, row{n}[0]){' != 0' * (operand.dtype == _BOOL)}")
            loads.append(f"v{n}")
    written = operands[len(inputs) :]
    loop = _LOOP.format(
        rows="\n        ".join(rows),
        results=", ".join(f"v{n}" for n in written) + "," * isinstance(formula.result, tuple),
        loads=", ".join(loads),
        stores="\n            ".join(f"store(row{n} + at, v{n}, count)" for n in written),
    )
    return _PREAMBLE + formula.source + loop


def _vector_type(formula: Formula, operands: Sequence[Buffer]) -> np.dtype | None:
    """The dtype to compute in, or None if this is work for NumPy."""
    dtypes = {operand.dtype for operand in operands} - {_BOOL}
    results = formula.result if isinstance(formula.result, tuple) else [formula.result]
    supported = formula.atoms.keys() <= ATOMS.keys() and all(isinstance(result, Symbol) for result in results)
    known = (
        {*FLOATS, _INT64}
        if formula.atoms.keys() <= {"where"} and not re.search(r"[./]|abs|float", formula.source)
        else set(FLOATS)
    )
    return dtypes.pop() if supported and len(dtypes) == 1 and dtypes <= known else None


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
    extra = RANK - operands[0].ndim
    if extra < 0 or any(output.strides[-1] != 1 for output in operands[len(inputs) :]):
        return False
    if plan.defers:
        plan.defer(formula, dtype, operands[: len(inputs)], operands[len(inputs) :])
        return True
    strides = plan.table([((0,) * extra + operand.strides)[:-1] for operand in operands])
    source = _source(formula, operands[: len(inputs)], len(outputs))
    parts = plan.parts(outputs[0].size * (1 + len(formula.atoms)))
    plan.launch(source, parts, (1,) * extra + operands[0].shape, Buffer.absent(dtype), tuple(operands), strides)
    return True


@planner
def evaluate(plan: Plan, *inputs: Buffer, formula: Formula) -> Buffer | None:
    """`formula` of arrays that broadcast together, laid out as the largest is. None if it is work for NumPy."""
    dtype, shape = _vector_type(formula, inputs), np.broadcast_shapes(*(operand.shape for operand in inputs))
    if dtype is None:
        return None
    spread = [operand.broadcast(shape) for operand in inputs]
    # Among equals, an operand that a kernel chose to lay out otherwise than in C order leads.
    leader = max(spread, key=lambda operand: (np.count_nonzero(operand.strides), not operand.is_dense()))
    result = plan.output(shape, _BOOL if formula.result.is_bool else dtype, leader.order)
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


@planner
def assign(plan: Plan, target: Buffer, source: Buffer, *, overlap: bool) -> tuple | None:
    """`kernels.copy_into` for a draft: as a loop where it can be one, so that it fuses."""
    floats = [x.dtype for x in (source, target) if x.dtype in FLOATS]
    if overlap or not floats or not {source.dtype, target.dtype} <= {*FLOATS, _BOOL}:
        return None
    if source.dtype == target.dtype and source.broadcast(target.shape).order != target.order:
        add_copy(plan, target, source)
    elif not add_formula(plan, COPY, max(floats), [source], [target]):
        if source.dtype != target.dtype:
            return None
        add_copy(plan, target, source)
    return ()

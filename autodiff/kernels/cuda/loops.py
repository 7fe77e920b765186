"""Generated elementwise kernels: a formula over broadcast buffers, over many rows at once, or any statements."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autodiff.kernels.cuda import source, tuning
from autodiff.kernels.cuda.array import ALIGNMENT
from autodiff.kernels.cuda.plans import Plan, blocks_for
from autodiff.kernels.formula import COPY, Formula, Symbol
from autodiff.kernels.strided import Buffer, merge_axes

# What a kernel's arguments may take, less some room for single numbers.
_ARGUMENT_BYTES = 3800

_LOOP = """
const Index i = THREAD;
if (i >= count) return;
{offsets}
{loads}
UNROLLED for (int lane = 0; lane < {lanes}; lane++) {formula}
{stores}
"""
_ROWS = """
int row = 0;
for (int step = {half}; step; step /= 2)
    if (row + step < {rows} && first_blocks[row + step] <= blockIdx.x) row += step;
const Index start = Index(blockIdx.x - first_blocks[row]) * {share} + threadIdx.x, size = sizes[row];
{arrays}
// Every load comes before the first store, which might otherwise be taken to change it.
UNROLLED for (int lane = 0; lane < {lanes}; lane++)
    if (const Index i = start + lane * {threads}; i < size) {{ {loads} }}
UNROLLED for (int lane = 0; lane < {lanes}; lane++)
    if (const Index i = start + lane * {threads}; i < size) {formula}
"""


def atom(name: str, *operands: Any) -> Symbol:
    """In a formula that runs on the GPU only, the function that `source` knows by this name."""
    symbol = next(operand for operand in operands if isinstance(operand, Symbol))
    return symbol.apply(name, NotImplemented, operands)


def named(prefix: str, operands: Sequence[Any]) -> dict[str, Any]:
    """Operands by their names in a kernel."""
    return {f"{prefix}{n}": operand for n, operand in enumerate(operands)}


def launch_loop(
    plan: Plan, formula: Formula, dtype: np.dtype, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> None:
    """Launch `outputs = formula(*inputs)`, for buffers of one shape with their axes in physical order."""
    read, written = named("in", inputs), named("out", outputs)
    lanes = source.lanes_for([*inputs, *outputs])
    offsets, numbers = source.offsets("i", read | written, lanes)
    loads = [source.loading(name, f"{name}_i", x, lanes) for name, x in read.items()]
    packs = [f"Pack<{source.c_type(x.dtype)}, {lanes}> {name}_out;" for name, x in written.items()]
    results = [f"{name}_out.v[lane] = {{}};" for name in written]
    body = _LOOP.format(
        offsets=offsets,
        loads="\n".join([load for load, _ in loads] + packs),
        lanes=lanes,
        formula=source.statements(formula, [value for _, value in loads], results),
        stores="\n".join(f"store({name} + {name}_i, {name}_out);" for name in written),
    )
    count = outputs[0].size // lanes
    plan.launch("loop", body, blocks_for(count), T=dtype, count=count, **read, **written, **numbers)


def add_loop(
    plan: Plan, formula: Formula, inputs: Sequence[Buffer], outputs: Sequence[Buffer], dtype: np.dtype | None = None
) -> None:
    """Add `outputs = formula(*inputs)`, broadcast, and computed in `dtype` (default: that of the first output)."""
    first = outputs[0]
    if first.size:
        dtype = first.dtype if dtype is None else dtype
        operands = merge_axes([*(x.broadcast(first.shape) for x in inputs), *outputs], first.order)
        if plan.draft is None:
            launch_loop(plan, formula, dtype, operands[: len(inputs)], operands[len(inputs) :])
        else:
            plan.draft.defer(formula, dtype, operands[: len(inputs)], operands[len(inputs) :])


def add_rows(
    plan: Plan, formula: Formula, rows: Sequence[Sequence[Buffer]], scalars: Sequence[Buffer], written: range
) -> None:
    """For each row of flat buffers, give those at `written` the formula of the leading ones and `scalars`.

    One launch serves many rows, which have the same dtypes.
    """
    lanes, threads, width = tuning.ROW_ELEMENTS, tuning.THREADS, len(rows[0])
    read, together = range(formula.arity - len(scalars)), _ARGUMENT_BYTES // (8 * (width + 2))
    inputs = [f"in{n}[lane]" for n in read] + [f"*{name}" for name in named("scalar", scalars)]
    for start in range(0, len(rows), together):
        batch = rows[start : start + together]
        sizes = [row[0].size for row in batch]
        *first_blocks, blocks = np.cumsum([0, *(blocks_for(size, lanes * threads) for size in sizes)]).tolist()
        body = _ROWS.format(
            half=1 << (len(batch) - 1).bit_length() >> 1,
            rows=len(batch),
            share=lanes * threads,
            lanes=lanes,
            threads=threads,
            arrays=" ".join(f"T in{n}[{lanes}];" for n in read),
            loads=" ".join(f"in{n}[lane] = column{n}[row][i];" for n in read),
            formula=source.statements(formula, inputs, [f"column{n}[row][i] = {{}};" for n in written]),
        )
        operands = named("column", [*map(list, zip(*batch, strict=True))]) | named("scalar", scalars)
        plan.launch("rows", body, blocks, T=rows[0][0].dtype, sizes=sizes, first_blocks=first_blocks, **operands)


def add_walk(
    plan: Plan, name: str, body: str, order: Sequence[int], operands: Mapping[str, Buffer], /, **values: Any
) -> None:
    """Run the statements `body` for each element of buffers of one shape. Its offset in `x` is `x_i`."""
    count = next(iter(operands.values())).size
    merged = dict(zip(operands, merge_axes(list(operands.values()), order), strict=True))
    offsets, numbers = source.offsets("i", merged)
    body = f"const Index i = THREAD;\nif (i >= count) return;\n{offsets}\n{body}"
    plan.launch(name, body, blocks_for(count), count=count, **merged, **numbers, **values)


def counting(shape: Sequence[int], strides: Sequence[int] | None = None) -> Buffer:
    """For `add_walk`, a buffer without memory, whose offsets are the point: by default, positions in C order."""
    return Buffer.absent(np.dtype(np.int64)).view(shape, strides)


def add_copy(plan: Plan, target: Buffer, values: Buffer, formula: Formula = COPY) -> None:
    """Add `target[...] = values`, broadcast and cast."""
    add_loop(plan, formula, [values], [target], target.dtype if values.dtype == bool else values.dtype)


def add_move(plan: Plan, target: Buffer, values: Buffer) -> None:
    """Add `target[...] = values`, broadcast, for any one dtype. It asks no alignment beyond that of an element."""
    operands = {"target": target, "values": values.broadcast(target.shape)}
    add_walk(plan, "move", "target[target_i] = values[values_i];", target.order, operands)


def add_fill(plan: Plan, target: Buffer, value: Any = 0) -> None:
    """Add `target[...] = value`."""
    add_copy(plan, target, plan.table(value, target.dtype))


def dense(plan: Plan, x: Buffer, order: Sequence[int] | None = None) -> Buffer:
    """x, aligned and without gaps in `order` (default: C order): a copy in scratch space if it is not so already."""
    if x.is_dense(order) and x.offset % ALIGNMENT == 0:
        return x
    copy = plan.scratch(x.shape, x.dtype, order)
    add_copy(plan, copy, x)
    return copy

"""Products with sparse matrices. `reference/sparse.py` describes the arguments."""

from autodiff.kernels import tuning
from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, keep_rolled, lanes, load, splat, store, total


@kernel
def _count_and_place(
    part: int, parts: int, keys: Pointer, others: Pointer, starts: Pointer, order: Pointer, moved: Pointer, sizes: tuple
) -> None:
    """A counting sort. Each run is filled from its end, which leaves its counter at its start."""
    entries, count = sizes
    for key in range(count + 1):
        starts[key] = 0
    for k in range(entries):
        starts[keys[k]] += 1
    for key in range(count):
        starts[key + 1] += starts[key]
    for turn in range(entries):
        k = entries - 1 - turn
        at = starts[keys[k]] - 1
        starts[keys[k]], order[at], moved[at] = at, k, others[k]


@planner
def group_by(plan: Plan, keys: Buffer, others: Buffer, *, count: int) -> tuple:
    """The starts of the keys' runs, the sorting order, and `others` in that order."""
    outputs = [plan.output((length,), keys.dtype) for length in (count + 1, keys.size, keys.size)]
    plan.launch(_count_and_place, 1, dense(plan, keys), dense(plan, others), *outputs, (keys.size, count))
    return tuple(outputs)


@helper
def _first_row(starts: Pointer, rows: int, part: int, parts: int) -> int:
    """Where a part begins, if a row and an entry cost the same."""
    before, low, high = (starts[rows] + rows) * part // parts, 0, rows
    while low < high:
        middle = (low + high) // 2
        if starts[middle] + middle < before:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def _value(values: Pointer, order: Pointer, k: int, is_ordered: int) -> float:
    return values[k] if is_ordered else values[order[k]]


@kernel
def _multiply_rows(part: int, parts: int, out: Pointer, x: Pointer, matrix: tuple, sizes: tuple) -> None:
    """Up to four vectors of a row's sums stay in registers while its entries pass."""
    (values, starts, columns, order), (rows, width, is_ordered), step = matrix, sizes, lanes(x)
    for row in range(_first_row(starts, rows, part, parts), _first_row(starts, rows, part + 1, parts)):
        first, stop, into, at = starts[row], starts[row + 1], out + row * width, 0
        while width - at > 2 * step:
            a = b = c = d = splat(x, 0.0)
            left = width - at
            for k in range(first, stop):
                keep_rolled()
                line, value = x + columns[k] * width + at, splat(x, _value(values, order, k, is_ordered))
                a += value * load(line)
                b += value * load(line + step)
                c += value * load(line + 2 * step, left - 2 * step)
                d += value * load(line + 3 * step, max(left - 3 * step, 0))
            store(into + at, a)
            store(into + at + step, b)
            store(into + at + 2 * step, c, left - 2 * step)
            store(into + at + 3 * step, d, max(left - 3 * step, 0))
            at += 4 * step
        while at < width:
            a = splat(x, 0.0)
            for k in range(first, stop):
                keep_rolled()
                a += splat(x, _value(values, order, k, is_ordered)) * load(x + columns[k] * width + at, width - at)
            store(into + at, a, width - at)
            at += step


@helper
def row_times(x: Pointer, values: Pointer, columns: Pointer, first: int, stop: int) -> float:
    """The entries from `first` up to `stop` times a vector. Two sums halve the turns and the wait for each addition."""
    even, odd = 0.0, 0.0
    while first + 1 < stop:
        keep_rolled()
        even += values[first] * x[columns[first]]
        odd += values[first + 1] * x[columns[first + 1]]
        first += 2
    if first < stop:
        even += values[first] * x[columns[first]]
    return even + odd


@kernel
def _multiply_vector(part: int, parts: int, out: Pointer, x: Pointer, matrix: tuple, sizes: tuple) -> None:
    (values, starts, columns, order), (rows, _, is_ordered) = matrix, sizes
    for row in range(_first_row(starts, rows, part, parts), _first_row(starts, rows, part + 1, parts)):
        if is_ordered:
            out[row] = row_times(x, values, columns, int(starts[row]), starts[row + 1])
            continue
        found = 0.0
        for k in range(starts[row], starts[row + 1]):
            keep_rolled()
            found += values[order[k]] * x[columns[k]]
        out[row] = found


@planner
def sparse_product(
    plan: Plan, values: Buffer, x: Buffer, starts: Buffer, columns: Buffer, order: Buffer | None
) -> Buffer:
    """A matrix in compressed rows times x. One part makes all of a row's sums, so threads do not change the bits."""
    rows, width = starts.size - 1, x.shape[1]
    out = plan.output((rows, width), x.dtype)
    matrix = tuple(dense(plan, array) for array in (values, starts, columns, columns if order is None else order))
    parts = plan.parts((values.size + rows) * (width + tuning.SPARSE_ENTRY_ELEMENTS) // 2)
    loop = _multiply_vector if width == 1 else _multiply_rows
    plan.launch(loop, parts, out, dense(plan, x), matrix, (rows, width, order is None))
    return out


@kernel
def _sample_pairs(
    part: int, parts: int, out: Pointer, a: Pointer, b: Pointer, rows: Pointer, columns: Pointer, sizes: tuple
) -> None:
    entries, width = sizes
    first, stop = share(entries, part, parts)
    for k in range(first, stop):
        left, right, sums = a + rows[k] * width, b + columns[k] * width, splat(a, 0.0)
        if width == 1:
            out[k] = left[0] * right[0]
            continue
        for at in range(0, width, lanes(a)):
            keep_rolled()
            sums += load(left + at, width - at) * load(right + at, width - at)
        out[k] = total(sums)


@planner
def sampled_product(plan: Plan, a: Buffer, b: Buffer, rows: Buffer, columns: Buffer) -> Buffer:
    """The elements of a @ b.T at (`rows`, `columns`)."""
    out, width = plan.output(rows.shape, a.dtype), a.shape[1]
    parts = plan.parts(rows.size * (width + tuning.SPARSE_ENTRY_ELEMENTS) // 2)
    plan.launch(_sample_pairs, parts, out, *(dense(plan, x) for x in (a, b, rows, columns)), (rows.size, width))
    return out

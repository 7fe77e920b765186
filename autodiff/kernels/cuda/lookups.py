"""Reading, adding and writing by an index along one axis. An index may be in main memory."""

from typing import Any

import numpy as np

from autodiff.dtypes import COMPLEX, FALLBACK, FLOATING, int64
from autodiff.kernels.arrays import Array, is_on_gpu, is_one_number, mixed_devices
from autodiff.kernels.cuda import elementwise, runtime
from autodiff.kernels.cuda.loops import add_copy, add_walk, counting
from autodiff.kernels.cuda.plans import Plan, planner, taking_from_host
from autodiff.kernels.cuda.source import c_type
from autodiff.kernels.lookups import Lookup, check_lookup
from autodiff.kernels.strided import Buffer

# The ops have checked the index. The test here keeps memory safe even if outside code has changed it since.
_PLACE = """
const long long entry = index[index_i] + (index[index_i] < 0 ? length : 0);
if (entry < 0 || entry >= length) return;
"""
_ATOMIC_TYPES = {
    "float32": "float", "float64": "double", "int32": "int", "int64": "unsigned long long",
    "uint64": "unsigned long long",
}  # fmt: skip
_ADD = "atomicAdd(({kind}*)target + target_at, ({kind})values[values_i]);"
# CUDA's own extremes take no floats. NaN wins.
_EXTREME = """
union {{ {word} bits; {number} value; }} seen, mine;
mine.value = values[values_i], seen.value = target[target_at];
while (seen.value == seen.value && !(seen.value {holds} mine.value)) {{
    const {word} before = atomicCAS(({word}*)target + target_at, seen.bits, mine.bits);
    if (before == seen.bits) break;
    seen.bits = before;
}}
"""


def _add_lookup(
    plan: Plan, name: str, body: str, index: Buffer, how: Lookup, tables: dict[str, Buffer], **picked: Buffer
) -> None:
    """Run `body` for each element that an index names. Its place in a table `x` is `x[x_at]`."""
    dim, first = how.dim, next(iter(tables.values()))
    shape, repeats = how.picked_shape(first.shape, index.shape), index.ndim if how.slices else 1
    if how.slices:
        index = index.view(shape, (0,) * dim + index.strides + (0,) * (first.ndim - dim - 1))
    views = {
        key: x.view(shape, (*x.strides[:dim], *(0,) * repeats, *x.strides[dim + 1 :])) for key, x in tables.items()
    }
    places = "".join(f"const long long {key}_at = {key}_i + entry * {key}_step;\n" for key in tables)
    steps = {f"{key}_step": x.strides[dim] for key, x in tables.items()}
    operands = {key: x.broadcast(shape) for key, x in picked.items()} | views | {"index": index}
    order = next(iter(operands.values())).order
    add_walk(plan, name, _PLACE + places + body, order, operands, length=first.shape[dim], **steps)


@taking_from_host(1)
def _take(plan: Plan, x: Buffer, index: Buffer, *, how: Lookup) -> Buffer:
    shape = how.picked_shape(x.shape, index.shape)
    result = plan.output(shape, x.dtype, x.order if len(shape) == x.ndim else None)
    _add_lookup(plan, "take", "out[out_i] = x[x_at];", index, how, {"x": x}, out=result)
    return result


def take(x: Array, index: Array, how: Lookup) -> tuple:
    check_lookup(index, x.shape[how.dim], how)
    return _take(x, index, how=how), None


@taking_from_host(2)
def _add_at(plan: Plan, target: Buffer, values: Buffer, index: Buffer, *, how: Lookup, join: str) -> tuple:
    plan.overwrites(target)
    if join == "add":
        body = _ADD.format(kind=_ATOMIC_TYPES[target.dtype.name])
    else:
        word = c_type(np.dtype(f"u{target.dtype.itemsize}"))
        body = _EXTREME.format(word=word, number=c_type(target.dtype), holds={"maximum": ">=", "minimum": "<="}[join])
    _add_lookup(plan, "add_at", body, index, how, {"target": target}, values=values)
    return ()


def add_at(target: Array, values: Array, index: Array, how: Lookup, join: str = "add") -> None:
    """Values for one place add up in no fixed order. `join` may also be "maximum" or "minimum"."""
    if target.dtype in COMPLEX:
        add_at(target.real, values.real, index, how)
        add_at(target.imag, values.imag, index, how)
    elif target.dtype.name in _ATOMIC_TYPES:
        _add_at(target, values, index, how=how, join=join)
    else:
        wide = elementwise.copy(target, FALLBACK[target.dtype] if target.dtype in FLOATING else int64)
        _add_at(wide, values.astype(wide.dtype), index, how=how, join=join)
        elementwise.copy_into(target, wide)


def added_at(base: Any, values: Array, index: Array, shape: tuple[int, ...], how: Lookup) -> tuple:
    if base is not None:
        check_lookup(index, shape[how.dim], how)
    if base is not None and not is_on_gpu(base) and not is_one_number(base):
        raise mixed_devices(how.name, base)
    total = runtime.empty(shape, values.dtype)
    elementwise.copy_into(total, values.dtype.type(0) if base is None else base)
    add_at(total, values, index, how)
    return total, None


def extreme_at(base: Array, values: Array, index: Array, how: Lookup, largest: bool) -> tuple:
    check_lookup(index, base.shape[how.dim], how)
    result = runtime.empty(base.shape, base.dtype)
    elementwise.copy_into(result, base)
    add_at(result, values, index, how, "maximum" if largest else "minimum")
    return result, None


def _add_claims(plan: Plan, shape: tuple[int, ...], index: Buffer, how: Lookup) -> tuple[Buffer, Buffer]:
    """For each place that an index names, the last turn along `dim` that does; and each entry's own turn.

    Only the places that are named are touched, so the cost does not grow with `shape`.
    """
    claims = plan.scratch(shape, int64)
    turn = counting(index.shape, [int(axis == how.dim) for axis in range(index.ndim)])
    _add_lookup(plan, "clear", "claims[claims_at] = 0;", index, how, {"claims": claims}, turn=turn)
    body = "atomicMax(claims + claims_at, (long long)turn_i);"
    _add_lookup(plan, "claim", body, index, how, {"claims": claims}, turn=turn)
    return claims, turn


@planner
def last_turns(plan: Plan, index: Buffer, *, length: int) -> Buffer:
    """For each entry of a vector of places in [0, length), the position of the last entry that equals it."""
    how, result = Lookup("index", 0, slices=False), plan.output(index.shape, int64)
    claims, _ = _add_claims(plan, (length,), index, how)
    _add_lookup(plan, "take", "out[out_i] = x[x_at];", index, how, {"x": claims}, out=result)
    return result


@taking_from_host(2)
def _written_at(plan: Plan, base: Buffer, values: Buffer, index: Buffer, *, how: Lookup) -> Buffer:
    result = plan.output(base.shape, base.dtype)
    add_copy(plan, result, base)
    claims, turn = _add_claims(plan, base.shape, index, how)
    body = "if (claims[claims_at] == turn_i) out[out_at] = values[values_i];"
    _add_lookup(plan, "write_at", body, index, how, {"out": result, "claims": claims}, values=values, turn=turn)
    return result


def written_at(base: Any, values: Array, index: Array, how: Lookup) -> tuple:
    check_lookup(index, base.shape[how.dim], how)
    return _written_at(base, values, index, how=how), None


@taking_from_host(1)
def written_at_backward(plan: Plan, g: Buffer, index: Buffer, *, how: Lookup) -> tuple:
    dbase, dvalues = plan.output(g.shape, g.dtype), plan.output(index.shape, g.dtype)
    add_copy(plan, dbase, g)
    claims, turn = _add_claims(plan, g.shape, index, how)
    body = "dvalues[dvalues_i] = claims[claims_at] == turn_i ? g[g_at] : 0; dbase[dbase_at] = 0;"
    tables = {"g": g, "dbase": dbase, "claims": claims}
    _add_lookup(plan, "write_at_backward", body, index, how, tables, dvalues=dvalues, turn=turn)
    return dbase, dvalues

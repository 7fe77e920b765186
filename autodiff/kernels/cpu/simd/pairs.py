"""Pairs of bfloat16: a 32-bit word holds two neighbours along a sum, and one instruction adds both their products.

These exist only where `TARGET.has_bfloat16`. The instructions take subnormal numbers for 0. llvmlite has no bfloat
type, but LLVM still reads their intrinsics in older forms, with integers.
"""

import numpy as np
from llvmlite import ir

from autodiff.dtypes import FALLBACK, bfloat16, float32
from autodiff.kernels.cpu.simd.codegen import INT16, INT32, Lanes, call_llvm
from autodiff.kernels.cpu.simd.halves import rounded
from autodiff.kernels.cpu.simd.target import TARGET

PAIR = np.dtype(np.uint32)


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which products of a float dtype, or of pairs, are added up."""
    return float32 if dtype == PAIR else FALLBACK[dtype]


def _as(x: Lanes, element: ir.IntType) -> ir.Value:
    return x.builder.bitcast(x.value, ir.VectorType(element, x.count * x.bits // element.width))


def as_pairs(bits: Lanes) -> Lanes:
    """The bits of bfloat16, two to a lane."""
    return bits.wrap(_as(bits, INT32))


def add_products(total: Lanes, x: Lanes, y: Lanes) -> Lanes:
    """total + x * y, for vectors of floats or of pairs."""
    if x.is_float:
        return x.call("fmuladd", y, total)
    name = "aarch64.neon.bfdot.v4f32.v16i8" if TARGET.is_arm else "x86.avx512bf16.dpbf16ps.512"
    factors = [_as(factor, ir.IntType(8) if TARGET.is_arm else INT32) for factor in (x, y)]
    return total.wrap(call_llvm(total.builder, f"llvm.{name}", total.value.type, total.value, *factors))


def _joined(first: Lanes, second: Lanes) -> Lanes:
    """The bits of two vectors in one. Each is float32, or the bits of bfloat16 already."""
    if first.is_float and TARGET.is_x86:
        name, bits = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(INT16, 2 * first.count)
        return first.wrap(call_llvm(first.builder, name, bits, second.value, first.value))
    first, second = (rounded(x, bfloat16) if x.is_float else x for x in (first, second))
    return Lanes.joined([first, second])


def neighbours(first: Lanes, second: Lanes) -> Lanes:
    """The pairs of adjacent lanes of `first`, and then of `second`."""
    return as_pairs(_joined(first, second))


def zipped(first: Lanes, second: Lanes) -> Lanes:
    """Each lane of `first`, paired with the same lane of `second`."""
    both = _joined(first, second)
    return as_pairs(both.shuffle(both, [i // 2 + i % 2 * first.count for i in range(both.count)]))

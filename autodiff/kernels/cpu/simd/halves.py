"""Between float32 lanes and the bits of bfloat16 or float16, which lie in memory as 16-bit integers.

Every target gives NumPy's numbers: ties go to even, and subnormals, infinities and NaN are kept. LLVM's own conversions
would not do: without an instruction they call a library that the process may lack, and x86's flush subnormals.
"""

import functools

import numpy as np
from llvmlite import ir

from autodiff.dtypes import bfloat16
from autodiff.kernels.cpu.simd.codegen import BIT, INT16, INT32, Lanes, call_llvm
from autodiff.kernels.cpu.simd.target import TARGET

# What float32's exponent bias has over float16's, and float32's infinity, as bits of a float32.
_REBIAS, _INFINITY = (127 - 15) << 23, 0x7F800000
_SUBNORMAL_CLASS = 0x20


def _pick(condition: Lanes, x: Lanes, y: Lanes) -> Lanes:
    return x.wrap(x.builder.select(condition.value, x.value, y.value))


def _shifted_to_even(bits: Lanes, places: int) -> Lanes:
    return (bits + ((1 << places - 1) - 1) + ((bits >> places) & 1)) >> places


def widened(bits: Lanes, dtype: np.dtype) -> Lanes:
    """The float32 lanes that these bits of `dtype` stand for."""
    builder = bits.builder
    if dtype != bfloat16 and TARGET.has_float16:
        halves = builder.bitcast(bits.value, ir.VectorType(ir.HalfType(), bits.count))
        return bits.wrap(builder.fpext(halves, ir.VectorType(ir.FloatType(), bits.count)))
    if dtype == bfloat16 and TARGET.has_mask_registers and bits.count > 1:
        # One permutation puts each beside a zero, where extending and shifting would take two instructions.
        spread = bits.like(0).shuffle(bits, [at + side for at in range(bits.count) for side in (0, bits.count)])
        return bits.wrap(builder.bitcast(spread.value, ir.VectorType(ir.FloatType(), bits.count)))
    words = bits.wrap(builder.zext(bits.value, ir.VectorType(INT32, bits.count)))
    if dtype == bfloat16:
        return (words << 16).reinterpret()
    size = words & 0x7FFF
    large = _pick(size >= 0x7C00, (size << 13) | _INFINITY, (size << 13) + _REBIAS)
    subnormal = (size.to(ir.FloatType()) * 2.0**-24).reinterpret()
    return (_pick(size < 0x400, subnormal, large) | ((words & 0x8000) << 16)).reinterpret()


def rounded(x: Lanes, dtype: np.dtype) -> Lanes:
    """The bits of the numbers of `dtype` that are nearest to float32 lanes."""
    return _to_bfloat16(x) if dtype == bfloat16 else _to_float16(x)


def _to_bfloat16(x: Lanes) -> Lanes:
    def by_integers() -> Lanes:
        bits = x.reinterpret()
        return _pick(x != x, (bits >> 16) | 0x40, _shifted_to_even(bits, 16)).to(INT16)

    if x.count not in (16, 32) or not TARGET.has_mask_registers or not TARGET.has_bfloat16:
        return by_integers()
    builder, registers = x.builder, [piece.value for piece in x.pieces(16)]
    classify = functools.partial(call_llvm, builder, "llvm.x86.avx512.fpclass.ps.512", ir.VectorType(BIT, 16))
    is_subnormal = Lanes.joined([x.wrap(classify(register, INT32(_SUBNORMAL_CLASS))) for register in registers])
    # llvmlite has no bfloat type, but LLVM still reads these intrinsics in their older form, with integers.
    name = f"llvm.x86.avx512bf16.{'cvtneps2bf16' if x.count == 16 else 'cvtne2ps2bf16'}.512"
    flushed = call_llvm(builder, name, ir.VectorType(INT16, x.count), *reversed(registers))
    return x.wrap(flushed).unless(is_subnormal, by_integers)


def _to_float16(x: Lanes) -> Lanes:
    if TARGET.has_float16:
        halves = x.builder.fptrunc(x.value, ir.VectorType(ir.HalfType(), x.count))
        return x.wrap(x.builder.bitcast(halves, ir.VectorType(INT16, x.count)))
    size = abs(x)
    # Beside one half, float32 has the spacing of float16's subnormals, so the sum does the rounding.
    subnormal = (size + 0.5).reinterpret() - x.like(0.5).reinterpret()
    normal = _shifted_to_even(size.reinterpret() - _REBIAS, 13)
    beyond = _pick(x != x, normal.like(0x7E00), normal.like(0x7C00))
    bits = _pick(size < 2.0**-14, subnormal, _pick(size < 2.0**16, normal, beyond))
    return (bits | ((x.reinterpret() >> 16) & 0x8000)).to(INT16)

"""Elementary functions on vectors, for kernels and for generated formulas. Numba alone would call them lane by lane.

Each is within a few units in the last place over the whole range, subnormal results, infinities and NaN included.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from llvmlite import ir

from autodiff.dtypes import bfloat16, float16
from autodiff.kernels.cpu.simd.codegen import BIT, INT32, INT64, Lanes, call_llvm, unify
from autodiff.kernels.cpu.simd.halves import rounded, widened
from autodiff.kernels.cpu.simd.series import HALF_PI, erfc_pieces, exp_series, scaled_erfc_series
from autodiff.kernels.cpu.simd.target import TARGET
from autodiff.kernels.cpu.simd.vectors import Vector, fold, lanewise
from autodiff.kernels.formula import Formula

ATOMS: dict[str, Callable] = {}
# These work in float64 inside, which leaves no digits to spare for a float64 result.
SINGLE_PRECISION_ONLY = {"pow"}
# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4
_LN2_HIGH_64 = 2977044472 / 2**32
_LN2_LOW_64 = -4.2009150726810847292e-11
# Up to this angle, the count of quarter turns times 30 bits of π / 2 is exact in float64.
_LARGEST_REDUCED_ANGLE = 1e6
# The polynomials that make up erfc each cover this width, and the last of 32 ends here.
_PIECE_WIDTH, _PIECES_END = 0.125, 3.9365


def _atom(function: Callable) -> Callable:
    ATOMS[function.__name__] = function
    return lanewise(function)


# Atoms named after a dtype, which convert to it. Most often they emit nothing.
CONVERSIONS = {
    name: functools.partial(Lanes.to, element=element)
    for name, element in (("float32", ir.FloatType()), ("float64", ir.DoubleType()), ("int64", INT64))
}


def _as_if_stored(x: Vector, dtype: np.dtype) -> Vector:
    return widened(rounded(x.to(ir.FloatType()), dtype), dtype)


CONVERSIONS |= {dtype.name: functools.partial(_as_if_stored, dtype=dtype) for dtype in (bfloat16, float16)}
# `constant(x, number)` converts a number to the type of x.
CONVERSIONS["constant"] = functools.partial(Lanes.like)
ATOMS |= CONVERSIONS


def _format(x: Vector) -> np.finfo:
    return np.finfo(f"float{x.bits}")


def _ln2(x: Vector) -> tuple[float, float]:
    return (_LN2_HIGH, _LN2_LOW) if x.bits == 32 else (_LN2_HIGH_64, _LN2_LOW_64)


def _polynomial(x: Vector, coefficients: Sequence) -> Vector:
    """Horner's rule; the constant term comes first."""
    if len(coefficients) > 9:
        # Odd and even terms apart: two chains of half the length, which the processor runs side by side.
        return _polynomial(x * x, coefficients[1::2]) * x + _polynomial(x * x, coefficients[::2])
    return functools.reduce(lambda value, c: value * x + c, reversed(coefficients[:-1]), x.like(coefficients[-1]))


@_atom
def where(condition: Vector, x: Vector, y: Vector) -> Vector:
    """`x` in the lanes where `condition` holds, `y` in the others."""
    x, y = unify(x, y)
    return x.wrap(x.builder.select(condition.to(BIT).value, x.value, y.value))


def _extreme(name: str, loses_to: Callable, x: Vector, y: Vector) -> Vector:
    first, second = unify(x, y)
    if TARGET.is_arm and first.is_float:
        # NEON's own instructions pass NaN on. Those of x86 do not, and so need the selects below.
        return first.call(name, second)
    winner = where(loses_to(first, second), second, first)
    return where(y != y, y, winner) if isinstance(y, Lanes) else winner


@_atom
def maximum(x: Vector, y: Vector) -> Vector:
    """The larger, or NaN if either is."""
    return _extreme("maximum", operator.lt, x, y)


@_atom
def minimum(x: Vector, y: Vector) -> Vector:
    """The smaller, or NaN if either is."""
    return _extreme("minimum", operator.gt, x, y)


@lanewise
def largest(x: Vector) -> Vector:
    """The largest lane as a scalar, or NaN if any is."""
    return fold(x, maximum)


@_atom
def sqrt(x: Vector) -> Vector:
    return x.call("sqrt")


@_atom
def floor(x: Vector) -> Vector:
    return x.call("floor")


@_atom
def ceil(x: Vector) -> Vector:
    return x.call("ceil")


@_atom
def round(x: Vector) -> Vector:
    return x.call("rint")


@_atom
def fmod(x: Vector, y: Vector) -> Vector:
    x, y = unify(x, y)
    whole = floor(abs(x / y))
    # The fused product is exact. Rounding can make the quotient too large by one, and no more while it is this small.
    rest = (-whole).call("fma", abs(y), abs(x))
    rest = where(rest < 0, rest + abs(y), rest).call("copysign", x)
    beyond = (whole >= 2.0 ** _format(x).nmant) | (abs(y) == math.inf)
    return rest.unless(beyond, lambda: x.wrap(x.builder.frem(x.value, y.value)))


def _has_other_sign(rest: Vector, y: Vector) -> Vector:
    return (rest != 0) & ((rest < 0) ^ (rest.like(y) < 0))


@_atom
def remainder(x: Vector, y: Vector) -> Vector:
    rest = fmod(x, y)
    return where(_has_other_sign(rest, y), rest + y, rest.call("copysign", y))


@_atom
def floor_divide(x: Vector, y: Vector) -> Vector:
    rest = fmod(x, y)
    # A whole number but for rounding, which agrees with `remainder` where floor(x / y) would not.
    near = (x - rest) / y - where(_has_other_sign(rest, y), rest.like(1), 0)
    whole = where(near - floor(near) > 0.5, floor(near) + 1, floor(near))
    return where(rest.like(y) == 0, x / y, whole.call("copysign", x / y))


@_atom
def truncated_divide(x: Vector, y: Vector) -> Vector:
    return (x / y).call("trunc")


@_atom
def sign(x: Vector) -> Vector:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


@_atom
def conj(x: Vector) -> Vector:
    return x


def _split_exponent(x: Vector) -> tuple[Vector, Vector, Vector]:
    """Whole numbers n, as floats and as integers, and floats r, with x = n * ln 2 + r and |r| ≤ ln 2 / 2."""
    # Adding this rounds to a whole number, and leaves that number in the low bits.
    shift = x.like(1.5 * 2.0 ** _format(x).nmant)
    shifted = x * math.log2(math.e) + shift
    n, (high, low) = shifted - shift, _ln2(x)
    return n, shifted.reinterpret() - shift.reinterpret(), x - n * high - n * low


def _power_of_two(n: Vector) -> Vector:
    info = _format(n)
    return ((n + (info.maxexp - 1)) << info.nmant).reinterpret()


@_atom
def exp(x: Vector) -> Vector:
    limit = 1.25 * math.log(_format(x).max)
    return _join_exponent(*_split_exponent(minimum(maximum(x, -limit), limit)))


def _scaled(x: Vector, n: Vector) -> Vector:
    """x * 2**n, in one register of AVX-512."""
    name, every_lane = f"llvm.x86.avx512.mask.scalef.p{'s' if x.bits == 32 else 'd'}.512", ir.IntType(x.count)(-1)
    current_rounding = INT32(4)
    return x.wrap(call_llvm(x.builder, name, x.value.type, x.value, n.value, n.value, every_lane, current_rounding))


def _join_exponent(n: Vector, whole: Vector, x: Vector) -> Vector:
    """2**n * exp(x), from the results of `_split_exponent`."""
    power = _polynomial(x, [1, 1, *exp_series(x.bits)])
    if TARGET.has_mask_registers and x.bits * x.count >= 512:
        return Lanes.joined([*map(_scaled, power.pieces(512 // x.bits), n.pieces(512 // x.bits))])
    # Two factors, so that the result overflows and underflows only when it should.
    half = whole >> 1
    return power * _power_of_two(half) * _power_of_two(whole - half)


def _expm1_bounded(x: Vector) -> Vector:
    _, whole, r = _split_exponent(x)
    scale = _power_of_two(whole)
    return scale * (r + r * r * _polynomial(r, exp_series(x.bits))) + (scale - 1)


@_atom
def expm1(x: Vector) -> Vector:
    return where(abs(x) < 40, _expm1_bounded(x), exp(x) - 1)


@_atom
def tanh(x: Vector) -> Vector:
    e = _expm1_bounded(2 * minimum(abs(x), 20))
    return (e / (e + 2)).call("copysign", x)


@_atom
def sigmoid(x: Vector) -> Vector:
    e = exp(-abs(x))
    return where(x < 0, e, 1) / (1 + e)


@_atom
def log(x: Vector) -> Vector:
    info = _format(x)
    subnormal = x < float(info.tiny)
    scaled = where(subnormal, x * 2.0**info.nmant, x)
    # x = 2**n * m, with m between the square roots of 1/2 and 2.
    exponent = (scaled.reinterpret() - x.like(math.sqrt(0.5)).reinterpret()) >> info.nmant
    m = (scaled.reinterpret() - (exponent << info.nmant)).reinterpret()
    n = x.like(exponent) - where(subnormal, x.like(info.nmant), 0)
    s = (m - 1) / (m + 1)
    odd_terms = s * s * _polynomial(s * s, [2 / k for k in range(3, 11 if x.bits == 32 else 23, 2)])
    high, low = _ln2(x)
    result = n * high + ((m - 1) - s * ((m - 1) - odd_terms) + n * low)
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


@_atom
def log1p(x: Vector) -> Vector:
    u = 1 + x
    # The second term restores what rounding 1 + x lost.
    return log(u) + where((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0)


@_atom
def pow(x: Vector, y: Vector) -> Vector:
    x, y = unify(x, y)
    exponent = y.to(ir.DoubleType()) * log(abs(x).to(ir.DoubleType()))
    size = where((abs(x) == 1) | (y == 0), 1, x.like(exp(exponent)))
    signed = where(floor(y * 0.5) != y * 0.5, size.call("copysign", x), size)
    return where(floor(y) == y, signed, where((x < 0) & (x > -math.inf), math.nan, size))


def _half_pi_in_parts(count: int) -> list[float]:
    """Floats that add up to π / 2. All but the last have 30 bits."""
    half_pi = Fraction(HALF_PI)
    leading = [Fraction(math.floor(half_pi * 2 ** (30 * k)), 2 ** (30 * k)) for k in range(1, count)]
    return [float(more - less) for less, more in zip([Fraction(0), *leading], [*leading, half_pi], strict=True)]


def _sinusoid(x: Vector, name: str, quarter_turns: int) -> Vector:
    """sin(x + quarter_turns * π / 2). Huge angles go lane by lane to the C library's function of that `name`."""
    r = x.to(ir.DoubleType())
    shifted = r * (2 / math.pi) + 1.5 * 2.0**52
    for part in _half_pi_in_parts(2 if x.bits == 32 else 4):
        r = r - (shifted - 1.5 * 2.0**52) * part
    r, quadrant = x.like(r), shifted.reinterpret().to(ir.IntType(x.bits)) + quarter_turns
    sine, cosine = (
        _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + odd) for k in range(5 if x.bits == 32 else 9)])
        for odd in (1, 0)
    )
    value = where((quadrant & 1) == 0, r * sine, cosine)
    return where((quadrant & 2) == 0, value, -value).unless(abs(x) > _LARGEST_REDUCED_ANGLE, lambda: x.call(name))


@_atom
def sin(x: Vector) -> Vector:
    return _sinusoid(x, "sin", 0)


@_atom
def cos(x: Vector) -> Vector:
    return _sinusoid(x, "cos", 1)


def _ratio_of_sizes(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """The larger of |x| and |y|, and the smaller over it: 0 for two zeros, and 1 for two infinities."""
    low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    return high, where(low == high, sign(high), low / high)


@_atom
def hypot(x: Vector, y: Vector) -> Vector:
    x, y = unify(x, y)
    high, ratio = _ratio_of_sizes(x, y)
    return where((abs(x) == math.inf) | (abs(y) == math.inf), math.inf, high * sqrt(ratio * ratio + 1))


@_atom
def atan2(y: Vector, x: Vector) -> Vector:
    y, x = unify(y, x)
    _, ratio = _ratio_of_sizes(x, y)
    # The series runs from the nearer of the angles 0 and π / 4.
    is_steep = ratio > math.tan(math.pi / 8)
    t = where(is_steep, (ratio - 1) / (ratio + 1), ratio)
    series = _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(1, 9 if x.bits == 32 else 20)])
    angle = t + t * t * t * series + where(is_steep, t.like(math.pi / 4), 0)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return where(x.like(1).call("copysign", x) < 0, math.pi - angle, angle).call("copysign", y)


@_atom
def atan(x: Vector) -> Vector:
    return atan2(x, x.like(1))


@_atom
def asin(x: Vector) -> Vector:
    return atan2(x, sqrt((1 - x) * (1 + x)))


@_atom
def acos(x: Vector) -> Vector:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def _erfc_of_size(x: Vector) -> Vector:
    limit, degree = (11, 9) if x.bits == 32 else (28, 21)
    a = minimum(abs(x), limit)
    inverse = 1 / (a + 3)
    series = _polynomial((a - 3) * inverse, scaled_erfc_series(limit, degree))
    # The upper half of a's bits squares exactly; exp would magnify the rounding of a * a.
    high = (a.reinterpret() & -(1 << (_format(x).nmant // 2 + 1))).reinterpret()
    excess = (high - a) * (high + a)
    n, whole, _ = _split_exponent(excess - high * high)
    ln2_high, ln2_low = _ln2(x)
    return series * inverse * _join_exponent(n, whole, -high * high - n * ln2_high + (excess - n * ln2_low))


def _looked_up(table: Sequence[float], index: Vector) -> Vector:
    """Entries of a table of 32 floats, by the low five bits of each index. AVX-512 holds it in two registers."""
    kind, name = ir.VectorType(ir.FloatType(), 16), "llvm.x86.avx512.vpermi2var.ps.512"
    low, high = kind([*table[:16]]), kind([*table[16:]])
    return Lanes.joined([x.wrap(call_llvm(x.builder, name, kind, low, x.value, high)) for x in index.pieces(16)])


def _erfc_by_pieces(x: Vector) -> Vector:
    """`_erfc_of_size` in half the instructions, but constant beyond `_PIECES_END`."""
    a, shift = minimum(abs(x), _PIECES_END), 1.5 * 2.0**23 * _PIECE_WIDTH
    shifted = a + shift
    terms = [_looked_up(table, shifted.reinterpret()) for table in erfc_pieces(32, _PIECE_WIDTH, 6)]
    return _polynomial(a - (shifted - shift), terms)


@_atom
def erfc(x: Vector) -> Vector:
    if not (TARGET.has_mask_registers and x.bits == 32 and x.count >= 16):
        tail = _erfc_of_size(x)
    else:
        # Below 0, a tail beyond the pieces is too small to show beside 2.
        tail = _erfc_by_pieces(x).unless(x > _PIECES_END, lambda: _erfc_of_size(x))
    return where(x < 0, 2 - tail, tail)


@_atom
def erf(x: Vector) -> Vector:
    terms = range(8 if x.bits == 32 else 15)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in terms]
    return where(abs(x) < 0.75, x * _polynomial(x * x, taylor), (1 - erfc(abs(x))).call("copysign", x))


def lanewise_formula(formula: Formula) -> Callable:
    """A formula as a lanewise function, which a kernel can be given as an argument."""
    return _lanewise_from(formula.source)


@functools.cache
def _lanewise_from(source: str) -> Callable:
    namespace: dict[str, Any] = {"__name__": __name__, **ATOMS}
    exec(source, namespace)
    return lanewise(namespace["formula"])

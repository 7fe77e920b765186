"""The gamma function's logarithm and derivatives, and the far tail of the Gaussian, on vectors.

Each is within a few units in the last place. Below 0 the gamma family has further zeros, near which only the absolute
error is that small.
"""

import math
from decimal import Decimal

from autodiff.kernels.cpu.simd import series
from autodiff.kernels.cpu.simd.vector_math import _atom, _polynomial, cos, exp, floor, log, minimum, round, sin, where
from autodiff.kernels.cpu.simd.vectors import Vector


def _asymptotic_terms(x: Vector) -> tuple[int, list[float]]:
    """From where on the asymptotic series of the gamma family reach full precision, and their Bernoulli numbers."""
    start, count = (5, 4) if x.bits == 32 else (10, 8)
    return start, [float(number) for number in series.bernoulli_numbers(count)]


def _angle(x: Vector) -> Vector:
    """π x, less whole half turns, which are taken off before anything is rounded."""
    return math.pi * (x - round(x))


@_atom
def lgamma(x: Vector) -> Vector:
    a, (start, numbers) = abs(x), _asymptotic_terms(x)
    # Γ(a) is Γ(2 + r) times or over some factors. The polynomial keeps its relative precision at the zeros 1 and 2.
    whole = round(a)
    r, factors = a - whole, where(whole == 0, a + a * a, where(whole == 1, a, 1))
    for k in range(2, start):
        factors = where(whole > k, factors * (r + k), factors)
    is_far, inverse = a >= start, 1 / a
    logarithm = log(where(is_far, a, factors))
    near = r * _polynomial(r, series.log_gamma_series(9 if x.bits == 32 else 19))
    rest = _polynomial(inverse * inverse, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(numbers, 1)])
    far = (a - 0.5) * (logarithm - 1) + (inverse * rest + (math.log(2 * math.pi) - 1) / 2)
    value = where(is_far, far, near + where(whole < 2, -logarithm, logarithm))

    def reflected() -> Vector:
        sine = abs(sin(_angle(a))) * (1 / math.pi)
        return where(a == floor(a), math.inf, where(a < 1e-20, value, -log(a * sine) - value))

    return value.unless(x < 0, reflected)


@_atom
def digamma(x: Vector) -> Vector:
    a, (start, numbers) = abs(x), _asymptotic_terms(x)
    # ψ(a) is ψ(1 + r) and some reciprocals, which are summed as one fraction.
    r = a - floor(a)
    numerator, denominator = where(a < 1, a.like(-1), 0), where(a < 1, a, 1)
    for k in range(1, start - 1):
        numerator = where(a >= k + 1, numerator * (r + k) + denominator, numerator)
        denominator = where(a >= k + 1, denominator * (r + k), denominator)
    # The root in two parts, the first of which float32 holds exactly.
    high = math.floor(series.DIGAMMA_ROOT * 2**23) / 2**23
    from_root = (r - (high - 1)) - float(series.DIGAMMA_ROOT - Decimal(high))
    near = from_root * _polynomial(r - 0.5, series.digamma_series(8 if x.bits == 32 else 17)) / (1 + r)
    inverse = 1 / a
    rest = _polynomial(inverse * inverse, [b / (2 * k) for k, b in enumerate(numbers, 1)])
    value = where(a >= start, log(a) - inverse * (0.5 + inverse * rest), near + numerator / denominator)

    def reflected() -> Vector:
        angle = _angle(a)
        others = where(a < 1e-20, -value, value + inverse + math.pi * cos(angle) / sin(angle))
        return where((a == floor(a)) & (a > 0), math.nan, others)

    return value.unless(x.reinterpret() < 0, reflected)  # by the sign bit, since the pole at -0 is +inf


@_atom
def trigamma(x: Vector) -> Vector:
    a, (start, numbers) = abs(x), _asymptotic_terms(x)
    inverse = 1 / (a + start)
    # The value at a + 1.
    later = inverse * (1 + inverse * (0.5 + inverse * _polynomial(inverse * inverse, numbers)))
    for k in range(start - 1, 0, -1):
        later = later + 1 / ((a + k) * (a + k))

    def reflected() -> Vector:
        ratio = math.pi / sin(_angle(a))
        return where(a == floor(a), math.inf, ratio * ratio - later)

    return (later + 1 / (a * a)).unless(x < 0, reflected)


def _erfcx_of_size(x: Vector) -> Vector:
    inverse = 1 / (abs(x) + 3)
    position = where(abs(x) < 6, (abs(x) - 3) * inverse, 1 - 6 * inverse)
    return _polynomial(position, series.scaled_erfc_series(10**9, 11 if x.bits == 32 else 25)) * inverse


def _exp_of_square(x: Vector, factor: float) -> Vector:
    """exp(factor * x²) for a power of two `factor`. exp would magnify the rounding of x², which is put back."""
    a = minimum(abs(x), 40)
    return exp(factor * (a * a)) * (1 + factor * a.call("fma", a, -(a * a)))


@_atom
def erfcx(x: Vector) -> Vector:
    value = _erfcx_of_size(x)
    return value.unless(x < 0, lambda: 2 * _exp_of_square(x, 1) - value)


@_atom
def log_ndtr(x: Vector) -> Vector:
    scaled = 0.5 * _erfcx_of_size(x * math.sqrt(0.5))
    tail = scaled * _exp_of_square(x, -0.5)
    # One logarithm serves both sides. Above 0, the second term restores what rounding 1 - tail lost.
    inner = where(x < 0, scaled, 1 - tail)
    return log(inner) - where(x < 0, 0.5 * x * x, (tail - (1 - inner)) / inner)

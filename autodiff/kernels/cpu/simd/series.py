"""The coefficients of the polynomials in `vector_math` and `special_math`, constant term first.

They are worked out in decimal arithmetic, so their bits are the same with any library and on any machine.
"""

import decimal
import functools
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

HALF_PI = Decimal("1.57079632679489661923132169163975144209858469968755")
DIGAMMA_ROOT = Decimal("1.46163214496836234126265954232572132846819620400645")


def _interpolate(function: Callable[[Decimal], Decimal], low: float, high: float, degree: int) -> list[float]:
    """The polynomial that equals `function` at the Chebyshev nodes of an interval, which is close to the best."""
    angles = [math.pi * (k + 0.5) / (degree + 1) for k in range(degree + 1)]
    with decimal.localcontext(decimal.Context(prec=50)):
        # Rounded, the nodes do not depend on the last bit of a cosine.
        nodes = [Decimal(f"{(high + low + (high - low) * math.cos(angle)) / 2:.5f}") for angle in angles]
        # Newton's divided differences, and then his form multiplied out.
        differences = [function(node) for node in nodes]
        for order in range(1, degree + 1):
            for k in range(degree, order - 1, -1):
                differences[k] = (differences[k] - differences[k - 1]) / (nodes[k] - nodes[k - order])
        terms: list = []
        for node, difference in zip(nodes[::-1], differences[::-1], strict=True):
            terms = [lower - node * term for lower, term in zip([difference, *terms], [*terms, 0], strict=True)]
    return [float(term) for term in terms]


@functools.cache
def exp_series(bits: int) -> list[float]:
    """(exp(r) - 1 - r) / r² as a polynomial, for |r| ≤ ln 2 / 2."""
    if bits == 64:
        return [1 / math.factorial(k + 2) for k in range(12)]
    return _interpolate(lambda r: (r.exp() - 1 - r) / r**2 if r else Decimal("0.5"), -0.35, 0.35, 4)


def _scaled_erfc(x: Decimal) -> Decimal:
    """erfc(x) * exp(x²) for x > -1, to over 30 digits: by a power series, or from 3 on by a continued fraction."""
    root_of_pi, value = (2 * HALF_PI).sqrt(), x
    if x < 3:
        for k in range(100, 0, -1):
            value = x + value * 2 * x * x / (2 * k + 1)
        return (x * x).exp() - 2 * value / root_of_pi
    for k in range(150, 0, -1):
        value = x + k / (2 * value)
    return 1 / (value * root_of_pi)


@functools.cache
def scaled_erfc_series(limit: int, degree: int) -> list[float]:
    """erfc(x) * exp(x²) * (x + 3) as a polynomial in (x - 3) / (x + 3), for x from 0 to `limit`."""

    def scaled(t: Decimal) -> Decimal:
        x = 3 * (1 + t) / (1 - t)
        return _scaled_erfc(x) * (x + 3)

    return _interpolate(scaled, -1, (limit - 3) / (limit + 3), degree)


@functools.cache
def erfc_pieces(count: int, width: float, degree: int) -> list[list[float]]:
    """For each power of r, its coefficient in each of the polynomials erfc(n * width + r), with |r| ≤ width / 2."""

    def near(centre: Decimal, r: Decimal) -> Decimal:
        return _scaled_erfc(centre + r) * (-((centre + r) ** 2)).exp()

    centres = [Decimal(n * width) for n in range(count)]
    pieces = [_interpolate(functools.partial(near, centre), -width / 2, width / 2, degree) for centre in centres]
    return [list(terms) for terms in zip(*pieces, strict=True)]


@functools.cache
def bernoulli_numbers(count: int) -> list[Fraction]:
    """B₂, B₄ and so on, which make the asymptotic series of log Γ and its derivatives."""
    numbers = [Fraction(1)]
    for n in range(1, 2 * count + 1):
        numbers.append(-sum((math.comb(n + 1, k) * b for k, b in enumerate(numbers)), Fraction(0)) / (n + 1))
    return numbers[2::2]


def _log_gamma(x: Decimal) -> Decimal:
    """log Γ(x) for x > 0, to over 30 digits: by Stirling's series at x + 40."""
    far, numbers = x + 40, enumerate(bernoulli_numbers(14), 1)
    rest = sum(b.numerator / far ** (2 * k - 1) / (b.denominator * 2 * k * (2 * k - 1)) for k, b in numbers)
    steps = math.prod([x + k for k in range(1, 40)], start=x)
    return (far - Decimal("0.5")) * far.ln() - far + (4 * HALF_PI).ln() / 2 + rest - steps.ln()


@functools.cache
def log_gamma_series(degree: int) -> list[float]:
    """log Γ(2 + r) / r as a polynomial, for |r| ≤ 1/2. The degree is odd, so that no node is at 0."""
    return _interpolate(lambda r: _log_gamma(2 + r) / r, -0.5, 0.5, degree)


@functools.cache
def digamma_series(degree: int) -> list[float]:
    """ψ(x) * x / (x - DIGAMMA_ROOT) as a polynomial in x - 3/2, for x from 1 to 2."""

    def scaled(r: Decimal) -> Decimal:
        x, step = r + Decimal("1.5"), Decimal("1e-14")
        return (_log_gamma(x + step) - _log_gamma(x - step)) / (2 * step) * x / (x - DIGAMMA_ROOT)

    return _interpolate(scaled, -0.5, 0.5, degree)

"""Orthogonal polynomials, each from its recurrence. A degree may be a tensor, and one below 0 gives 0."""

from collections.abc import Callable
from typing import Any

from autodiff.core import Operand, Tensor
from autodiff.ops.declare import function, in_fallback
from autodiff.ops.elementwise import promoted
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.tensors.creation import ones_like


def _declare(name: str, meaning: str, first: Callable, step: Callable, shifted: bool = False) -> Callable[..., Tensor]:
    """`first(x)` has degree 1, and `step(x, k, p, q)` gives degree k + 1 from p and q, of degrees k and k - 1."""

    def polynomial(input: Tensor, n: Operand) -> Tensor:
        points, degrees = promoted([input, n], to_float=True)
        x, degrees = 2 * in_fallback(points) - 1 if shifted else in_fallback(points), degrees.detach().trunc()
        highest = n if isinstance(n, int) else degrees._innermost()._values(name).max(initial=0)
        before, current = ones_like(x), first(x)
        result = where(degrees == 1, current, where(degrees == 0, before, 0))
        for k in range(1, int(highest)):
            before, current = current, step(x, k, current, before)
            result = where(degrees == k + 1, current, result)
        return result.to(points.dtype)

    polynomial.__name__ = polynomial.__qualname__ = name
    polynomial.__doc__ = f"{meaning} of degree `n`, at {'2 · input - 1' if shifted else '`input`'}. The two broadcast."
    return function(polynomial)


def _chebyshev(letter: str, kind: str, first: Callable[[Any], Any]) -> list[Callable[..., Tensor]]:
    name, meaning = f"chebyshev_polynomial_{letter}", f"Chebyshev's polynomial of the {kind} kind"
    return [
        _declare(prefix + name, meaning, first, lambda x, k, p, q: 2 * x * p - q, bool(prefix))
        for prefix in ("", "shifted_")
    ]


chebyshev_polynomial_t, shifted_chebyshev_polynomial_t = _chebyshev("t", "first", lambda x: x)
chebyshev_polynomial_u, shifted_chebyshev_polynomial_u = _chebyshev("u", "second", lambda x: 2 * x)
chebyshev_polynomial_v, shifted_chebyshev_polynomial_v = _chebyshev("v", "third", lambda x: 2 * x - 1)
chebyshev_polynomial_w, shifted_chebyshev_polynomial_w = _chebyshev("w", "fourth", lambda x: 2 * x + 1)
hermite_polynomial_h = _declare(
    "hermite_polynomial_h",
    "The physicists' Hermite polynomial",
    lambda x: 2 * x,
    lambda x, k, p, q: 2 * (x * p - k * q),
)
hermite_polynomial_he = _declare(
    "hermite_polynomial_he", "The probabilists' Hermite polynomial", lambda x: x, lambda x, k, p, q: x * p - k * q
)
laguerre_polynomial_l = _declare(
    "laguerre_polynomial_l",
    "Laguerre's polynomial",
    lambda x: 1 - x,
    lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
)
legendre_polynomial_p = _declare(
    "legendre_polynomial_p",
    "Legendre's polynomial",
    lambda x: x,
    lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
)

"""Bessel and Airy functions, and Hurwitz's zeta. Those that are also methods are in `ops/pointwise`."""

import math
from collections.abc import Callable

import numpy as np

from autodiff.core import Operand, Tensor, primitive
from autodiff.ops.declare import export, function, in_fallback, store
from autodiff.ops.elementwise import promoted
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.special_functions import i0, i1, sinc
from autodiff.ops.pointwise.transcendental import from_scipy
from autodiff.ops.tensors.conversion import as_inexact


def _cylinder_slope(g: Tensor, x: Tensor, out: Tensor, kind: str, order: int, scaled: bool) -> Tensor:
    """Each derivative is a mix of the neighbouring orders."""
    above = _cylinder(x, kind=kind, order=order + 1, scaled=scaled)
    slope = -above
    if order:
        below = _cylinder(x, kind=kind, order=order - 1, scaled=scaled)
        slope = ((-below if kind == "k" else below) - above) / 2
    return g * (slope + out if scaled else slope)


@primitive(x=_cylinder_slope, batching="broadcast")
def _cylinder(x: np.ndarray, *, kind: str, order: int, scaled: bool) -> np.ndarray:
    """Bessel's J, Y or K, as `kind` names it in lower case; times exp(x) if `scaled`."""
    suffix = "e" if scaled else ""
    return from_scipy(f"{kind}{order}{suffix}", x) if order < 2 else from_scipy(f"{kind}v{suffix}", order, x)


def _declare(name: str, kind: str, order: int, meaning: str, scaled: bool = False) -> Callable[..., Tensor]:
    def bessel(input: Tensor) -> Tensor:
        return _cylinder(as_inexact(input), kind=kind, order=order, scaled=scaled)

    bessel.__name__ = bessel.__qualname__ = name
    bessel.__doc__ = f"{meaning}, of order {order}."
    return function(bessel, accumulates=True)


bessel_j0, bessel_j1 = (_declare(f"bessel_j{n}", "j", n, "The Bessel function of the first kind") for n in (0, 1))
bessel_y0, bessel_y1 = (_declare(f"bessel_y{n}", "y", n, "The Bessel function of the second kind") for n in (0, 1))
_MODIFIED = "modified Bessel function of the second kind"
modified_bessel_k0, modified_bessel_k1 = (_declare(f"modified_bessel_k{n}", "k", n, f"The {_MODIFIED}") for n in (0, 1))
scaled_modified_bessel_k0, scaled_modified_bessel_k1 = (
    _declare(f"scaled_modified_bessel_k{n}", "k", n, f"exp(input) times the {_MODIFIED}", True) for n in (0, 1)
)


@function
def modified_bessel_i0(input: Tensor) -> Tensor:
    """Another name of `i0`."""
    return i0(input)


@function
def modified_bessel_i1(input: Tensor) -> Tensor:
    """Another name of `i1`."""
    return i1(input)


@function(accumulates=True)
def spherical_bessel_j0(input: Tensor) -> Tensor:
    """sin(input) / input, with its limits at 0 and at infinity."""
    return where(input.isinf(), 0, sinc(input / math.pi))


@primitive(
    x=lambda g, x, derivative: g * (x * _airy(x, derivative=False) if derivative else _airy(x, derivative=True)),
    batching="broadcast",
)
def _airy(x: np.ndarray, *, derivative: bool) -> np.ndarray:
    from scipy import special

    return special.airy(x)[derivative].astype(x.dtype)


@function(accumulates=True)
def airy_ai(input: Tensor) -> Tensor:
    """The Airy function Ai: the solution of y'' = x y that decays as x grows."""
    return _airy(as_inexact(input), derivative=False)


@primitive(q=lambda g, x, q: -g * x * _zeta(x + 1, q), batching="broadcast")
def _zeta(x: np.ndarray, q: np.ndarray) -> np.ndarray:
    return from_scipy("zeta", x, q)


@export
def zeta(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """Hurwitz's zeta function: the sum of (k + other)^-input over k = 0, 1, ... Only `other` has a gradient."""
    x, q = promoted([input, other], to_float=True)
    result = _zeta(in_fallback(x), in_fallback(q)).to(x.dtype)
    return result if out is None else store(out, result, "zeta")

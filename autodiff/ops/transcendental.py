"""Elementwise functions beyond arithmetic."""

import math
from typing import Any

import numpy as np

from autodiff.core.elementwise import elementwise
from autodiff.ops.arithmetic import exp
from autodiff.ops.declare import in_place, method

__all__ = ["cos", "erf", "expm1", "log1p", "sigmoid", "sin", "tanh"]


@in_place
@method
@elementwise(x=lambda g, x: g * exp(x), atom=True)
def expm1(x: Any) -> Any:
    """exp(x) - 1, accurate near 0."""
    return np.expm1(x)


@in_place
@method
@elementwise(x=lambda g, x: g / (1 + x), atom=True)
def log1p(x: Any) -> Any:
    """log(1 + x), accurate near 0."""
    return np.log1p(x)


@in_place
@method
@elementwise(x=lambda g, x: g * cos(x), atom=True)
def sin(x: Any) -> Any:
    """The sine of each element."""
    return np.sin(x)


@in_place
@method
@elementwise(x=lambda g, x: -g * sin(x), atom=True)
def cos(x: Any) -> Any:
    """The cosine of each element."""
    return np.cos(x)


@in_place
@method
@elementwise(x=lambda g, out: g * (1 - out * out), atom=True)
def tanh(x: Any) -> Any:
    """The hyperbolic tangent of each element."""
    return np.tanh(x)


@in_place
@method
@elementwise(x=lambda g, out: g * out * (1 - out), atom=True)
def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x)), accurate for either sign."""
    numerator = np.exp(np.minimum(x, 0))
    return numerator / (numerator + np.exp(np.minimum(-x, 0)))


@in_place
@method
@elementwise(x=lambda g, x: g * (2 / math.sqrt(math.pi)) * exp(-x * x), atom=True)
def erf(x: Any) -> Any:
    """The error function of each element."""
    from scipy import special

    return special.erf(x)

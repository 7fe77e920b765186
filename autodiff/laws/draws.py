"""Draws whose law depends on tensors, as ops that `compile` replays and `vmap` maps.

The generator gives only a key. NumPy's samplers then make the draws, as a function of that key and the parameters.
"""

import threading
from collections.abc import Callable

import numpy as np

from autodiff import dtypes
from autodiff.core import Primitive, Tensor, primitive
from autodiff.ops.declare import in_fallback
from autodiff.ops.pointwise.incomplete import gamma_quantile_slope
from autodiff.random import rand, randn

Shape = tuple[int, ...]


def normals(shape: Shape, like: Tensor) -> Tensor:
    """Standard normal draws, in the dtype and on the device of `like`."""
    return randn(shape, dtype=like.dtype, device=like.device)


def uniforms(shape: Shape, like: Tensor) -> Tensor:
    """Uniform draws from (0, 1). Without 0, they have finite logarithms and quantiles."""
    return rand(shape, dtype=like.dtype, device=like.device).clamp(min=float(dtypes.float_info(like.dtype).eps) / 4)


def exponentials(shape: Shape, like: Tensor) -> Tensor:
    """Exponential draws of mean 1, all above 0."""
    return above_zero(like.new_empty(shape).exponential_())


def above_zero(x: Tensor) -> Tensor:
    """Draws that may have underflowed, kept inside a support that excludes 0."""
    return x.clamp(min=float(dtypes.float_info(x.dtype).tiny))


def inside_unit_interval(x: Tensor) -> Tensor:
    """Draws that may have rounded to 0 or 1, kept between the two."""
    info = dtypes.float_info(x.dtype)
    return x.clamp(float(info.tiny), 1 - float(info.eps) / 2)


class _Spare(threading.local):
    """Setting a generator's state costs a tenth as much as seeding one, so each thread keeps one."""

    def __init__(self) -> None:
        self.rng = np.random.Generator(np.random.SFC64(0))

    def started_from(self, key: np.ndarray) -> np.random.Generator:
        """It, seeded with the bits of four floats, and stirred as SFC64's own seeding does."""
        words = {"state": np.ascontiguousarray(key).view(np.uint64)}
        self.rng.bit_generator.state = {"bit_generator": "SFC64", "state": words, "has_uint32": 0, "uinteger": 0}
        self.rng.bit_generator.random_raw(12)
        return self.rng


_spare = _Spare()


def _keyed(op: Primitive, shape: Shape, *parameters: Tensor, **options: Callable) -> Tensor:
    like = parameters[0]
    if like.is_meta:
        return like.expand(shape).clone()
    key = rand(4, dtype=dtypes.float64, device="cpu")
    wide = [in_fallback(x.cpu() if x.is_cuda else x) for x in parameters]
    values = op(key, *[x if x.shape == shape else x.expand(shape) for x in wide], **options)
    return values.to(like.device) if like.is_cuda else values


@primitive()
def _sampled(key: np.ndarray, *parameters: np.ndarray, sampler: Callable) -> np.ndarray:
    return np.asarray(sampler(_spare.started_from(key), *parameters), parameters[0].dtype, order="C")


def sampled(sampler: Callable, shape: Shape, *parameters: Tensor) -> Tensor:
    """`sampler(numpy_generator, *arrays)` for parameters expanded to `shape`, in their dtype and with no gradient."""
    return _keyed(_sampled, shape, *[x.detach() for x in parameters], sampler=sampler).to(parameters[0].dtype)


@primitive(a=lambda g, a, out: g * gamma_quantile_slope(a, out))
def _log_gammas(key: np.ndarray, a: np.ndarray) -> np.ndarray:
    rng, is_small = _spare.started_from(key), a < 1
    # A draw for a + 1, times a uniform one to the power 1 / a, is a draw for a. Its logarithm cannot underflow.
    logs = np.asarray(np.log(rng.standard_gamma(a + is_small)), order="C")
    if is_small.any():
        logs -= is_small * rng.standard_exponential(a.shape) / a
    return logs.astype(a.dtype, copy=False)


def log_gammas(shape: Shape, a: Tensor) -> Tensor:
    """The logarithms of gamma draws of shape parameter `a` and scale 1, in float32 at least.

    As a function of `a`, each draw keeps its quantile, so it has derivatives of every order.
    """
    return _keyed(_log_gammas, shape, a)


def gammas(shape: Shape, a: Tensor) -> Tensor:
    """Differentiable gamma draws of shape parameter `a` and scale 1."""
    return above_zero(log_gammas(shape, a).exp().to(a.dtype))

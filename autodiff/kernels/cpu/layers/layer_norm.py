"""Layer and RMS normalisation. Each row is read from memory once, and then again from the cache."""

import math

from autodiff.dtypes import FALLBACK
from autodiff.kernels.cpu.layers.moments import row_moments
from autodiff.kernels.cpu.layers.normalization import parameter, parameter_gradients, zeroed
from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.loops.reductions import FLOAT64, add_sum
from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, planner, share
from autodiff.kernels.cpu.simd import lanes, lanes_of, load, load_like, prefetch_ahead, splat, store, total, widen
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of


@kernel
def normalize_rows(part: int, parts: int, given: tuple, results: tuple, m: int, n: int, eps: float, rms: bool) -> None:
    """From (x, weight, bias), write (y, mean, variance) for `m` rows of `n`."""
    (x, weight, bias), (y, means, variances), step = given, results, lanes(given[0])
    first, stop = share(m, part, parts)
    for i in range(first, stop):
        row = x + i * n
        mean, variance = row_moments(row, n, not rms)
        means[i], variances[i] = mean, variance
        rounded, scale = means[i], 1 / math.sqrt(variance + eps)
        for j in range(0, n, step):
            prefetch_ahead(row + j)
            prefetch_ahead(y + i * n + j)
            unit = (load(row + j, n - j) - rounded) * scale + (rounded - mean) * scale
            store(y + i * n + j, unit * load(weight + j, n - j) + load(bias + j, n - j), n - j)


@kernel
def differentiate_rows(
    part: int, parts: int, given: tuple, dx: Pointer, sums: tuple, sizes: tuple, eps: float, rms: bool
) -> None:
    """From (g, x, weight, mean, variance), write dx if present, and a padded row of each of (dweight, dbias)."""
    (g, x, weight, means, variances), (m, n, padded), step = given, sizes, lanes(dx)
    dweight, dbias = sums[0] + part * padded, sums[1] + part * padded
    for j in range(padded):
        dweight[j] = dbias[j] = 0
    first, stop = share(m, part, parts)
    for i in range(first, stop):
        mean, scale = means[i], 1 / math.sqrt(variances[i] + eps)
        plain, products = splat(x, 0), splat(x, 0)
        for j in range(0, n, step):
            prefetch_ahead(g + i * n + j)
            prefetch_ahead(x + i * n + j)
            gradient, gain = load(g + i * n + j, n - j), load(weight + j, n - j)
            product = gradient * (load(x + i * n + j, n - j) - mean) * scale
            plain, products = plain + gradient * gain, products + product * gain
            store(dweight + j, load_like(dweight + j, x) + widen(product))
            store(dbias + j, load_like(dbias + j, x) + widen(gradient))
        slope, offset = total(products) * scale * (1 / n), 0.0 if rms else total(plain) * (1 / n)
        for j in range(0, n if address_of(dx) else 0, step):
            prefetch_ahead(dx + i * n + j)
            weighted = load(g + i * n + j, n - j) * load(weight + j, n - j)
            store(dx + i * n + j, (weighted - offset - (load(x + i * n + j, n - j) - mean) * slope) * scale, n - j)


@planner
def layer_norm(plan: Plan, x: Buffer, weight: Buffer | None, bias: Buffer | None, *, eps: float, rms: bool) -> tuple:
    """(y, mean, biased variance) over the last axis of (*, D). With `rms`, the mean is taken to be 0."""
    results = plan.output(x.shape, x.dtype), *(plan.output(x.shape[:-1], FALLBACK[x.dtype]) for _ in range(2))
    if not x.size:
        return zeroed(plan, *results)
    m, n = x.size // x.shape[-1], x.shape[-1]
    given = dense(plan, x), parameter(plan, weight, 1, n, x.dtype), parameter(plan, bias, 0, n, x.dtype)
    plan.launch(normalize_rows, plan.parts(2 * x.size, most=m), given, results, m, n, float(eps), rms)
    return results


@planner
def layer_norm_backward(
    plan: Plan, g: Buffer, x: Buffer, weight: Buffer | None, *moments: Buffer, eps: float, rms: bool, needs: tuple
) -> tuple:
    """The gradients of `layer_norm`'s y for x, weight and bias, given its two moments; None where `needs` is false."""
    dx = plan.output(x.shape, x.dtype) if needs[0] else None
    gradients = parameter_gradients(plan, x, weight, x.shape[-1], needs[1:])
    if not x.size:
        return zeroed(plan, dx, *gradients)
    m, n, step = x.size // x.shape[-1], x.shape[-1], lanes_of(x.dtype)
    parts, padded = plan.parts(2 * x.size, most=m), -(-n // step) * step
    given = tuple(dense(plan, item) for item in (g, x, parameter(plan, weight, 1, n, x.dtype), *moments))
    sums = tuple(plan.scratch((parts, padded), FLOAT64) for _ in gradients)
    plan.launch(differentiate_rows, parts, given, dx or Buffer.absent(x.dtype), sums, (m, n, padded), float(eps), rms)
    for gradient, by_part in zip(gradients, sums, strict=True):
        if gradient:
            add_sum(plan, gradient, by_part.view((parts, n), (padded, 1)))
    return dx, *gradients

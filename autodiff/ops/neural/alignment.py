"""The loss of connectionist temporal classification, once each state's chances have been gathered.

A path through the S states stays, moves on, or skips one. It starts in one of the first two, and ends in `lasts` or the
state before.
"""

import math

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Array, Tensor, primitive
from autodiff.ops.declare import one_pass
from autodiff.ops.pointwise.arithmetic import exp
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.joining import cat, stack
from autodiff.ops.tensors.creation import arange


def _step_by_step(emitted: Tensor, may_skip: Tensor, durations: Tensor, lasts: Tensor) -> tuple[Tensor]:
    positions = arange(emitted.shape[2], device=emitted.device)
    # The log chance of being in each state.
    paths = emitted.new_zeros(emitted.shape[1:]).masked_fill(positions > 0, -math.inf)
    outside = emitted.new_full((len(paths), 2), -math.inf)
    for step, chances in enumerate(emitted.unbind()):
        shifted = cat([outside, paths], 1)
        arriving = stack([paths, shifted[:, 1:-1], where(may_skip, shifted[:, :-2], -math.inf)]).logsumexp(0)
        paths = where(step < durations[:, None], arriving + chances, paths)
    to_end = lasts[:, None] - positions
    return (-where((to_end == 0) | (to_end == 1), paths, -math.inf).logsumexp(1),)


_share_of_paths = one_pass(lambda g, log_share, counts: where(counts, -g * exp(log_share), 0))


def _gradients(g: tuple, durations: Array, lasts: Array, residuals: tuple) -> tuple:
    """A state's slope at a step is minus the share of the paths that pass through it then."""
    emitted, tolls, earlier, totals = residuals
    later = kernels.path_sums(emitted, np.roll(tolls, -2, 1), durations, lasts, reverse=True)
    counts = (np.arange(len(emitted))[:, None] < durations) & (totals != -math.inf)
    log_shares = earlier[:-1] + emitted + later[:-1] - totals[:, None]
    return _share_of_paths(g[0].astype(emitted.dtype)[:, None], log_shares, counts[..., None]), None, None, None


@primitive(composite=_step_by_step, first_order=_gradients, outputs=1, cpu_only=True)
def alignment_loss(emitted: Array, may_skip: Array, durations: Array, lasts: Array) -> tuple:
    """-log of the chance (N,) of all paths, given the log chances (T, N, S) of what each state emits."""
    # In float32, sums over hundreds of steps would leave the gradient only four digits.
    wide, tolls = kernels.copy(emitted, dtypes.float64, range(3)), np.where(may_skip, 0, -math.inf)
    sums = kernels.path_sums(wide, tolls, durations, np.zeros_like(lasts), reverse=False)
    totals = sums[-1, np.arange(len(lasts)), lasts]
    return (-totals).astype(emitted.dtype), wide, tolls, sums, totals

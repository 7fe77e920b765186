"""The fully connected CRF of Krähenbühl and Koltun (2011), on the permutohedral lattice of Adams et al. (2010)."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

import autodiff as ad
from autodiff import Tensor

from .. import functional as F
from ..module import Module

__all__ = ["DenseCRF"]
# From values (pixels, C) to their sums over all pixels, weighted by a kernel of any scale.
Filter = Callable[[Tensor], Tensor]


def _enclosing_simplices(features: Tensor) -> tuple[Tensor, Tensor]:
    """For points (P, d): the d + 1 lattice points around each (P, d + 1, d), and its weights (P, d + 1) on them."""
    corners = features.shape[1] + 1
    # The lattice lies in the plane of d + 1 coordinates that sum to 0. This scale makes its blur a unit Gaussian.
    row, column = np.ogrid[:corners, 1:corners]
    basis = ((row < column) - column * (row == column)) / np.sqrt(column * (column + 1))
    points = features @ features.new_tensor(basis.T * math.sqrt(2 / 3))
    base = points.round().long()
    rank = (base - points).argsort(1).argsort(1) + base.sum(1, True)
    # Rounding may leave the plane: step back along the axes that were rounded furthest.
    base, rank = base - rank // corners, rank % corners
    offsets = (points - base).sort(1).values
    weights = offsets - ad.cat([offsets[:, -1:] - 1, offsets[:, :-1]], 1)
    corner = ad.arange(corners, device=features.device)[:, None]
    return corners * (base[:, None, :-1] - (rank[:, None, :-1] + corner >= corners).long()) + corner, weights


def _lattice_filter(features: Tensor, dtype: np.dtype) -> Filter:
    """A unit Gaussian over features (P, d), approximately: spread onto the lattice, blur along each axis, read back."""
    vertices, weights = _enclosing_simplices(features)
    _, corners, dimensions = vertices.shape
    # One number for each lattice point, with room for its neighbours.
    vertices = vertices - (vertices.amin((0, 1)) - corners)
    extents = (vertices.amax((0, 1)) + corners + 1).tolist()
    if math.prod(extents) > np.iinfo(np.int64).max:
        raise ValueError("DenseCRF: the colours or positions span too many deviations; colours should lie in [0, 1]")
    place_values = vertices.new_tensor([math.prod(extents[:i]) for i in range(dimensions)])
    codes, which = (vertices * place_values).sum(2).unique(return_inverse=True)
    steps = (vertices.new_tensor(corners * np.eye(corners, dimensions) - 1) * place_values).sum(1, True)
    # Along each axis, each point's two neighbours. One more point, which holds zeros, stands for those that are absent.
    wanted = ad.stack([codes + steps, codes - steps], 1)
    nearest = ad.searchsorted(codes, wanted).clamp(max=len(codes) - 1)
    neighbours = F.pad(ad.where(codes[nearest] == wanted, nearest + 1, 0), (1, 0))
    taps = list(zip((which.T + 1).contiguous(), weights.T.to(dtype).contiguous()[..., None], strict=True))

    def run(values: Tensor) -> Tensor:
        lattice = values.new_zeros(len(codes) + 1, values.shape[1])
        for places, shares in taps:
            lattice.index_add_(0, places, shares * values)
        for onward, back in neighbours:
            lattice = lattice + 0.5 * (lattice[onward] + lattice[back])
        return reduce(operator.add, [shares * lattice[places] for places, shares in taps])

    return run


def _grid_filter(size: tuple[int, ...], deviation: float, values: Tensor) -> Tensor:
    radius, channels = int(4 * deviation + 0.5), values.shape[1]
    bell = values.new_tensor(np.exp(-0.5 * (np.arange(-radius, radius + 1) / deviation) ** 2)).repeat(channels, 1, 1, 1)
    across = F.conv2d(values.T.reshape(1, channels, *size), bell, padding=(0, radius), groups=channels)
    return F.conv2d(across, bell.mT, padding=(radius, 0), groups=channels).reshape(channels, -1).T


class DenseCRF(Module):
    """Sharpens scores (N, C, H, W) along the edges of their images (N, channels, H, W), into log-probabilities.

    Mean-field steps draw each pixel to the classes of the others, through two Gaussian kernels, each normalised
    symmetrically: appearance, over position (in pixels) and colour (for images in [0, 1]); and smoothness, over
    position. Time and memory are about linear in the pixels. It is for prediction, and has no gradient.
    """

    def __init__(
        self,
        iterations: int = 10,
        appearance_weight: float = 4.0,
        position_std: float = 67.0,
        colour_std: float = 0.02,
        smoothness_weight: float = 3.0,
        smoothness_std: float = 1.0,
    ) -> None:
        deviations = position_std, colour_std, smoothness_std
        if iterations < 0 or not all(deviation > 0 for deviation in deviations):
            raise ValueError(f"DenseCRF: needs iterations ≥ 0 and deviations above 0, got {iterations}, {deviations}")
        self.iterations = iterations
        self.appearance_weight = appearance_weight
        self.smoothness_weight = smoothness_weight
        self.position_std, self.colour_std, self.smoothness_std = deviations

    def forward(self, scores: Tensor, images: Tensor) -> Tensor:
        scores, images = ad.as_tensor(scores), ad.as_tensor(images)
        if scores.ndim != 4 or scores.shape[:1] + scores.shape[2:] != images.shape[:1] + images.shape[2:]:
            raise ValueError(f"DenseCRF: needs scores and images (N, *, H, W), got {scores.shape} and {images.shape}")
        if scores.requires_grad and ad.is_grad_enabled():
            raise RuntimeError("DenseCRF: has no gradient; call it under ad.no_grad(), or detach the scores")
        if not images.is_floating_point() or not images.isfinite().all():
            raise ValueError(f"DenseCRF: the images must be finite floats, in about [0, 1], got {images.dtype}")
        if not scores.numel():
            return scores.clone()
        with ad.autocast("cpu", enabled=False):
            refined = [*map(self._refine, scores.detach().cpu(), images.detach().cpu())]
        return ad.stack(refined).to(scores).log_softmax(1)

    def _refine(self, scores: Tensor, image: Tensor) -> Tensor:
        size, dtype = image.shape[1:], ad.promote_types(scores.dtype, ad.float32)
        positions = ad.stack(ad.meshgrid([ad.arange(n, dtype=ad.float64, device=image.device) for n in size]))
        features = ad.cat([positions / self.position_std, image.double() / self.colour_std])
        kernels: list[tuple[float, Filter]] = [
            (self.appearance_weight, _lattice_filter(features.flatten(1).T, dtype)),
            (self.smoothness_weight, partial(_grid_filter, size, self.smoothness_std)),
        ]
        unary = beliefs = scores.flatten(1).T.to(dtype).contiguous()
        scales = [blur(ad.ones_like(unary[:, :1])).rsqrt() for _, blur in kernels]
        for _ in range(self.iterations):
            chances, beliefs = beliefs.softmax(1), unary
            for (weight, blur), scale in zip(kernels, scales, strict=True):
                beliefs = beliefs + weight * scale * blur(scale * chances)
        return beliefs.T.reshape(scores.shape)

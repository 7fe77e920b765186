"""The fully connected CRF of Krähenbühl and Koltun (2011), on the permutohedral lattice of Adams et al. (2010)."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

import autodiff as ad
from autodiff import Tensor

from ..module import Module

__all__ = ["DenseCRF"]
# From values (pixels, C) to their sums over all pixels, weighted by a kernel of any scale.
Filter = Callable[[np.ndarray], np.ndarray]


def _enclosing_simplices(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For points (P, d): the d + 1 lattice points around each (P, d + 1, d), and its weights (P, d + 1) on them."""
    corners = features.shape[1] + 1
    # The lattice lies in the plane of d + 1 coordinates that sum to 0. This scale makes its blur a unit Gaussian.
    row, column = np.ogrid[:corners, 1:corners]
    basis = ((row < column) - column * (row == column)) / np.sqrt(column * (column + 1))
    points = features @ basis.T * math.sqrt(2 / 3)
    base = np.rint(points).astype(np.int64)
    rank = np.argsort(np.argsort(base - points, 1), 1) + base.sum(1, keepdims=True)
    # Rounding may leave the plane: step back along the axes that were rounded furthest.
    steps, rank = np.divmod(rank, corners)
    base -= steps
    offsets = np.sort(points - base, 1)
    weights = np.diff(offsets, prepend=offsets[:, -1:] - 1)
    corner = np.arange(corners)[:, None]
    return corners * (base[:, None, :-1] - (rank[:, None, :-1] + corner >= corners)) + corner, weights


def _lattice_filter(features: np.ndarray) -> Filter:
    """A unit Gaussian over features (P, d), approximately: spread onto the lattice, blur along each axis, read back."""
    from scipy import sparse

    vertices, weights = _enclosing_simplices(features)
    count, corners, dimensions = vertices.shape
    # One number for each lattice point, with room for its neighbours.
    vertices -= vertices.min((0, 1)) - corners
    extents = (vertices.max((0, 1)) + corners + 1).tolist()
    if math.prod(extents) > np.iinfo(np.int64).max:
        raise ValueError("DenseCRF: the colours or positions span too many deviations; colours should lie in [0, 1]")
    place_values = np.cumprod([1, *extents[:-1]])
    codes, which = np.unique((vertices @ place_values).ravel(), return_inverse=True)
    read = sparse.csr_array((weights.ravel().astype(np.float32), which, np.arange(count + 1) * corners))
    blurs = []
    for step in (corners * np.eye(corners, dimensions, dtype=np.int64) - 1) @ place_values:
        _, here, there = np.intersect1d(codes + step, codes, assume_unique=True, return_indices=True)
        onward = sparse.csr_array((np.full(len(here), 0.5, np.float32), (here, there)), shape=(len(codes),) * 2)
        blurs.append(onward + onward.T)

    def run(values: np.ndarray) -> np.ndarray:
        values = read.T @ values
        for blur in blurs:
            values += blur @ values
        return read @ values

    return run


def _grid_filter(size: tuple[int, ...], deviation: float, values: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    blurred = ndimage.gaussian_filter(values.reshape(*size, -1), (deviation, deviation, 0), mode="constant")
    return blurred.reshape(values.shape)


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
        refined = np.stack(list(map(self._refine, scores.cpu().numpy(), images.cpu().numpy())))
        return scores.new_tensor(refined).log_softmax(1)

    def _refine(self, scores: np.ndarray, image: np.ndarray) -> np.ndarray:
        from scipy import special

        size = image.shape[1:]
        features = np.concatenate([np.indices(size) / self.position_std, image / self.colour_std])
        kernels: list[tuple[float, Filter]] = [
            (self.appearance_weight, _lattice_filter(features.reshape(len(features), -1).T)),
            (self.smoothness_weight, partial(_grid_filter, size, self.smoothness_std)),
        ]
        unary = beliefs = np.ascontiguousarray(scores.reshape(len(scores), -1).T, np.result_type(scores, np.float32))
        scales = [blur(np.ones_like(unary[:, :1])) ** -0.5 for _, blur in kernels]
        for _ in range(self.iterations):
            chances, beliefs = special.softmax(beliefs, 1), unary.copy()
            for (weight, blur), scale in zip(kernels, scales, strict=True):
                beliefs += weight * scale * blur(scale * chances)
        return beliefs.T.reshape(scores.shape)

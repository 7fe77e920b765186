"""Moving pixels: resizing by stencils, shuffling, and reading images between their pixels."""

import functools
from collections.abc import Sequence

from autodiff import kernels
from autodiff.core import Array, Tensor, primitive
from autodiff.kernels import Shuffle
from autodiff.kernels.stencils import Stencil, tap_weights
from autodiff.ops.index.indexing import gather_rows
from autodiff.ops.neural.channels import batch_as_samples
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.joining import stack
from autodiff.ops.shape.padding import pad
from autodiff.ops.tensors.creation import arange


@primitive(
    x=lambda g, stencils, transposed: resample(g, stencils=stencils, transposed=not transposed),
    on_arrays=True,
    structure="linear",
    batching=lambda batched, *inputs, **options: batch_as_samples(resample, batched, inputs, **options),
)
def resample(x: Array, *, stencils: tuple[Stencil, ...], transposed: bool) -> Array:
    """Apply a stencil, or its transpose, along each spatial axis of (N, C, *size)."""
    return kernels.resample(x, stencils=stencils, transposed=transposed)


@primitive(
    x=lambda g, moves: shuffle(g, moves=moves.inverse()),
    on_arrays=True,
    structure="linear",
    batching=lambda batched, *inputs, moves: batch_as_samples(shuffle, batched, inputs, moves=moves),
)
def shuffle(x: Array, *, moves: Shuffle) -> Array:
    return kernels.shuffle(x, moves=moves)


def _blend_composite(x: Tensor, weights: Tensor, places: Tensor) -> Tensor:
    images = arange(len(x), device=x.device).reshape(len(x), *(1,) * (places.ndim - 1))
    taps = gather_rows(x.movedim(1, -1).flatten(1, -2), images, places)
    return (taps * weights.unsqueeze(-1)).sum(1).movedim(-1, 1)


@primitive(
    first_order=lambda g, x, weights, places: (*kernels.blend_backward(g, x, weights, places), None),
    composite=_blend_composite,
    cpu_only=True,
)
def blend(x: Array, weights: Array, places: Array) -> Array:
    return kernels.blend(x, weights, places)


def apply_padding(place: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "zeros":
        return place
    if padding_mode == "reflection" and size > 1:
        start, span = (0, size - 1) if align_corners else (-0.5, size)
        phase = (place - start) % (2 * span)
        place = start + where(phase < span, phase, 2 * span - phase)
    # Unlike `clamp`, this gives no gradient on the border itself.
    return where(place <= 0, 0, where(place >= size - 1, size - 1, place))


def _axis_taps(place: Tensor, size: int, mode: str, padding_mode: str, align_corners: bool) -> list[tuple]:
    """The (pixel, weight) pairs along one axis. With zeros for padding, pixels count from a frame one pixel wide."""
    inside = functools.partial(apply_padding, size=size, padding_mode=padding_mode, align_corners=align_corners)
    place = place if mode == "bicubic" else inside(place)
    if mode == "nearest":
        # The weight keeps the grid in the graph, with gradient 0.
        taps = [(place.detach().round(), 1 + 0 * place.clamp(0, 1))]
    else:
        below = place.detach().floor()
        taps = [(below + shift, weight) for shift, weight in tap_weights(place - below, mode == "bicubic").items()]
    taps = [(inside(pixel), weight) for pixel, weight in taps] if mode == "bicubic" else taps
    frame = int(padding_mode == "zeros")
    # `fmax` drops NaN, so no grid leads the kernel outside the image.
    return [((pixel + frame).fmax(0).clamp(max=size - 1 + 2 * frame).long(), weight) for pixel, weight in taps]


def sample(x: Tensor, places: Sequence[Tensor], mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    """(N, C, *points) values of x (N, C, *size), given each point's position in pixels: (N, *points) for each axis."""
    sizes = x.shape[2:]
    x = pad(x, (1, 1) * len(sizes)) if padding_mode == "zeros" else x
    taps, *others = (
        _axis_taps(place, size, mode, padding_mode, align_corners) for place, size in zip(places, sizes, strict=True)
    )
    for along, size in zip(others, x.shape[3:], strict=True):
        taps = [(line * size + pixel, share * weight) for line, share in taps for pixel, weight in along]
    pixels, weights = (stack(column, 1) for column in zip(*taps, strict=True))
    return blend(x, weights, pixels)


@primitive(
    first_order=lambda g, x, rows, columns: kernels.read_between_backward(g, x, rows, columns),
    composite=lambda x, rows, columns: sample(x, (rows, columns), "bilinear", "zeros", True),
    cpu_only=True,
)
def read_between(x: Array, rows: Array, columns: Array) -> Array:
    """The common case of `sample`, in one pass."""
    return kernels.read_between(x, rows, columns)

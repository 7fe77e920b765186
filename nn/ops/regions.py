"""Features of a fixed size for each region of a map.

Regions are (K, 5) rows of an image's index and a box, or a list with (K_i, 4) boxes for each image, or (N, S, 4).
`spatial_scale` takes their coordinates to those of the map.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import autodiff as ad
from autodiff.core import Operand, Tensor, as_operand
from autodiff.ops.declare import accumulating, in_fallback, require
from autodiff.ops.neural.regions import best_in_bins, sum_bins
from autodiff.ops.overriding import overridable
from autodiff.ops.tensors.conversion import operands_like

from ..functional.spatial import Size, check_float, per_axis
from .bins import Taps, sampled_taps, whole_taps
from .boxes import box_area, box_sizes

__all__ = ["deform_roi_pool", "ps_roi_align", "ps_roi_pool", "pyramid_roi_align", "roi_align", "roi_pool"]

Regions = Tensor | Sequence[Tensor]


def _checked(name: str, input: Operand, regions: Any, output_size: Size) -> tuple[Tensor, Tensor, Tensor, tuple]:
    """The map, each region's image (K,) and box (K, 4), and the numbers of bins."""
    x, bins = as_operand(input), per_axis(output_size, 2, f"{name}: output_size", 1)
    check_float(x, name)
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ValueError(f"{name}: expected an input of shape (N, C, H, W), got {x.shape}")
    listed = isinstance(regions, list | tuple)
    given = operands_like(x, *regions) if listed else operands_like(x, regions)
    if listed and 0 < len(given) == len(x) and all(boxes.shape[1:] == (4,) for boxes in given):
        counts = ad.tensor([len(boxes) for boxes in given], device=x.device)
        images, boxes = ad.arange(len(x), device=x.device).repeat_interleave(counts), ad.cat(given)
    elif not listed and given[0].ndim == 3 and given[0].shape[::2] == (len(x), 4):
        images, boxes = ad.arange(len(x), device=x.device).repeat_interleave(given[0].shape[1]), given[0].flatten(0, 1)
    elif not listed and given[0].shape[1:] == (5,):
        images, boxes = given[0][:, 0].detach(), given[0][:, 1:]
        known = (images >= 0) & (images < len(x)) & (images == images.floor())
        require(known, images, f"{name}: a region starts with the index of one of the {len(x)} images")
    else:
        raise ValueError(
            f"{name}: expected regions of shape (K, 5) or ({len(x)}, S, 4), or a list of {len(x)} tensors of shape "
            f"(K, 4); got {[boxes.shape for boxes in given] if listed else given[0].shape}"
        )
    require(boxes.isfinite(), boxes, f"{name}: boxes must be finite")
    return x, images.long(), boxes, bins


def _pixels(x: Tensor) -> Tensor:
    """(N, C, ...) as a table with a row for each pixel, which is how a map lies in memory."""
    return x.movedim(1, -1).flatten(0, -2)


def _edges(boxes: Tensor) -> list[tuple[Tensor, Tensor]]:
    """(top, bottom) and (left, right), each (K, 1, 1)."""
    left, top, right, bottom = boxes[:, :, None, None].unbind(1)
    return [(top, bottom), (left, right)]


def _sampled(boxes: Tensor, bins: tuple, sizes: Sequence, samples: int, aligned: bool) -> list[Taps]:
    return [
        sampled_taps(start - 0.5, end - start, count, size, samples)
        if aligned
        else sampled_taps(start, (end - start).clamp(min=1), count, size, samples)
        for (start, end), count, size in zip(_edges(boxes), bins, sizes, strict=True)
    ]


def _whole(boxes: Tensor, bins: tuple, sizes: Sequence[int], extra: int) -> list[Taps]:
    """Boxes are rounded, with halves away from zero, and take `extra` more pixels."""
    rounded = (boxes.detach() + boxes.detach().sign() / 2).trunc()
    return [
        whole_taps(start, (end - start + extra).clamp(min=1), count, size)
        for (start, end), count, size in zip(_edges(rounded), bins, sizes, strict=True)
    ]


def _summed(
    table: Tensor, taps: list[Taps], origins: Tensor, width: Tensor | int, column_origins: Tensor | int = 0
) -> Tensor:
    """(K, C, *bins) from maps of some `width` that start at `origins` in a table of pixels."""
    down, across = taps
    places = down.in_table(origins, width), across.in_table(column_origins, 1)
    return sum_bins(table, down.weights, across.weights, *places).movedim(-1, 1)


def _origins(x: Tensor, images: Tensor) -> Tensor:
    return images[:, None, None] * (x.shape[2] * x.shape[3])


def align_regions(
    maps: Sequence[Tensor],
    scales: Sequence[float],
    level: Tensor | None,
    images: Tensor,
    corners: Tensor,
    bins: tuple,
    samples: int,
    aligned: bool,
) -> Tensor:
    """`roi_align` of boxes (K, 4), each in one of the `images` of the map that `level` (K,) names, or of the first."""
    first = maps[0]
    if level is None:
        taps = _sampled(corners * scales[0], bins, first.shape[2:], samples, aligned)
        return _summed(_pixels(first), taps, _origins(first, images), first.shape[3])
    counts = [x.shape[0] * x.shape[2] * x.shape[3] for x in maps]
    layouts = level.new_tensor([(sum(counts[:i]), *x.shape[2:]) for i, x in enumerate(maps)])
    start, height, width = layouts[level][:, :, None, None].unbind(1)
    scaled, sizes = corners * first.new_tensor(scales)[level, None], operands_like(first, height, width)
    taps = _sampled(scaled, bins, sizes, samples, aligned)
    return _summed(ad.cat([*map(_pixels, maps)]), taps, start + images[:, None, None] * height * width, width)


@accumulating(like="input")
def roi_align(
    input: Tensor,
    boxes: Regions,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """(K, C, *output_size) means of bilinear samples of (N, C, H, W), `sampling_ratio` to a side of each bin.

    By default there is about one sample for each pixel. `aligned` puts the centre of pixel i at i + 0.5 rather than
    at i. The boxes have gradients too.
    """
    x, images, corners, bins = _checked("roi_align", input, boxes, output_size)
    return align_regions([x], [spatial_scale], None, images, corners, bins, sampling_ratio, aligned)


@accumulating(like="input")
def roi_pool(input: Tensor, boxes: Regions, output_size: Size, spatial_scale: float = 1.0) -> Tensor:
    """(K, C, *output_size) maxima of (N, C, H, W) over bins of whole pixels; 0 for a bin outside the map."""
    x, images, corners, bins = _checked("roi_pool", input, boxes, output_size)
    table, (down, across) = _pixels(x), _whole(corners * spatial_scale, bins, x.shape[2:], 1)
    places = best_in_bins(table.detach(), down.in_table(_origins(x, images), x.shape[3]), across.in_table(0, 1))
    values = table.gather(0, places.clamp(min=0).flatten(0, 2)).reshape(places.shape)
    return (values.masked_fill(places[..., :1] < 0, 0)).movedim(-1, 1)


def _position_sensitive(name: str, x: Tensor, images: Tensor, bins: tuple, taps: list[Taps]) -> Tensor:
    (rows, columns), area = bins, x.shape[2] * x.shape[3]
    if x.shape[1] % (rows * columns):
        raise ValueError(f"{name}: the {x.shape[1]} channels must be a multiple of the {rows} x {columns} bins")
    table = _pixels(x.unflatten(1, (x.shape[1] // (rows * columns), rows * columns)))
    row, column = (ad.arange(count, device=x.device)[:, None] for count in bins)
    return _summed(table, taps, (images[:, None, None] * rows + row) * (columns * area), x.shape[3], column * area)


@accumulating(like="input")
def ps_roi_align(
    input: Tensor, boxes: Regions, output_size: Size, spatial_scale: float = 1.0, sampling_ratio: int = -1
) -> Tensor:
    """Aligned `roi_align` of (N, C * h * w, H, W) to (K, C, h, w), in which each bin reads channels of its own."""
    x, images, corners, bins = _checked("ps_roi_align", input, boxes, output_size)
    taps = _sampled(corners * spatial_scale, bins, x.shape[2:], sampling_ratio, True)
    return _position_sensitive("ps_roi_align", x, images, bins, taps)


@accumulating(like="input")
def ps_roi_pool(input: Tensor, boxes: Regions, output_size: Size, spatial_scale: float = 1.0) -> Tensor:
    """(K, C, h, w) means of (N, C * h * w, H, W) over bins of whole pixels, each from channels of its own (R-FCN).

    As in torchvision, the map's last row and column are never read.
    """
    x, images, corners, bins = _checked("ps_roi_pool", input, boxes, output_size)
    taps = _whole(corners * spatial_scale, bins, [size - 1 for size in x.shape[2:]], 0)
    return _position_sensitive("ps_roi_pool", x, images, bins, taps)


@accumulating(like="input")
def deform_roi_pool(
    input: Tensor,
    boxes: Regions,
    offset: Tensor,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    gamma: float = 0.1,
    mask: Tensor | None = None,
) -> Tensor:
    """Aligned `roi_align` to (K, C, h, w), with each bin moved by `gamma` * offset (K, 2, h, w) * its box's size.

    Offsets are (dx, dy) (Dai et al., 2017). A `mask` (K, 1, h, w) scales the bins (version 2).
    """
    name, offset = "deform_roi_pool", as_operand(offset)
    if offset.ndim != 4:
        raise ValueError(f"{name}: expected an offset of shape (K, 2, h, w), got {offset.shape}")
    x, images, corners, bins = _checked(name, input, boxes, offset.shape[2:])
    offset, scales = operands_like(x, offset, mask)
    for what, given, depth in (("an offset", offset, 2), ("a mask", scales, 1)):
        if given is not None and given.shape != (len(corners), depth, *bins):
            raise ValueError(f"{name}: expected {what} of shape {(len(corners), depth, *bins)}, got {given.shape}")
    require(offset.isfinite(), offset, f"{name}: offsets must be finite")

    # Each bin becomes a region of its own.
    corners = corners[:, None, None] * spatial_scale
    cells = x.new_tensor([[(j, i) for j in range(bins[1])] for i in range(bins[0])])
    sizes, shares = box_sizes(corners), x.new_tensor([1 / bins[1], 1 / bins[0]])
    starts = corners[..., :2] + sizes * (cells * shares + gamma * offset.movedim(1, -1))
    bin_boxes = ad.cat([starts, starts + sizes * shares], -1).flatten(0, 2)
    taps = _sampled(bin_boxes, (1, 1), x.shape[2:], sampling_ratio, True)
    pooled = _summed(_pixels(x), taps, _origins(x, images.repeat_interleave(math.prod(bins))), x.shape[3])
    pooled = pooled.reshape(len(corners), *bins, x.shape[1]).movedim(-1, 1)
    return pooled if scales is None else pooled * scales


def pyramid_roi_align(
    maps: Mapping[Any, Tensor],
    boxes: Regions,
    output_size: Size,
    sampling_ratio: int = 2,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    aligned: bool = False,
) -> Tensor:
    """`roi_align` of each box from one of `maps`, {stride: (N, C, H, W)} with rising strides (Lin et al., 2017).

    A box of side `canonical_scale` reads the map of stride 2 ** canonical_level; one of half that side, the map before.
    """
    name, strides, levels = "pyramid_roi_align", list(maps), [*map(in_fallback, maps.values())]
    if strides != sorted(strides) or len({(x.ndim, *x.shape[:2]) for x in levels}) != 1:
        shapes = {stride: x.shape for stride, x in maps.items()}
        raise ValueError(f"{name}: expected maps (N, C, H, W) with the same N and C, by rising stride; got {shapes}")
    first, images, corners, bins = _checked(name, levels[0], boxes, output_size)
    # The margin keeps a box that lies on a boundary from falling below it by rounding.
    wanted = box_area(corners.detach()).sqrt() * (2**canonical_level / canonical_scale * (1 + 1e-6))
    level = (wanted[:, None] >= first.new_tensor(strides[1:])).sum(1)

    scales, levels = [1 / stride for stride in strides], operands_like(first, *levels)
    return align_regions(levels, scales, level, images, corners, bins, sampling_ratio, aligned).to(
        maps[strides[0]].dtype
    )


# An export to ONNX takes this over, since that has an operator for it.
overridable({"align_regions": align_regions})

"""Moving values between pixels and channels: patches and shuffles."""

import functools
import math

import numpy as np

from autodiff.core import Tensor, as_operand, wrap
from autodiff.errors import InputError
from autodiff.kernels import Lookup, Shuffle
from autodiff.kernels.stencils import Patches
from autodiff.ops.index.lookups import gather_along
from autodiff.ops.neural import resampling as ops
from autodiff.ops.shape.padding import pad
from autodiff.ops.shape.view_primitives import _reshape

from .spatial import Size, check_float, hashable, per_axis

__all__ = ["channel_shuffle", "fold", "pixel_shuffle", "pixel_unshuffle", "unfold"]


def patches(name: str, size: Size, kernel_size: Size, dilation: Size, padding: Size, stride: Size) -> tuple:
    """The `Patches` down and across an image of `size`."""
    settings = {"size": size, "kernel_size": kernel_size, "dilation": dilation, "padding": padding, "stride": stride}
    pairs = [per_axis(value, 2, f"{name}: {key}", int(key != "padding")) for key, value in settings.items()]
    down, across = map(Patches, *pairs)
    if min(down.windows, across.windows) < 1:
        raise InputError(f"{name}: no window fits, with {settings}")
    return down, across


@functools.lru_cache(maxsize=16)
def _window_places(size: tuple[int, ...], *settings: Size) -> tuple[np.ndarray, tuple[int, ...]]:
    """The (taps, windows) flat positions that `unfold` reads in a padded image, and the widths of that padding."""
    down, across = patches("unfold", size, *settings)
    rows, columns = (axis.places().T + axis.padding for axis in (down, across))
    places = rows[:, None, :, None] * (across.size + 2 * across.padding) + columns[:, None]
    return places.reshape(down.kernel * across.kernel, -1).copy(), (across.padding,) * 2 + (down.padding,) * 2


def unfold(input: Tensor, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1) -> Tensor:
    """The sliding windows of (N, C, H, W), or of (C, H, W), as the columns of (N, C * kH * kW, windows)."""
    x = as_operand(input)
    if x.ndim == 3:
        return unfold(x.unsqueeze(0), kernel_size, dilation, padding, stride).squeeze(0)
    if x.ndim != 4:
        raise InputError(f"unfold: expected an input of shape (N, C, H, W) or (C, H, W), got {x.shape}")
    places, widths = _window_places(x.shape[2:], *map(hashable, (kernel_size, dilation, padding, stride)))
    images, channels, height, width = (x := pad(x, widths) if any(widths) else x).shape
    taps = gather_along(_reshape(x, shape=(images, channels, height * width)), wrap(places), how=Lookup("unfold", 2))
    return taps.reshape(images, channels * len(places), places.shape[1])


def fold(
    input: Tensor, output_size: Size, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
) -> Tensor:
    """The transpose of `unfold`: (N, C * kH * kW, windows) to (N, C, *output_size). Overlapping windows add up."""
    x = as_operand(input)
    if x.ndim == 2:
        return fold(x.unsqueeze(0), output_size, kernel_size, dilation, padding, stride).squeeze(0)
    check_float(x, "fold")
    down, across = stencils = patches("fold", output_size, kernel_size, dilation, padding, stride)
    taps, windows = down.kernel * across.kernel, down.windows * across.windows
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != windows:
        raise InputError(f"fold: expected an input of shape (N, C * {taps}, {windows}), got {x.shape}")
    leading = len(x), x.shape[1] // taps
    tiles = x.reshape(*leading, down.kernel, across.kernel, down.windows, across.windows).permute(0, 4, 2, 5, 3, 1)
    tiles = tiles.reshape(len(x), down.length, across.length, leading[1]).movedim(-1, 1)
    return ops.resample(tiles, stencils=stencils, transposed=True)


def _blocks_to_pixels(channels: int, height: int, width: int, r: int) -> Shuffle:
    # Channels-last, one line of the input holds the same elements as r lines of the output.
    shapes = (channels * r * r, height, width), (channels, height * r, width * r)
    return Shuffle(*shapes, block=(width, channels, r, r), order=(2, 0, 3, 1))


def _shuffle_images(x: Tensor, moves: Shuffle) -> Tensor:
    """`ops.shuffle` with any number of axes before (C, H, W)."""
    if x.ndim == 4:
        return ops.shuffle(x, moves=moves)
    images = _reshape(x, shape=(math.prod(x.shape[:-3]), *moves.before))
    return ops.shuffle(images, moves=moves).reshape(*x.shape[:-3], *moves.after)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(..., C * r * r, H, W) to (..., C, H * r, W * r): each r * r channels become a block of pixels."""
    x, r = as_operand(input), upscale_factor
    if x.ndim < 3 or r < 1 or x.shape[-3] % (r * r):
        raise InputError(f"pixel_shuffle: expected (..., C * r * r, H, W) with r > 0, got {x.shape} and r = {r}")
    channels, height, width = x.shape[-3:]
    return _shuffle_images(x, _blocks_to_pixels(channels // (r * r), height, width, r))


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """(..., C, H * r, W * r) to (..., C * r * r, H, W): the inverse of `pixel_shuffle`."""
    x, r = as_operand(input), downscale_factor
    if x.ndim < 3 or r < 1 or x.shape[-2] % r or x.shape[-1] % r:
        raise InputError(f"pixel_unshuffle: expected (..., C, H * r, W * r) with r > 0, got {x.shape} and r = {r}")
    channels, height, width = x.shape[-3:]
    return _shuffle_images(x, _blocks_to_pixels(channels, height // r, width // r, r).inverse())


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Deal the channels of (N, C, *size) out so that neighbours come from each of `groups` groups in turn."""
    x = as_operand(input)
    if x.ndim < 3 or groups < 1 or x.shape[1] % groups:
        raise InputError(f"channel_shuffle: expected (N, C, *size) with C a multiple of groups={groups}, got {x.shape}")
    return ops.shuffle(x, moves=Shuffle(x.shape[1:], x.shape[1:], block=(groups, x.shape[1] // groups), order=(1, 0)))

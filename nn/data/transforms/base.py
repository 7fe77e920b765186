"""Transforms are written once, for a batch (N, C, H, W). One image is a batch of one."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

import autodiff as ad
from autodiff import Tensor, dtypes, kernels, marks
from autodiff.core import wrap
from autodiff.lazy import optional_module
from autodiff.random import current_generator

from ..collate import default_collate
from ..seeding import draws_per_item
from .moving_targets import Motion, corners_of

__all__ = [
    "Compose", "Lambda", "PILToTensor", "RandomApply", "RandomChoice", "RandomOrder", "ToPILImage", "ToTensor",
    "Transform",
]  # fmt: skip
# Given k, uniform numbers from [0, 1) of shape (k, N): a column for each image.
Draw = Callable[[int], np.ndarray]
# A PIL image, an array or a tensor, where the result is of the same kind.
Image = TypeVar("Image")
# One number for all sides or channels, or one for each.
Pixels = int | Sequence[int]
Fill = float | Sequence[float]


def pillow() -> Any:
    """The module PIL.Image."""
    return optional_module("PIL.Image", "images", "image files and PIL images need Pillow")


def is_pil(image: Any) -> bool:
    """Whether this is a PIL image; asking does not need Pillow."""
    return hasattr(image, "getbands")


def is_deep(image: Any) -> bool:
    """Whether a PIL image has over 8 bits a level."""
    return image.getbands() in (("I",), ("F",))


def white_of(dtype: np.dtype) -> int:
    """The level that `ToTensor` divides by."""
    return int(np.iinfo(dtype).max) if dtype in (np.uint8, np.uint16) else 1


def shared_draw(count: int) -> Draw:
    """The same draws for `count` images, as for the frames of a clip."""
    return lambda k: current_generator().next_stream().random((k, 1)).repeat(count, 1)


def _seeded_draw(seed: int, count: int) -> Draw:
    """As `shared_draw`, but the same again for the same seed."""
    stream = np.random.default_rng(seed)
    return lambda k: stream.random((k, 1)).repeat(count, 1)


def pair(owner: object, size: Pixels) -> tuple[int, int]:
    """(height, width) from one number or two."""
    sizes = np.ravel(size)
    if len(sizes) not in (1, 2) or sizes.dtype not in dtypes.INTEGER or sizes.min() < 1:
        raise ValueError(f"{type(owner).__name__}: size must be one or two positive whole numbers, got {size!r}")
    return int(sizes[0]), int(sizes[-1])


def interval(
    owner: object, name: str, bounds: Any, least: float = -np.inf, most: float = np.inf
) -> tuple[float, float]:
    """`bounds`, if they are (low, high) within [least, most]."""
    if np.shape(bounds) != (2,) or not least <= bounds[0] <= bounds[1] <= most:
        raise ValueError(f"{type(owner).__name__}: {name} must be (low, high) in [{least}, {most}], got {bounds!r}")
    return float(bounds[0]), float(bounds[1])


def probability(owner: object, p: float) -> float:
    """`p`, if it lies in [0, 1]."""
    if not 0 <= p <= 1:
        raise ValueError(f"{type(owner).__name__}: p must lie in [0, 1], got {p}")
    return p


def between(bounds: Sequence[float], uniform: np.ndarray) -> np.ndarray:
    """Draws from [0, 1), moved to [low, high)."""
    return bounds[0] + (bounds[1] - bounds[0]) * uniform


def rounded_to(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Computed pixels in an image's own dtype."""
    if dtype in dtypes.INTEGER:
        values = np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return (values if dtype in dtypes.FLOATING else np.rint(values)).astype(dtype, copy=False)


def _channels_first(pictures: np.ndarray) -> np.ndarray:
    return pictures[:, None] if pictures.ndim == 3 else pictures.transpose(0, 3, 1, 2)


def _picture_as_batch(owner: object, picture: Any) -> np.ndarray:
    array = np.asarray(picture)
    if isinstance(picture, Tensor) or array.ndim not in (2, 3):
        raise TypeError(
            f"{type(owner).__name__}: expected a PIL image or an array (H, W) or (H, W, C), "
            f"got a {type(picture).__name__} of shape {array.shape}"
        )
    return _channels_first(array[None].astype(array.dtype.newbyteorder("="), copy=False))


def size_of(image: Any) -> tuple[int, int]:
    """(H, W) of a picture or a tensor."""
    if is_pil(image):
        return image.height, image.width
    height, width = image.shape[-2:] if isinstance(image, Tensor) else np.shape(image)[:2]
    return height, width


class _Described:
    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class _Step(_Described):
    """Calls `forward`, which subclasses of torchvision's transforms override."""

    forward: Callable

    def __call__(self, image: Any, target: Any = None) -> Any:
        return self.forward(image) if target is None else self.forward(image, target)


class Transform(_Step):
    """Define `apply`, and the transform serves single images of every kind and whole batches.

    `transform(image, target)` returns both, with the target's boxes and masks moved as the image is. For that, also
    define `move_points`, or set `keeps_geometry`. New pixels of a label map get `ignore_index`, by default 255.
    """

    keeps_geometry = False
    ignore_index: int | None = None

    @property
    def _serves_batches(self) -> bool:
        return True

    def __init_subclass__(cls) -> None:
        is_ours = marks.namespace_of(cls).get("__package__") == __package__
        hooks = set() if is_ours else vars(cls).keys() & {"get_params", "make_params"}
        if hooks and not vars(cls).keys() & {"apply", "forward", "__call__"} and cls.apply is not Transform.apply:
            raise TypeError(f"{cls.__name__}: nothing would call its {hooks.pop()}; override forward or apply instead")

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        """New images (N, C, H, W), leaving these unchanged. `draw(k)` gives uniform numbers (k, N)."""
        raise NotImplementedError(f"{type(self).__name__} must define apply")

    def move_points(self, points: np.ndarray, size: tuple[int, int], draw: Draw) -> np.ndarray:
        """Where `apply`, given the same draws, takes the points (x, y), as (K, 2), of one image of `size` (H, W)."""
        raise NotImplementedError(f"to take a target, {type(self).__name__} must define move_points or keeps_geometry")

    def forward(self, image: Any, target: Any = None) -> Any:
        """The new image, or with a target, both."""
        if target is None or self.keeps_geometry:
            result = self._of_image(image, shared_draw)
            return result if target is None else (result, target)
        draws = partial(_seeded_draw, int(current_generator().next_stream().integers(2**62)))
        result, size = self._of_image(image, draws), size_of(image)
        corners = self.move_points(corners_of(target), size, draws(1))
        # Masks follow an image of the pixels' numbers, which is neither blended nor filled.
        exact = self._with(interpolation="nearest", fill=0)
        sources = exact.apply(np.arange(1, size[0] * size[1] + 1).reshape(1, 1, *size), draws(1))[0, 0]
        return result, Motion(size, sources, corners, self.ignore_index).of_target(target)

    def _with(self, **options: Any) -> "Transform":
        other = copy.copy(self)
        vars(other).update(options)
        return other

    def _of_image(self, image: Any, draws: Callable[[int], Draw]) -> Any:
        if isinstance(image, Tensor):
            values = image._untracked_values(type(self).__name__)
            if values.ndim < 2:
                raise ValueError(f"{type(self).__name__}: expected a tensor (..., H, W), got shape {values.shape}")
            images = values.reshape(-1, *(1, *values.shape)[-3:])
            result = np.array(self.apply(images, draws(len(images))), order="C")
            flat = values.ndim == 2 and result.shape[1] == 1
            return wrap(result[0, 0] if flat else result.reshape(*values.shape[:-3], *result.shape[1:]))
        result = self.apply(_picture_as_batch(self, image), draws(1))[0]
        picture = np.array(result[0] if len(result) == 1 else result.transpose(1, 2, 0), order="C")
        if not is_pil(image):
            return picture
        if len(result) != len(image.getbands()) or image.mode == "1" or is_deep(image):
            return pillow().fromarray(picture)
        output = pillow().frombytes(image.mode, picture.shape[1::-1], picture.tobytes())
        if image.palette is not None:
            output.putpalette(image.palette)
        return output


class PILToTensor(Transform):
    """A picture as a tensor (C, H, W) of the same dtype."""

    keeps_geometry = True

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        return images

    def _of_image(self, image: Any, draws: Callable[[int], Draw]) -> Tensor:
        return wrap(np.array(self.apply(_picture_as_batch(self, image), draws(1))[0], order="C"))


class ToTensor(PILToTensor):
    """A picture as a tensor (C, H, W). uint8 and uint16 become floats in [0, 1]; other numbers stay as they are."""

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        if images.dtype not in (np.uint8, np.uint16, np.bool_):
            return images
        floats = kernels.empty(images.shape, ad.get_default_dtype())
        floats[...] = images
        return np.divide(floats, white_of(images.dtype), out=floats)


class ToPILImage(_Described):
    """A tensor (C, H, W) or an array (H, W, C) as a PIL image. Floats are taken to lie in [0, 1].

    `mode`, such as "HSV", says what the channels mean.
    """

    mode: str | None = None

    def __init__(self, mode: str | None = None) -> None:
        self.mode = mode

    def __call__(self, image: Any) -> Any:
        array = image.numpy() if isinstance(image, Tensor) else np.asarray(image)
        array = array.transpose(1, 2, 0) if isinstance(image, Tensor) and array.ndim == 3 else array
        array = np.clip(array * 255, 0, 255).astype(np.uint8) if array.dtype in dtypes.FLOATING else array
        if array.dtype == np.uint16 and array.shape[2:] > (1,):
            raise ValueError("ToPILImage: Pillow has no colour of 16 bits; the transforms take the array as it is")
        picture = pillow().fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
        if (mode := self.mode) in (None, picture.mode):
            return picture
        if array.dtype != np.uint8 or pillow().getmodebands(mode) != len(picture.getbands()):
            raise ValueError(f"ToPILImage: {array.dtype} of shape {array.shape} cannot have the mode {mode!r}")
        return pillow().frombytes(mode, picture.size, picture.tobytes())


class Compose(_Step):
    """Several transforms, one after another. With a target, each takes and returns (image, target)."""

    def __init__(self, transforms: Sequence[Callable]) -> None:
        self.transforms = transforms

    def forward(self, image: Any, target: Any = None) -> Any:
        for transform in self.transforms:
            image, target = (transform(image), None) if target is None else transform(image, target)
        return image if target is None else (image, target)


class Lambda(_Described):
    """A function of one image, as a transform."""

    def __init__(self, lambd: Callable) -> None:
        self.lambd = lambd

    def __call__(self, image: Any) -> Any:
        return self.lambd(image)


class RandomApply(Compose):
    """All of `transforms` with probability `p`, and else none."""

    def __init__(self, transforms: Sequence[Callable], p: float = 0.5) -> None:
        self.transforms, self.p = transforms, probability(self, p)

    def forward(self, image: Any, target: Any = None) -> Any:
        return Compose(self.transforms if shared_draw(1)(1).item() < self.p else [])(image, target)


class RandomOrder(Compose):
    """All of `transforms`, in a random order."""

    def forward(self, image: Any, target: Any = None) -> Any:
        order = current_generator().next_stream().permutation(len(self.transforms))
        return Compose([self.transforms[i] for i in order])(image, target)


class RandomChoice(_Described):
    """One of `transforms`, picked in proportion to the weights `p`, by default evenly."""

    def __init__(self, transforms: Sequence[Callable], p: Sequence[float] | None = None) -> None:
        self.transforms, self.p = transforms, p

    def __call__(self, image: Any, target: Any = None) -> Any:
        chances = None if self.p is None else np.divide(self.p, sum(self.p))
        chosen = self.transforms[current_generator().next_stream().choice(len(self.transforms), p=chances)]
        return Compose([chosen])(image, target)


def _steps(transform: Any) -> Iterator[Any]:
    if type(transform) is Compose:
        for step in transform.transforms:
            yield from _steps(step)
    else:
        yield transform


def moves_pixels(transform: Any) -> bool:
    """Whether this is known to change where things are in an image."""
    if isinstance(transform, Compose | RandomChoice):
        return any(map(moves_pixels, transform.transforms))
    return isinstance(transform, Transform) and type(transform).move_points is not Transform.move_points


def _has_batch_form(step: Any) -> bool:
    # A `__call__` or a `forward` of its own does something that `apply` does not show.
    forward = getattr(getattr(step, "forward", None), "__func__", None)
    return forward is Transform.forward and type(step).__call__ is Transform.__call__ and step._serves_batches


def batch_form(transform: Any) -> Callable[[np.ndarray], Tensor] | None:
    """`transform` for pictures (N, H, W) or (N, H, W, C) at once, with draws for each; None if it has no such form.

    From the first step that takes single images only, which must come after `ToTensor`, it goes image by image.
    """
    steps = list(_steps(transform))
    together = list(itertools.takewhile(_has_batch_form, steps))
    if sum(isinstance(step, PILToTensor) for step in together) != 1:
        return None
    singly = Compose(steps[len(together) :])

    def run(pictures: np.ndarray) -> Tensor:
        images = np.ascontiguousarray(_channels_first(pictures))
        for step in together:
            images = step.apply(images, lambda k: draws_per_item(k, len(pictures)))
        if singly.transforms:
            return default_collate([singly(wrap(image.copy())) for image in images])
        return wrap(np.require(images, requirements=["C", "W"]))

    return run

"""The transforms, with the conversions that `torchvision.transforms.v2` adds. There are no `tv_tensors`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import Tensor

from . import *  # noqa: F403
from .base import Draw, PILToTensor
from .tones import ConvertImageDtype


class ToImage(PILToTensor):
    """A picture as a tensor (C, H, W) of the same dtype. A tensor stays as it is."""

    def _of_image(self, image: Any, draws: Callable[[int], Draw]) -> Tensor:
        return image if isinstance(image, Tensor) else super()._of_image(image, draws)


class ToDtype(ConvertImageDtype):
    """To another dtype. With `scale`, white remains white; otherwise the numbers stay."""

    def __init__(self, dtype: Any, scale: bool = False) -> None:
        super().__init__(dtype)
        self.scale = scale

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        return super().apply(images, draw) if self.scale else images.astype(self.dtype)

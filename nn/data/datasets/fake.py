"""Noise in the form of an image data set."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .base import ArrayImages

__all__ = ["FakeData"]


class FakeData(ArrayImages):
    """Random pictures for `image_size` (C, H, W), with random labels. Item i depends on i + `random_offset` alone."""

    def __init__(
        self,
        size: int = 1000,
        image_size: tuple[int, int, int] = (3, 224, 224),
        num_classes: int = 10,
        transform: Callable | None = None,
        target_transform: Callable | None = None,
        random_offset: int = 0,
    ) -> None:
        super().__init__("", transform, target_transform)
        self.size, self.image_size, self.num_classes, self.random_offset = size, image_size, num_classes, random_offset
        self.classes = [str(label) for label in range(num_classes)]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if not -self.size <= index < self.size:
            raise IndexError(f"FakeData: index {index} is out of range for {self.size} items")
        rng = np.random.default_rng(int(index) % self.size + self.random_offset)
        channels, height, width = self.image_size
        picture = rng.integers(256, size=(height, width) if channels == 1 else (height, width, channels), dtype="u1")
        return self._transformed(picture, int(rng.integers(self.num_classes)))

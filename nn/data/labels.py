"""Maps that give each pixel a class, as data sets, transforms, models and metrics all read them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

IGNORED = 255
# What the losses ignore unless told otherwise. No score counts it.
DEFAULT_IGNORE_INDEX = -100


def ignored_label(owner: str, ignore_index: int | None, classes: int) -> int:
    """The label that counts for nothing: `ignore_index`, or else 255, unless that may be one of the `classes`."""
    if ignore_index is None and classes > IGNORED:
        raise ValueError(
            f"{owner}: with classes up to {classes - 1}, the label {IGNORED} may be a class or mark ignored pixels. "
            f"Set ignore_index to {IGNORED} if no class has that number, and else to a free one such as -1; set the "
            "same on the model, the metric, the data set and the transforms that pad"
        )
    return IGNORED if ignore_index is None else ignore_index


def classes_in(labels: np.ndarray | Sequence) -> int:
    """How many classes there are at least, given these labels. 255 itself proves nothing."""
    return 1 + int(np.max(labels, initial=0, where=np.not_equal(labels, IGNORED)))


def label_maps(target: Any) -> Any:
    """The "semantic" entry of a dict that has one. Any other target stays as it is."""
    return target.get("semantic", target) if isinstance(target, Mapping) else target

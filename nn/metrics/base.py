"""What the metrics have in common."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from autodiff.core import Operand, Tensor


class Metric:
    """Call `update` for each batch, then `compute`. `scores` names its results, in which higher is better."""

    scores: tuple[str, ...]
    # While `evaluate` calls `update`: the labels that the loss has left out, and that must count for nothing.
    ignored_by_loss: frozenset[int] = frozenset()

    def reset(self) -> None:
        """Forget all batches."""
        raise NotImplementedError

    def update(self, outputs: Any, targets: Any) -> None:
        """Add a model's predictions for a batch, and the truth."""
        raise NotImplementedError

    def compute(self) -> dict[str, float]:
        """The scores of the batches so far. One that has nothing to measure is NaN."""
        raise NotImplementedError

    def state(self) -> Any:
        """What the batches so far have left, as values that `ad.save` takes. Scoring on several ranks needs it."""
        raise NotImplementedError(f"to be scored on several ranks, {type(self).__name__} must define state and merge")

    def merge(self, state: Any) -> None:
        """Add the batches of which another metric of this kind gave the `state`."""
        raise NotImplementedError

    def _pairs(self, outputs: Any, targets: Any) -> Iterator[tuple[Any, Any]]:
        """The output and the target of each image."""
        name = type(self).__name__
        if isinstance(outputs, Mapping) or isinstance(targets, Mapping):
            raise TypeError(f"{name}: expected an output and a target for each image, got one dict for the batch")
        if len(outputs) != len(targets):
            raise ValueError(f"{name}: got outputs for {len(outputs)} images and targets for {len(targets)}")
        return zip(outputs, targets, strict=True)

    def _field(self, item: Any, key: str) -> np.ndarray:
        if not isinstance(item, Mapping) or key not in item:
            found = list(item) if isinstance(item, Mapping) else type(item).__name__
            raise ValueError(f'{type(self).__name__}: expected a dict with "{key}" for each image, got {found}')
        return as_array(item[key])


def as_array(values: Operand) -> np.ndarray:
    """The values of a tensor, an array or a list."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.cpu() if values.is_cuda else values).numpy()


def mean_or_nan(values: np.ndarray) -> float:
    """The mean, or NaN of no values."""
    return float(values.mean()) if values.size else float("nan")

"""Telling the NaN and infinity of a run that has diverged from those that belong in a model, as in a mask."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from autodiff import Tensor, dtypes
from autodiff.kernels import to_host

from ..module.members import items_in


class Finding(NamedTuple):
    """A tensor's shape, and which of "NaN", "inf" and "-inf" it holds. NaN hides the other two."""

    shape: tuple[int, ...]
    kinds: set[str]
    is_trained: bool = False


def examine(tensor: Tensor | np.ndarray) -> Finding:
    """It reads only the extremes, which takes no memory."""
    values = np.asarray(to_host(tensor._values("checking for NaN")) if isinstance(tensor, Tensor) else tensor)
    parts = [values] if values.dtype in dtypes.FLOATING else []
    parts += [values.real, values.imag] if values.dtype in dtypes.COMPLEX else []
    with np.errstate(invalid="ignore"):
        extremes = [extreme for part in parts for extreme in (part.min(initial=0), part.max(initial=0))]
    kinds = {"NaN" if np.isnan(extreme) else str(extreme) for extreme in extremes if not np.isfinite(extreme)}
    return Finding(values.shape, kinds, getattr(tensor, "requires_grad", False))


def survey(model: Mapping[str, Any], optimizer: dict | list) -> dict[str, Finding]:
    """The finding for each tensor in the state of a model and of an optimizer, by its dotted path."""
    tensors = items_in(model, Tensor | np.ndarray, "model") | items_in(optimizer, Tensor | np.ndarray, "optimizer")
    return {key: examine(tensor) for key, tensor in tensors.items()}


def damage(now: dict[str, Finding], before: Mapping[str, Finding]) -> str | None:
    """Words for the first value that is not finite, unless it was there `before` or may be part of a mask."""
    for key, (shape, kinds, is_trained) in now.items():
        is_known = key in before and before[key].shape == shape
        allowed = set(before[key].kinds) if is_known else set()
        if key.startswith("model."):
            allowed |= set() if is_trained else {"-inf"}
            allowed |= set() if is_known else {"-inf", "inf"}
        if unexpected := kinds - allowed:
            return f"{key} holds {min(unexpected)}"
    return None

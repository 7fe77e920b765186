"""Changing or asking about the memory under a tensor, beyond what the tape itself needs."""

from collections.abc import Callable

import numpy as np

from autodiff.core import Tensor, become, copy_array, origin, refresh, replay, share, storage_of
from autodiff.core.storage import steps_of


def become_view(tensor: Tensor, former: Tensor, view_of: Callable) -> None:
    """Make a tensor `view_of` itself. `former`, a blank tensor, takes over as the base of its views."""
    storage_of(tensor)
    former._array, former._node, former._trace = tensor._array, tensor._node, tensor._trace
    former._base, former._version = tensor._base, tensor._version
    share(former, tensor, tensor._recipe)
    view = view_of(former)
    become(tensor, view)
    tensor._recipe, tensor._base, tensor._grad = view._recipe, view._base, None


def as_if_ordered(tensor: Tensor) -> np.ndarray:
    """An array, not to be read, with the strides that a tensor would have if its storage were in C order."""
    storage = tensor._storage
    settled = storage is not None and storage.aliases is None and (storage.external or storage.array.flags.c_contiguous)
    if settled and tensor._trace is None:
        return tensor._array
    return replay(np.empty(tensor.shape if storage is None else storage.array.shape, bool), steps_of(tensor._recipe))


def part_from_tape(tensor: Tensor) -> None:
    """Move a tensor's base and its views to memory that the tape copies from, so that no write makes a node stale."""
    refresh(tensor)
    base = origin(tensor)[0]
    if base._trace is None and base._recipe is None and not (storage := storage_of(base)).external:
        base._array = storage.array = copy_array(base._array, order=range(base.ndim))
        storage.aliases, storage.plain, storage.external = None, False, True
        base._version += 1

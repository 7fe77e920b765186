"""Small functions from PyTorch's inner modules, which programs import although they are not documented."""

from collections.abc import Iterable, Sequence
from itertools import accumulate as _accumulate  # noqa: F401

from autodiff.core import Tensor
from autodiff.devices import strided
from autodiff.ops.shape.joining import cat


def _flatten_dense_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return cat([x.reshape(-1) for x in tensors])


def _unflatten_dense_tensors(flat: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(part.view(x.shape) for part, x in zip(flat.split([x.numel() for x in tensors]), tensors, strict=True))


def consume_prefix_in_state_dict_if_present(state_dict: dict, prefix: str) -> None:
    """Take a prefix, such as "module.", off the keys that have it, in place."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[key.removeprefix(prefix)] = state_dict.pop(key)
    metadata = getattr(state_dict, "_metadata", {})
    for key in [key for key in metadata if f"{key}.".startswith(prefix)]:
        metadata[key[len(prefix) :]] = metadata.pop(key)


def _group_tensors_by_device_and_dtype(tensorlistlist: Sequence[Sequence], with_indices: bool = False) -> dict:
    """Parallel lists, split by the device and dtype of the first list's tensors; with their positions, on request."""
    places: dict[tuple, list[int]] = {}
    for i, x in enumerate(tensorlistlist[0]):
        places.setdefault((x.device, x.dtype), []).append(i)
    return {
        key: ([[column[i] for i in kept] if column else [] for column in tensorlistlist], kept * with_indices)
        for key, kept in places.items()
    }


def shallow_copy(tensor: Tensor) -> Tensor:
    """PyTorch's `copy.copy`: a new leaf of the same class and attributes, on the same memory."""
    if tensor.layout is not strided:
        return tensor.detach().requires_grad_(tensor.requires_grad)
    twin = Tensor._make_subclass(type(tensor), tensor, tensor.requires_grad)  # type: ignore[attr-defined]
    vars(twin).update(vars(tensor))
    return twin

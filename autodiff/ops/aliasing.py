"""Writes inside transforms. They give a tensor a new value and leave its memory alone, so only its views follow.

What would miss such a write raises instead: an alias from `detach`, or a tensor that outlives its vmap.
"""

import gc
import weakref
from typing import Any

from autodiff.core import Storage, Tensor, become, origin, storage_of, wrap
from autodiff.core.levels import levels


def detached(tensor: Any) -> Tensor:
    """`detach` of a traced tensor: a copy that goes stale when that tensor is written."""
    copy = tensor._trace.level.detach(tensor._trace)
    copy = copy.clone() if copy._trace is None else copy
    storage, source = storage_of(copy), storage_of(tensor)
    storage.plain, storage.sources = False, (weakref.ref(origin(tensor)[0]), *source.sources)
    source.copies = storage, source.copies
    return copy


def _make_copies_stale(storage: Storage) -> None:
    while storage.copies is not None:
        copy, storage.copies = storage.copies
        copy.stale = True
        _make_copies_stale(copy)


def check_no_source(storage: Storage | None, name: str) -> None:
    """Raise if a write to `storage` ought to reach a traced tensor that it was detached from."""
    for reference in storage.sources if storage else ():
        if (source := reference()) is not None and source._trace is not None and source._trace.level.active:
            raise RuntimeError(
                f"{name}: inside a transform, a write through detach() or .data cannot reach the original tensor; "
                "write to a clone(), or to the original under no_grad"
            )


def prepare_write(base: Tensor, name: str) -> None:
    """Before `base` takes a traced value: raise for the aliases that would miss it, or make them raise when used."""
    storage = storage_of(base)
    if base._trace is None and storage.has_twin:
        raise RuntimeError(
            f"{name}: this tensor shares memory through detach(), .data or from_numpy, "
            "so it cannot take values that a transform is tracing; write to a clone() of it"
        )
    _make_copies_stale(storage)
    note_capture(base)


def note_capture(base: Tensor) -> None:
    """Remember what an untraced tensor holds before it takes a traced value."""
    if base._trace is None:
        for level in levels():
            if level.captured is not None:
                level.captured.append((weakref.ref(base), wrap(base._array, base._node)))


def release_captured(level: Any) -> bool:
    """Give the tensors that outlive a vmap with its samples in them their old values. Whether there were any."""

    def outliving() -> list[tuple[Tensor, Tensor]]:
        alive = [(tensor, old) for reference, old in level.captured if (tensor := reference()) is not None]
        return [(tensor, old) for tensor, old in alive if _is_traced_at(tensor, level)]

    if not outliving():
        return False
    gc.collect()  # a temporary may hang on in a cycle
    found = outliving()
    for tensor, old in found:
        become(tensor, old)
        tensor._version += 1
    return bool(found)


def _is_traced_at(tensor: Tensor, level: Any) -> bool:
    return tensor._trace is not None and (tensor._trace.level is level or _is_traced_at(tensor._trace.value, level))


def check_not_leaf(tensor: Tensor, name: str) -> None:
    """Raise if `tensor` is a leaf that requires grad, whose history no write may replace."""
    if tensor._node is not None and tensor._node.op is None:
        raise RuntimeError(
            f"{name}: a leaf that requires grad, or a view of one, cannot be written while ops are recorded; "
            "update it inside `with ad.no_grad():`, or write to a clone()"
        )

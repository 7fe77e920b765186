"""Collective calls and messages for any Python objects. They are pickled, so the ranks must trust each other."""

import pickle
from typing import Any

import numpy as np

from autodiff.core import Tensor, wrap
from autodiff.distributed import collectives, messages
from autodiff.distributed.groups import ProcessGroup
from autodiff.distributed.work import joined, peer
from autodiff.grad_mode import no_grad

__all__ = [
    "all_gather_object", "broadcast_object_list", "gather_object", "recv_object_list", "scatter_object_list",
    "send_object_list",
]  # fmt: skip
Group = ProcessGroup | None


def _packed(value: Any) -> Tensor:
    with no_grad():  # a tensor with a history goes without it
        return wrap(np.frombuffer(bytearray(pickle.dumps(value)), np.uint8))


def _unpacked(content: Tensor) -> Any:
    return pickle.loads(content._values("unpickling").tobytes())


def _exchange(group: ProcessGroup, name: str, root: int | None, sent: dict[int, Tensor]) -> dict[int, Any]:
    """Send pickles to the ranks that are their keys. Gives the objects that have been sent here, by their senders."""
    if group.communicator:
        group.communicator.rendezvous(f"in {name}", root, "name other ranks")
    inputs = [sent.get(rank, wrap(np.empty(0, np.uint8))) for rank in range(group.size())]
    lengths = wrap(np.empty(group.size(), np.int64))
    collectives.all_to_all_single(lengths, wrap(np.array([len(x) for x in inputs], np.int64)), group=group)
    outputs = [wrap(np.empty(length, np.uint8)) for length in lengths.tolist()]
    collectives.all_to_all(outputs, inputs, group)
    return {rank: _unpacked(content) for rank, content in enumerate(outputs) if len(content)}


def _require_list(objects: Any, length: int, name: str) -> None:
    if not isinstance(objects, list) or len(objects) < length:
        raise ValueError(f"{name}: expected a list with room for {length} objects, got {objects!r:.80}")


def all_gather_object(object_list: list, obj: Any, group: Group = None) -> None:
    """Set `object_list[r]`, on every rank, to the `obj` of rank r."""
    if group := joined(group, name := "all_gather_object"):
        _require_list(object_list, size := group.size(), name)
        object_list[:size] = _exchange(group, name, None, dict.fromkeys(range(size), _packed(obj))).values()


def gather_object(
    obj: Any,
    object_gather_list: list | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    """Set `object_gather_list[r]` on `dst`, by default rank 0, to the `obj` of rank r."""
    if group := joined(group, name := "gather_object"):
        if (target := peer(group, dst, group_dst, 0)) == group.rank():
            _require_list(object_gather_list, group.size(), name)
        for rank, value in _exchange(group, name, target, {target: _packed(obj)}).items():
            object_gather_list[rank] = value  # type: ignore[index]


def broadcast_object_list(
    object_list: list, src: int | None = None, group: Group = None, device: Any = None, group_src: int | None = None
) -> None:
    """Give every rank's `object_list` the items that it has on `src`, by default rank 0."""
    if group := joined(group, name := "broadcast_object_list"):
        source, sent = peer(group, src, group_src, 0), {}
        if source == group.rank() and group.size() > 1:
            sent = dict.fromkeys(set(range(group.size())) - {source}, _packed(list(object_list)))
        for values in _exchange(group, name, source, sent).values():
            _require_list(object_list, len(values), name)
            object_list[: len(values)] = values


def scatter_object_list(
    scatter_object_output_list: list,
    scatter_object_input_list: list | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    """Set the first item of the output list of rank r to item r of the input list of `src`, by default rank 0."""
    if group := joined(group, name := "scatter_object_list"):
        _require_list(scatter_object_output_list, 1, name)
        source, sent = peer(group, src, group_src, 0), {}
        if source == group.rank():
            _require_list(scatter_object_input_list, group.size(), name)
            sent = dict(enumerate(map(_packed, scatter_object_input_list or ())))
        scatter_object_output_list[0] = _exchange(group, name, source, sent)[source]


def send_object_list(
    object_list: list, dst: int | None = None, group: Group = None, device: Any = None, group_dst: int | None = None
) -> None:
    """Send objects to the rank `dst`."""
    content = _packed(list(object_list))
    for part in wrap(np.array([len(content)], np.int64)), content:
        messages.send(part, dst, group, group_dst=group_dst)


def recv_object_list(
    object_list: list, src: int | None = None, group: Group = None, device: Any = None, group_src: int | None = None
) -> int:
    """Fill a list with the objects that `src` sends, or any rank if that is None. Gives the sender's global rank."""
    length = wrap(np.zeros(1, np.int64))
    if (sender := messages.recv(length, src, group, group_src=group_src)) >= 0:
        messages.recv(content := wrap(np.empty(int(length), np.uint8)), sender, group)
        _require_list(object_list, len(values := _unpacked(content)), "recv_object_list")
        object_list[: len(values)] = values
    return sender

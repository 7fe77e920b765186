"""Tensors that one rank sends to another. Messages with the same sender and `tag` arrive in their order."""

import dataclasses
from collections.abc import Callable

import numpy as np

from autodiff.core import Tensor
from autodiff.distributed.groups import ProcessGroup, get_global_rank
from autodiff.distributed.work import Work, joined, peer, room_for, store, values_of
from autodiff.ops.effects import forbid_replay

__all__ = ["P2POp", "batch_isend_irecv", "irecv", "isend", "recv", "send"]
Group = ProcessGroup | None


def _check_other(group: ProcessGroup, other: int | None, name: str) -> None:
    forbid_replay(f"it calls {name}, which waits for another process")
    if other == group.rank() or group.size() == 1:
        raise ValueError(f"{name}: a rank cannot exchange messages with itself")


def isend(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> Work | None:
    """Start to send a tensor to the rank `dst`."""
    if not (group := joined(group, "send")):
        return None
    _check_other(group, target := peer(group, dst, group_dst), "send")
    ranks, doing = group.communicator, f"sending to rank {group.ranks[target]}"
    request = ranks.start_send(values_of(tensor, "send").view(np.uint8), target, tag)
    return Work(group, [request], lambda: ranks.finish_send(request, doing, target), [])


def irecv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> Work | None:
    """Start to fill a tensor with what the rank `src` sends, or any rank if that is None."""
    if not (group := joined(group, "recv")):
        return None
    source = None if src is None and group_src is None else peer(group, src, group_src)
    _check_other(group, source, "recv")
    ranks, flat = group.communicator, room_for(tensor, "recv")
    request = ranks.start_receive(flat.view(np.uint8), source, tag)

    def finish() -> int:
        sender = ranks.finish_receive(request, flat.nbytes, "receiving a tensor", source)
        store(tensor, flat)
        return sender

    return Work(group, [request], finish, [tensor])


def send(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> None:
    """Send a tensor to the rank `dst`, and wait until that receives it."""
    if work := isend(tensor, dst, group, tag, group_dst):
        work.wait()


def recv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> int:
    """Fill a tensor with what the rank `src` sends, or any rank if that is None. Gives the sender's global rank."""
    work = irecv(tensor, src, group, tag, group_src)
    return get_global_rank(group, work._source_rank()) if work else -1


@dataclasses.dataclass
class P2POp:
    """A call of `isend` or `irecv`, for `batch_isend_irecv`."""

    op: Callable
    tensor: Tensor
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None


def batch_isend_irecv(p2p_op_list: list[P2POp]) -> list[Work]:
    """Start several messages, and give the `Work` of each."""
    if any(call.op not in (isend, irecv) for call in p2p_op_list):
        raise ValueError("batch_isend_irecv: the op of each P2POp must be isend or irecv")
    works = [call.op(call.tensor, call.peer, call.group, call.tag, call.group_peer) for call in p2p_op_list]
    return [work for work in works if work]

"""Calls that all the ranks of a group make together. They write their results into the tensors that they are given.

`src` and `dst` are global ranks, and `group_src` and `group_dst` ranks in the group. With `async_op`, a call returns a
`Work` at once. Ranks that make different calls, or disagree on shapes or dtypes, all raise.
"""

import enum
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor
from autodiff.distributed.groups import ProcessGroup
from autodiff.distributed.work import Work, checked, joined, peer, room_for, store, values_of
from autodiff.errors import DtypeError, InputError
from autodiff.ops.effects import forbid_replay

__all__ = [
    "ReduceOp", "all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce", "all_to_all",
    "all_to_all_single", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "reduce_op", "reduce_scatter",
    "reduce_scatter_single", "reduce_scatter_tensor", "scatter",
]  # fmt: skip
Group = ProcessGroup | None


class ReduceOp(enum.Enum):
    """How the ranks' values are combined. The last three are bitwise."""

    SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR = range(8)


reduce_op = ReduceOp.RedOpType = ReduceOp  # type: ignore[attr-defined]


def _run(
    group: ProcessGroup,
    name: str,
    details: object,
    start: Callable[[Any], list],
    finish: Callable[[], None],
    results: Sequence[Tensor],
    async_op: bool,
) -> Work | None:
    """Make a collective call. `start(communicator)` gives its requests, and `finish` stores what has arrived."""
    forbid_replay(f"it calls {name}, which waits for other processes")
    if not (communicator := group.communicator):
        finish()
        return Work(group, [], lambda: None, results) if async_op else None
    check = communicator.start_rendezvous(doing := f"in {name}", details, "on other shapes, dtypes, ranks or ops")
    if not async_op:
        if group.pending:
            group.pending[-1].wait()
        check()  # first, so that ranks which disagree have sent nothing
        communicator.wait(start(communicator), doing)
        finish()
        return None
    requests = start(communicator)

    def complete() -> None:
        check()
        communicator.wait(requests, doing)
        finish()

    group.pending.append(Work(group, requests, complete, results))
    return group.pending[-1]


def _kind(tensor: Tensor) -> tuple[int, str]:
    return tensor.numel(), tensor._array.dtype.name


def _reduce(
    group: ProcessGroup,
    name: str,
    inputs: Sequence[Tensor],
    op: ReduceOp,
    output: Tensor | None,
    start: int,
    async_op: bool,
    root: int | None = None,
) -> Work | None:
    """Combine the `inputs`, end to end, over the ranks. `output` gets the elements from `start` on."""
    if not isinstance(op, ReduceOp):
        raise TypeError(f"{name}: op must be a ReduceOp, got {op!r}")
    flat = values_of(inputs[0], name) if len(inputs) == 1 else np.concatenate([values_of(x, name) for x in inputs])
    dtype, is_inexact = flat.dtype, flat.dtype in dtypes.INEXACT
    if (
        (op.name.startswith("B") and is_inexact)
        or (op is ReduceOp.AVG and not is_inexact)
        or (op in (ReduceOp.MIN, ReduceOp.MAX) and dtype in dtypes.COMPLEX)
    ):
        raise DtypeError(f"{name}: ReduceOp.{op.name} does not apply to {dtype}")
    # MPI has no half precision, and no arithmetic on booleans.
    flat = flat.astype(np.int32 if dtype == np.bool_ else dtypes.FALLBACK[dtype], copy=False)
    operation = {"AVG": "SUM", "PRODUCT": "PROD"}.get(op.name, op.name)

    def finish() -> None:
        if output is not None:
            part = flat[start : start + output.numel()]
            store(output, part / group.size() if op is ReduceOp.AVG else part)

    details, results = (len(flat), dtype.name, op.name, root), [] if output is None else [output]
    return _run(group, name, details, lambda ranks: ranks.start_reduction(flat, operation), finish, results, async_op)


def _exchange(
    group: ProcessGroup,
    name: str,
    details: object,
    sent: dict[int, np.ndarray],
    outputs: dict[int, Tensor],
    async_op: bool,
    after: Callable[[], None] | None = None,
) -> Work | None:
    """Send arrays to the ranks that are their keys, and fill each of `outputs` from the rank that is its key."""
    own, arrivals = group.rank(), {}
    rooms = {rank: room_for(output, name) for rank, output in outputs.items()}
    if own in rooms:
        if (rooms[own].shape, rooms[own].dtype) != (sent[own].shape, sent[own].dtype):
            raise InputError(
                f"{name}: this rank's own part has {sent[own].size} elements of {sent[own].dtype}, but its place in "
                f"the output has {rooms[own].size} of {rooms[own].dtype}"
            )
        rooms[own] = sent[own]

    def start(ranks: Any) -> list:
        for rank in rooms.keys() - {own}:
            arrivals[rank] = ranks.start_receive(rooms[rank].view(np.uint8), rank, None)
        return [ranks.start_send(sent[rank].view(np.uint8), rank, None) for rank in sent.keys() - {own}]

    def finish() -> None:
        for rank, request in arrivals.items():
            group.communicator.finish_receive(request, rooms[rank].nbytes, f"in {name}", rank)
        for rank, output in outputs.items():
            store(output, rooms[rank])
        if after:
            after()

    if work := _run(group, name, details, start, finish, list(outputs.values()), async_op):
        work._requests = [*work._requests, *arrivals.values()]
    return work


def _one_for_each(tensors: Any, group: ProcessGroup, name: str) -> dict[int, Tensor]:
    if not isinstance(tensors, list | tuple) or len(tensors) != group.size():
        found = f"{len(tensors)}" if isinstance(tensors, list | tuple) else type(tensors).__name__
        raise InputError(f"{name}: expected a list of {group.size()} tensors, one for each rank, got {found}")
    return {rank: checked(tensor, name) for rank, tensor in enumerate(tensors)}


def _exchange_into(
    group: ProcessGroup, name: str, sent: dict[int, np.ndarray], output: Tensor, lengths: list[int], async_op: bool
) -> Work | None:
    """`_exchange`, where the parts that arrive have these `lengths`, and lie end to end in `output`."""
    if sum(lengths) != checked(output, name).numel():
        raise InputError(f"{name}: the ranks send {sum(lengths)} elements, but the output has shape {output.shape}")
    whole = output.detach().new_empty(output.numel())
    parts = dict(enumerate(whole.split(lengths)))
    after = lambda: store(output, values_of(whole, name))  # noqa: E731
    if work := _exchange(group, name, output._array.dtype.name, sent, parts, async_op, after):
        work._results = [output]
    return work


def barrier(group: Group = None, async_op: bool = False, device_ids: Any = None, timeout: Any = None) -> Work | None:
    """Wait until every rank has come here."""
    if not (group := joined(group, "barrier")):
        return None

    def start(ranks: Any) -> list:
        return ranks.start_reduction(np.zeros(1), "SUM")  # something that `is_completed` can ask about

    work = _run(group, "barrier", None, start, lambda: None, [], async_op or bool(timeout))
    if work and not async_op:
        work.wait(timeout)
    return work if async_op else None


def monitored_barrier(group: Group = None, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
    """`barrier`, which raises after `timeout`."""
    barrier(group, timeout=timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout)


def broadcast(
    tensor: Tensor, src: int | None = None, group: Group = None, async_op: bool = False, group_src: int | None = None
) -> Work | None:
    """Give every rank's `tensor` the values that it has on `src`."""
    if not (group := joined(group, "broadcast")):
        return None
    source = peer(group, src, group_src)
    is_source = source == group.rank()
    flat = (values_of if is_source else room_for)(tensor, "broadcast")

    def start(ranks: Any) -> list:
        return ranks.start_copy(flat.view(np.uint8), source)

    def finish() -> None:
        if not is_source:
            store(tensor, flat)

    return _run(group, "broadcast", (_kind(tensor), source), start, finish, [tensor], async_op)


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False) -> Work | None:
    """Replace each rank's `tensor` by the sum, or another `op`, over all ranks."""
    if not (group := joined(group, "all_reduce")):
        return None
    return _reduce(group, "all_reduce", [tensor], op, tensor, 0, async_op)


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """`all_reduce`, but only the `tensor` of `dst` changes."""
    if not (group := joined(group, "reduce")):
        return None
    target = peer(group, dst, group_dst)
    return _reduce(group, "reduce", [tensor], op, tensor if target == group.rank() else None, 0, async_op, target)


def reduce_scatter(
    output: Tensor, input_list: list[Tensor], op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Give the `output` of rank r the sum, or another `op`, of all ranks' `input_list[r]`."""
    if not (group := joined(group, "reduce_scatter")):
        return None
    own = _one_for_each(input_list, group, "reduce_scatter")[group.rank()]
    if _kind(own) != _kind(checked(output, "reduce_scatter")):
        raise InputError(f"reduce_scatter: this rank's part is {own.dtype} {own.shape}, unlike the output")
    start = sum(x.numel() for x in input_list[: group.rank()])
    return _reduce(group, "reduce_scatter", input_list, op, output, start, async_op)


def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """`reduce_scatter` of an `input` that has the ranks' parts along its first axis: (size * n, ...) gives (n, ...)."""
    if not (group := joined(group, "reduce_scatter_tensor")):
        return None
    if checked(input, "reduce_scatter_tensor").numel() != group.size() * output.numel():
        raise InputError(f"reduce_scatter_tensor: {input.shape} is not {group.size()} parts of shape {output.shape}")
    return reduce_scatter(output, list(input.reshape(group.size(), output.numel())), op, group, async_op)


def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False) -> Work | None:
    """Fill `tensor_list[r]`, on every rank, with the `tensor` of rank r."""
    if not (group := joined(group, "all_gather")):
        return None
    outputs = _one_for_each(tensor_list, group, "all_gather")
    sent = dict.fromkeys(outputs, values_of(tensor, "all_gather"))
    return _exchange(group, "all_gather", [*map(_kind, tensor_list)], sent, outputs, async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """`all_gather` into one tensor: each rank's (n, ...) gives (size * n, ...) or (size, n, ...)."""
    if not (group := joined(group, name := "all_gather_into_tensor")):
        return None
    sent = dict.fromkeys(range(group.size()), values_of(input_tensor, name))
    return _exchange_into(group, name, sent, output_tensor, [input_tensor.numel()] * group.size(), async_op)


all_gather_single, reduce_scatter_single = all_gather_into_tensor, reduce_scatter_tensor


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Fill `gather_list[r]` on `dst`, by default rank 0, with the `tensor` of rank r."""
    if not (group := joined(group, "gather")):
        return None
    target = peer(group, dst, group_dst, 0)
    outputs = _one_for_each(gather_list, group, "gather") if target == group.rank() else {}
    sent = {target: values_of(tensor, "gather")}
    return _exchange(group, "gather", (_kind(tensor), target), sent, outputs, async_op)


def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Fill the `tensor` of rank r with `scatter_list[r]` of `src`, by default rank 0."""
    if not (group := joined(group, "scatter")):
        return None
    source = peer(group, src, group_src, 0)
    inputs = _one_for_each(scatter_list, group, "scatter") if source == group.rank() else {}
    sent = {rank: values_of(x, "scatter") for rank, x in inputs.items()}
    return _exchange(group, "scatter", (_kind(checked(tensor, "scatter")), source), sent, {source: tensor}, async_op)


def all_to_all(
    output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], group: Group = None, async_op: bool = False
) -> Work | None:
    """Fill `output_tensor_list[r]` on rank s with `input_tensor_list[s]` of rank r."""
    if not (group := joined(group, name := "all_to_all")):
        return None
    sent = {rank: values_of(x, name) for rank, x in _one_for_each(input_tensor_list, group, name).items()}
    return _exchange(group, name, sent[0].dtype.name, sent, _one_for_each(output_tensor_list, group, name), async_op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: list[int] | None = None,
    input_split_sizes: list[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all` of two tensors that are cut along their first axes, into equal parts or parts of the given sizes."""
    if not (group := joined(group, name := "all_to_all_single")):
        return None
    size = group.size()

    def parts(tensor: Tensor, sizes: list[int] | None) -> Sequence[Tensor]:
        sizes = sizes or [len(checked(tensor, name)) // size] * size
        if len(sizes) != size or sum(sizes) != len(tensor):
            raise InputError(f"{name}: cannot cut {len(tensor)} rows into {sizes} for {size} ranks")
        return tensor.split(list(sizes))

    sent = {rank: values_of(part, name) for rank, part in enumerate(parts(input, input_split_sizes))}
    return _exchange_into(group, name, sent, output, [x.numel() for x in parts(output, output_split_sizes)], async_op)

"""Collective calls that return their results, and have gradients. Every rank must then make the backward pass."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from autodiff.autograd import Function
from autodiff.core import Tensor
from autodiff.distributed import collectives
from autodiff.distributed.collectives import Group, ReduceOp
from autodiff.distributed.groups import get_rank, get_world_size
from autodiff.ops.namespace import stack

__all__ = ["all_gather", "all_reduce", "all_to_all_single", "broadcast", "reduce", "reduce_scatter"]
functional = sys.modules[__name__]


class _Linear(Function):
    """A linear `call` over the ranks, whose gradient is its `transpose`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Callable, transpose: Callable) -> Tensor:
        ctx.calls = transpose, call
        return call(x)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple:
        return _Linear.apply(g, *ctx.calls), None, None


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None) -> Tensor:
    """The sum of the ranks' tensors, or with `ReduceOp.AVG` their mean."""
    if tensor.requires_grad and op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise NotImplementedError(f"all_reduce has no gradient for {op}: use all_gather, and reduce its results")

    def call(x: Tensor) -> Tensor:
        collectives.all_reduce(x := x.detach().clone(), op, group)
        return x

    return _Linear.apply(tensor, call, call)


def all_gather(tensor: Tensor, group: Group = None) -> tuple[Tensor, ...]:
    """The tensor of each rank. All have the same shape."""

    def gather(x: Tensor) -> Tensor:
        collectives.all_gather_into_tensor(whole := x.new_empty((get_world_size(group), *x.shape)), x, group)
        return whole

    def scatter(whole: Tensor) -> Tensor:
        collectives.reduce_scatter_tensor(x := whole.new_empty(whole.shape[1:]), whole, group=group)
        return x

    return tuple(_Linear.apply(tensor, gather, scatter).unbind())


def reduce_scatter(
    output: Tensor, input_list: Sequence[Tensor], op: ReduceOp = ReduceOp.SUM, group: Group = None
) -> Tensor:
    """On rank r, the sum of all ranks' `input_list[r]`. It is also written into `output`."""
    return output.copy_(all_reduce(stack(list(input_list)), op, group)[get_rank(group)])


def _only_on(rank: int, tensor: Tensor) -> Tensor:
    """The tensor on one rank, and on the others zeros that still lead the backward pass to it."""
    return tensor.masked_fill(tensor.new_full((), get_rank() != rank).bool(), 0)


def broadcast(tensor: Tensor, src: int, group: Group = None) -> Tensor:
    """The tensor of the rank `src`."""
    return all_reduce(_only_on(src, tensor), group=group)


def reduce(tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: Group = None) -> Tensor:
    """On `dst` the sum of the ranks' tensors, and on the others zeros."""
    return _only_on(dst, all_reduce(tensor, op, group))


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: list[int] | None = None,
    input_split_sizes: list[int] | None = None,
    group: Group = None,
) -> Tensor:
    """`distributed.all_to_all_single`, which returns `output`."""

    def exchange(shape: tuple[int, ...], *sizes: Any) -> Callable:
        def call(x: Tensor) -> Tensor:
            collectives.all_to_all_single(y := x.new_empty(shape), x, sizes[0], sizes[1], group)
            return y

        return call

    sizes = output_split_sizes, input_split_sizes
    return output.copy_(_Linear.apply(input, exchange(output.shape, *sizes), exchange(input.shape, *sizes[::-1])))

"""A PyTorch program for several processes, which pickles what each rank computes. It runs on either library.

Usage: torch_program.py FOLDER, under a launcher; or torch_program.py FOLDER N, which spawns N processes.
"""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.libraries.harness import plain


def draw(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))


def reductions(rank, size):
    for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        for dtype in [torch.int64, torch.uint8] + [torch.float32, torch.bfloat16] * (op[0] != "B"):
            dist.all_reduce(
                x := (torch.arange(6).view(2, 3) + rank).to(dtype).t().contiguous(), getattr(dist.ReduceOp, op)
            )
            yield x
    dist.all_reduce(flags := torch.tensor([True, rank == 0, False]))
    dist.all_reduce(number := torch.tensor(rank + 0.5, dtype=torch.float64), dist.ReduceOp.AVG)
    dist.reduce(x := draw(rank, 4), dst=1)
    dist.reduce_scatter_tensor(part := torch.empty(2, 3), draw(rank, 2 * size, 3))
    yield flags, number, x if rank == 1 else None, part


def moves(rank, size):
    dist.broadcast(weight := nn.Parameter(draw(rank, 2, 3)).data, src=1)
    dist.all_gather(everyone := [torch.empty(2) for _ in range(size)], draw(rank, 2))
    dist.all_gather_into_tensor(whole := torch.empty(size * 2, 3), draw(rank, 2, 3))
    dist.gather(torch.tensor(rank), gathered := [torch.tensor(9) for _ in range(size)] if rank == 0 else None)
    dist.scatter(part := torch.empty(3), list(draw(0, size, 3)) if rank == 1 else None, src=1)
    mixed = torch.empty((rank + 1) * size, 2)
    dist.all_to_all_single(mixed, draw(rank, size * (size + 1) // 2, 2), [rank + 1] * size, [*range(1, size + 1)])
    yield weight, everyone, whole, gathered, part, mixed
    works = [dist.all_reduce(x, async_op=True) for x in everyone] + [
        dist.all_gather_into_tensor(whole, weight, async_op=True)
    ]
    yield [work.wait() for work in works[::-1]], works[0].is_completed(), everyone, whole


def objects(rank, size):
    dist.all_gather_object(everyone := [None] * size, {"rank": rank, "x": draw(rank, rank + 1)})
    dist.broadcast_object_list(shared := ["a" * rank, rank], src=1)
    dist.gather_object((rank,), gathered := [None] * size if rank == 0 else None)
    dist.scatter_object_list(own := [None], [f"to {r}" for r in range(size)] if rank == 0 else None)
    yield everyone, shared, gathered, own


def messages(rank, size):
    sending = dist.isend(draw(rank, 100_000), (rank + 1) % size, tag=3)
    yield dist.recv(x := torch.empty(100_000), tag=3), x[-3:], sending.wait()
    calls = [dist.P2POp(dist.isend, x * 2, (rank + 1) % size), dist.P2POp(dist.irecv, x, (rank - 1) % size)]
    yield [work.wait() for work in dist.batch_isend_irecv(calls)], x[:3]
    if rank < 2:
        (dist.recv_object_list if rank else dist.send_object_list)(words := [f"from {rank}"], 1 - rank)
        yield words


def groups(rank, size):
    last, alone = dist.new_group([size - 1, size - 2]), dist.new_group([0])
    yield dist.get_rank(last), dist.get_world_size(last), dist.get_rank(alone), dist.get_backend()
    if rank >= size - 2:
        dist.broadcast(x := draw(rank, 2), src=size - 1, group=last)
        yield x, dist.get_process_group_ranks(last), dist.get_global_rank(last, 0)


def gradients(rank, size):
    x = draw(rank, 3).requires_grad_()
    y = torch.stack(differentiable.all_gather(x)).square().sum(0) * differentiable.all_reduce(x)
    (y * differentiable.broadcast(x, 1) * (rank + 1)).sum().backward()
    yield y, x.grad


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.sometimes, self.never = nn.Linear(6, 6), nn.Linear(2, 2)
        self.register_buffer("unsaved", draw(seed, 3), persistent=False)
        for number, parameter in enumerate(self.parameters()):
            parameter.data = draw(100 * seed + number, *parameter.shape)

    def forward(self, x, uses_all=True):
        x = self.norm(self.first(x)).tanh()
        return self.last(checkpoint(self.sometimes, x, use_reentrant=False) if uses_all else x) + self.unsaved


def training(rank, size):
    data = TensorDataset(draw(1, 23, 4), torch.arange(23) % 3)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))
    model = DistributedDataParallel(Model(rank), find_unused_parameters=True, bucket_cap_mb=1e-4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step, (x, y) in enumerate(loader):
        optimizer.zero_grad()
        with model.no_sync():
            output = model(x * 2)
        nn.functional.cross_entropy(output, y, reduction="sum").backward()
        yield model.module.last.bias.grad.clone()
        nn.functional.cross_entropy(model(x, uses_all=step == rank), y, ignore_index=0).backward()
        optimizer.step()
    yield model.state_dict(), model.module.never.bias.grad, len(list(DataLoader(data, 4)))
    if rank == 1:  # the inner module trains alone
        model.module(x).sum().backward()
    with torch.no_grad():
        yield model.module.last.bias.grad.clone(), model.eval()(x), model.module.norm.running_mean.clone()
    twin = copy.deepcopy(model)
    twin.zero_grad()
    twin(x).square().sum().backward()
    yield twin.module.first.weight.grad


class Recomputed(torch.autograd.Function):
    """A checkpoint as programs write it by hand, with a backward pass inside the backward pass."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach().requires_grad_(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(g)
        return ctx.x.grad, None


def two_models(rank, size):
    class Critic(nn.Sequential):
        def forward(self, x):
            return Recomputed.apply(x, self[0])

    maker, critic = (DistributedDataParallel(x) for x in (Model(0).first, Critic(Model(1).last)))
    critic(maker(draw(rank, 5, 4))).square().mean().backward()
    yield [x.grad for x in (*maker.parameters(), *critic.parameters())]


def synchronized_norm(rank, size):
    """PyTorch has none on the CPU, so there one batch norm sees all the items."""
    model, x = Model(0), draw(2, size * 3, 4)
    if "tapegrad" in torch.__version__:
        model, x = nn.SyncBatchNorm.convert_sync_batchnorm(model), x.chunk(size)[rank]
        wrapped = DistributedDataParallel(model)
    else:
        wrapped = model
    wrapped(x).square().mean().backward()
    yield model.first.weight.grad, model.norm.running_var


def main(rank, folder, size):
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=size)
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = reductions, moves, objects, messages, groups, gradients, training, two_models, synchronized_norm
    found = {part.__name__: [plain(result) for result in part(rank, size)] for part in parts}
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(found))
    dist.barrier()
    dist.destroy_process_group()
    assert not dist.is_initialized()


if __name__ == "__main__":
    if count := sys.argv[2:]:
        if count[1] == "fork" and "tapegrad" not in torch.__version__:
            import torch._dynamo  # once, and not in each rank
        mp.start_processes(main, (sys.argv[1], int(count[0])), int(count[0]), start_method=count[1])
    else:
        main(None, sys.argv[1], None)

"""Ways to start processes and for them to fail. Usage: starting.py SCENARIO FOLDER. It prints "passed" at its end."""

import contextlib
import os
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path

import pytest

import autodiff as ad
import nn
import optim
from autodiff import distributed as dist
from autodiff import multiprocessing as mp
from autodiff.conventions import pytorch
from nn.data import DataLoader, TensorDataset


def fork(function, *args, count=2, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(free.getsockname()[1]))
    return mp.start_processes(function, args, count, start_method="fork", **options)


def trained():
    ad.manual_seed(0)
    model, loader = nn.Linear(3, 1), DataLoader(TensorDataset(ad.randn(11, 3), ad.randn(11, 1)), 4, shuffle=True)
    nn.fit(model, loader, nn.MSELoss(), optim.SGD(model.parameters(), 0.1), 2)
    return model.weight.detach()


def working_rank(rank, alone):
    from autodiff.nn.parallel.plain import DistributedDataParallel

    dist.init_process_group("gloo", rank=rank, world_size=2)
    dist.all_reduce(x := ad.tensor([rank + 1.0]), dist.ReduceOp.MAX)
    dist.all_gather_object(names := [None] * 2, f"rank {rank}")
    assert (x.item(), names) == (2, ["rank 0", "rank 1"])
    model = DistributedDataParallel(nn.Linear(1, 1))
    model(ad.full((rank + 1, 1), 3.0)).sum().backward()
    assert model.module.weight.grad.item() == (3 + 6) / 2
    compiled = ad.compile(model := DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))))
    for step in range(4):
        model.zero_grad()
        with model.no_sync() if step == 2 else contextlib.nullcontext():
            loss = compiled(ad.arange(2.0 + 2 * rank).view(-1, 1)).sum()
        dist.all_reduce(loss)  # which has no gradient
        loss.backward()
        assert model.module[1].bias.grad.item() == (2 + 2 * rank if step == 2 else 3), step
    assert ad.allclose(trained(), alone, atol=1e-6)

    with pytest.raises(dist.DistError, match="both in all_reduce, but on other shapes"):
        dist.all_reduce(ad.ones(rank + 1))
    with pytest.raises(dist.DistError, match="rank 0 is in barrier while rank 1 is in broadcast"):
        dist.broadcast(x, 0) if rank else dist.barrier()
    for length, message in (1, "4 bytes have arrived for a tensor of 8"), (3, "more than the 8 bytes"):
        if rank:
            dist.send(ad.ones(length), 0)
        else:
            with pytest.raises(dist.DistError, match=message):
                dist.recv(ad.ones(2), 1)
    dist.destroy_process_group()
    dist.init_process_group("gloo", rank=rank, world_size=2)
    hasty = dist.new_group(timeout=timedelta(seconds=0.3))
    if rank == 0:
        with pytest.raises(dist.DistError, match="timed out"):
            dist.barrier(hasty)
    dist.barrier()
    if rank == 0:
        with pytest.raises(dist.DistError, match="rank 1 has ended while rank 0 is in barrier"):
            dist.barrier()


def working(folder):
    fork(working_rank, trained())


def failing_rank(rank, how):
    if rank == 0:
        signal.pause()
    os.kill(os.getpid(), signal.SIGKILL) if how == "kill" else sys.exit(3) if how == "exit" else 1 / 0


def hogwild(rank, model, queue, halves):
    with ad.no_grad():
        model.bias[rank] = halves[rank][0] = rank + 1
    with pytest.raises(ValueError, match="WORLD_SIZE is not set"):  # or each would train alone
        dist.init_process_group()
    queue.put(ad.full((2,), rank))


def processes(folder):
    with pytest.raises(mp.ProcessRaisedException, match=r"(?s)Process 1 .*ZeroDivisionError"):
        fork(failing_rank, "raise")
    for how, message in ("kill", "signal SIGKILL"), ("exit", "exit code 3"):
        with pytest.raises(mp.ProcessExitedException, match=f"process 1 terminated with {message}"):
            fork(failing_rank, how)
    model, queue = nn.Linear(1, 2).share_memory(), mp.get_context("spawn").SimpleQueue()
    pytorch.shares_arguments, whole = True, ad.zeros(4)
    mp.spawn(hogwild, (model, queue, whole.chunk(2)), 2)
    assert whole.tolist() == [1, 0, 2, 0]
    assert model.bias.tolist() == [1, 2] and sorted(queue.get().tolist() for _ in "ab") == [[0, 0], [1, 1]]


def launched(folder):
    """Native `fit` under our launcher, with no call to set up."""
    weight = trained()
    assert nn.parallel.get_world_size() == 2 and ad.equal(*nn.parallel.gather(weight))
    if sys.argv[3:] == ["fail"]:
        sys.exit(5) if nn.parallel.get_rank() else signal.pause()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
    print("passed")

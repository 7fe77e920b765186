"""What one process can check of parallel training."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from nn.data import DataLoader, DistributedSampler, default_collate
from nn.data.sharding import emptied
from nn.parallel.buckets import lay_out


@pytest.mark.parametrize("drop_last", [False, True])
def test_distributed_sampler_is_pytorchs_without_the_repeats(torch, drop_last):
    options = {"shuffle": False, "drop_last": drop_last}
    for rank in range(3):
        theirs = list(torch.utils.data.DistributedSampler(range(10), 3, rank, **options))
        ours = DistributedSampler(range(10), 3, rank, **options)
        assert list(ours) == theirs[: len(ours)]
        assert len(theirs) - len(ours) == (rank > 0 and not drop_last)


def test_loaders_with_distributed_samplers_give_each_item_once_in_equally_many_batches():
    orders = []
    for epoch in range(2):
        loaders = [DataLoader(range(13), 2, sampler=DistributedSampler(range(13), 3, rank)) for rank in range(3)]
        for loader in loaders:
            loader.sampler.set_epoch(epoch)
        batches = [[batch.tolist() for batch in loader] for loader in loaders]
        assert [[*map(len, own)] for own in batches] == [[2, 2, 1], [2, 2, 0], [2, 2, 0]]
        assert [*map(len, loaders)] == [3] * 3
        assert [sum(own, []) for own in batches] == [list(loader.sampler) for loader in loaders]  # noqa: RUF017
        orders.append([index for own in batches for batch in own for index in batch])
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(13))


def test_an_emptied_batch_keeps_its_form():
    images, fields = emptied(default_collate([(np.ones((2, 3)), {"name": "a", "pair": (1, 2.0)})]))
    assert (images.shape, fields["name"], [x.shape for x in fields["pair"]]) == ((0, 2, 3), [], [(0,), (0,)])
    images, targets = emptied(default_collate([(np.ones((3, 4, 4)), {"boxes": np.ones((2, 4))})]))
    assert (images[0].shape, targets[0]["boxes"].shape) == ((3, 4, 4), (2, 4))


def test_buckets_hold_one_dtype_and_leave_in_the_order_that_they_fill():
    single, double, half = map(np.dtype, "fde")
    kinds = ((2,), double), ((3, 4), single), ((), half), ((20,), single), ((0,), single)
    buckets = [(bucket.dtype, bucket.members, bucket.length) for bucket in lay_out(kinds, 100)]
    assert buckets == [(double, [0], 3), (single, [1, 2, 3], 36), (single, [4], 1)]


def test_conversion_keeps_state_and_results_and_the_wrapper_has_pytorchs_keys():
    model, x = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Sequential(nn.BatchNorm2d(3), nn.ReLU())), ad.randn(4, 2, 3, 3)
    expected, state = model(x), model.state_dict(keep_vars=True)
    wrapped = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))
    assert type(model[1][0]) is nn.SyncBatchNorm
    assert ad.allclose(wrapped(x), expected, atol=1e-6)
    assert all(wrapped.state_dict(keep_vars=True)[f"module.{key}"] is member for key, member in state.items())


@pytest.mark.parametrize(
    ("variable", "is_child", "message"),
    [
        ("SLURM_STEP_NUM_TASKS", False, "one of 2 processes, which need mpi4py"),
        ("TORCHELASTIC_RUN_ID", True, "a child of a rank"),
        ("PMI_SIZE", True, "a child of a rank"),
    ],
)
def test_a_process_that_cannot_join_trains_nothing(monkeypatch, variable, is_child, message):
    monkeypatch.setenv(variable, "2")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("TAPEGRAD_RANK_PROCESS", str(os.getpid() + is_child))
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    model = nn.Linear(1, 1)
    with pytest.raises((ImportError, RuntimeError), match=f"{message}.*parallel=False"):
        nn.fit(model, [(ad.ones(1, 1),) * 2], nn.MSELoss(), optim.SGD(model.parameters(), 0.1))
    assert model.weight.grad is None
    before = model.weight.item()
    nn.fit(model, [(ad.ones(1, 1),) * 2], nn.MSELoss(), optim.SGD(model.parameters(), 0.1), parallel=False)
    assert model.weight.item() != before


SLURM_TASK = """
import os, subprocess, sys

os.environ.update(SLURM_TASK_PID=str(os.getpid()), SLURM_PTY_PORT="1", SLURM_STEP_NUM_TASKS="4")
command = [sys.executable, "-c", "from nn.distributed import ranks; print(ranks.launched())"]
for variables, group in eval(sys.argv[1]):
    subprocess.run(command, env=os.environ | variables, process_group=group, check=True)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs sessions and process groups")
@pytest.mark.parametrize(
    ("has_terminal", "commands", "sizes"),
    [
        (True, [({"PMI_SIZE": "4"}, 0), ({"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}, 0), ({}, None)], ["1", "2", "4"]),
        (False, [({}, 0)], ["4"]),
    ],
    ids=["typed, under mpiexec, and in a script", "under another srun"],
)
def test_a_command_in_the_shell_of_srun_is_alone(has_terminal, commands, sizes):
    task, root = [sys.executable, "-c", SLURM_TASK, repr(commands)], Path(ad.__file__).parents[1]
    assert subprocess.check_output(task, cwd=root, start_new_session=has_terminal, text=True).split() == sizes


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: DistributedSampler([1], 2, 2), "below num_replicas"),
        (lambda: DataLoader([1], None, shard=True), "needs a batch_size"),
        (lambda: nn.parallel.DistributedDataParallel(nn.ReLU(), bucket_cap_mb=0), "above 0"),
        (lambda: nn.parallel.weigh(-1), "at least 0"),
        (lambda: nn.SyncBatchNorm(2, process_group="some"), "must be a ProcessGroup"),
        (lambda: nn.SyncBatchNorm.convert_sync_batchnorm(type("Own", (nn.BatchNorm1d,), {})(2)), "subclasses"),
    ],
)
def test_bad_arguments(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()

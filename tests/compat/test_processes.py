"""The paths and the lone behaviour of `torch.distributed`, `torch.multiprocessing` and the profiler."""

import pytest

pytestmark = pytest.mark.aliased


def test_inner_paths():
    import torch
    from torch.autograd.profiler import record_function
    from torch.distributed.distributed_c10d import _get_default_group
    from torch.distributed.nn.functional import all_gather
    from torch.multiprocessing.spawn import ProcessRaisedException
    from torch.nn.parallel.distributed import DistributedDataParallel

    assert (
        callable(torch.multiprocessing.spawn) and torch.multiprocessing.ProcessRaisedException is ProcessRaisedException
    )
    assert (
        record_function is torch.profiler.record_function and all_gather is torch.distributed.nn.functional.all_gather
    )
    assert DistributedDataParallel is torch.nn.parallel.DistributedDataParallel and callable(_get_default_group)


def test_the_wrapper_and_the_sampler_need_a_group(tmp_path):
    import torch
    import torch.distributed as dist

    uses = (
        lambda: torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)),
        lambda: torch.utils.data.DistributedSampler("abc"),
    )
    for use in uses:
        with pytest.raises(ValueError, match="init_process_group"):
            use()
    dist.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        model, sampler = (use() for use in uses)
        model(torch.ones(3, 2)).sum().backward()
        assert model.module.bias.grad.item() == 3 and sorted(sampler) == [0, 1, 2]
        assert list(model.state_dict()) == ["module.weight", "module.bias"]
    finally:
        dist.destroy_process_group()


def test_asking_mpi_for_its_size_does_not_start_it():
    import sys

    pytest.importorskip("mpi4py")
    from mpi4py import MPI

    assert (MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()) == (0, 1) and "mpi4py.MPI" not in sys.modules

"""Process groups without mpiexec: alone, spawned, and under the launcher."""

import socket
import sys
from datetime import timedelta

import pytest

import autodiff as ad
from autodiff import distributed as dist

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks, and needs MPICH's protocol")
RUN = "-m", "autodiff.distributed.run", "--nproc_per_node=2"


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    dist.init_process_group("gloo", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_lone_process_needs_no_mpi(alone):
    x, whole, parts, objects = ad.arange(4.0), ad.zeros(1, 4), [ad.zeros(4)], [None]
    dist.all_reduce(x, async_op=True).wait()
    dist.all_gather_into_tensor(whole, x)
    dist.all_gather(parts, x)
    dist.all_gather_object(objects, {"a": 1})
    dist.barrier()
    assert x.tolist() == whole[0].tolist() == parts[0].tolist() == [0, 1, 2, 3] and objects == [{"a": 1}]
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (0, 1, "gloo")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: dist.init_process_group(), "twice"),
        (lambda x: dist.all_reduce([x]), "expected a tensor"),
        (lambda x: dist.all_reduce(x, "sum"), "must be a ReduceOp"),
        (lambda x: dist.all_reduce(x, dist.ReduceOp.BAND), "does not apply"),
        (lambda x: dist.all_gather([x, x], x), "list of 1 tensors"),
        (lambda x: dist.all_gather([x.double()], x), "own part has"),
        (lambda x: dist.broadcast(x, 1), "not part of the group"),
        (lambda x: dist.send(x, 0), "with itself"),
        (lambda x: dist.new_group([0, 0]), "different ranks"),
    ],
)
def test_bad_calls(alone, mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake(ad.ones(2))


@needs_fork
def test_ranks_that_cannot_meet_say_why(monkeypatch, tmp_path):
    pytest.importorskip("mpi4py")
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)

    def refused(message, url=None, rank=0):
        with pytest.raises((ValueError, RuntimeError), match=message):
            dist.init_process_group("gloo", url, timedelta(seconds=0.2), 2, rank)
        assert not dist.is_initialized()

    monkeypatch.delenv("MASTER_ADDR", raising=False)
    refused("MASTER_ADDR is not set")
    refused("rank must be", rank=2)
    refused("tcp://HOST:PORT", "tcp://127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused("another MASTER_PORT", url := f"tcp://127.0.0.1:{taken.getsockname()[1]}")
        refused("not all 2 ranks came", url, 1)
    (notes := tmp_path / "notes").write_text("mine")
    refused("holds other data", f"file://{notes}")
    assert notes.read_text() == "mine"
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    refused("tapegrad -m torch.distributed.run")


@needs_fork
@pytest.mark.parametrize("scenario", ["working", "processes"])
def test_spawned_processes(launch, tmp_path, scenario):
    status, output = launch(1, "starting.py", scenario, tmp_path)
    assert status == 0 and "passed" in output, output


@needs_fork
def test_the_launcher_joins_a_native_script_and_ends_all_ranks_with_one(launch, tmp_path):
    status, output = launch(1, *RUN, "starting.py", "launched", tmp_path, "fail")
    assert status == 5 and "rank 1 has ended with status 5" in output, output

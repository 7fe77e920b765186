"""Under a real mpiexec, 2 and 3 ranks follow a lone process, and end together."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.kernels.usable_cores import usable_cores
from autodiff.trees import leaves, map_leaves
from nn.train import checkpoints

REFUSALS = {
    "shapes": "its shapes or dtypes differ",
    "steps": "rank 0 is at a barrier while rank 1 is adding up tensors",
    "split": "of other data sets",
    "sampled split": "the same data set, split and order",
    "order": "the same data set, split and order",
    "scored stream": "the same data set, split and order",
    "no backward": "yet called no backward",
    "one value": "more than one value per channel",
    "graph": "create_graph=True",
    "compiled module": "compile the whole step",
    "unused": "static_graph=True",
    "grown": "has gained ['3.weight', '3.bias']",
    "unwrapped": "is in no DistributedDataParallel",
    "rates": "other settings or learning rates",
    "separate": "parallel=False is not possible",
}
# Rank 0 is what the others compare themselves with.
REFUSALS_OF_OTHERS = {"drift": "2.weight differs between ranks 0 and", "own files": "seems to hold other items"}


def assert_same(found, expected, tolerance, name):
    assert map_leaves(lambda _: None, found) == map_leaves(lambda _: None, expected), name
    for pair in zip(leaves(found), leaves(expected), strict=True):
        np.testing.assert_allclose(*map(np.asarray, pair), tolerance, tolerance, equal_nan=False, err_msg=name)


@pytest.mark.parametrize("sizes", [[2], pytest.param([2, 3], marks=pytest.mark.large)], ids=["2", "3"])
def test_ranks_follow_a_lone_process(sizes, launch, tmp_path, subtests):
    for size in (1, *sizes):
        status, output = launch(size, "scenarios.py", tmp_path, **({"OMP_NUM_THREADS": "1"} if size == 1 else {}))
        assert (status, output.count("Traceback")) == (0, 0), output
    alone = ad.load(tmp_path / "0 of 1")
    assert not alone.pop("imported")
    assert alone["fit_with_early_stopping"][1]
    assert alone["parameters_unused_on_some_ranks"][1]
    assert min(score for name, score in alone["scores_of_the_whole_data_set"].items() if name != "loss") > 0
    for size in sizes:
        results = [ad.load(tmp_path / f"{rank} of {size}") for rank in range(size)]
        for name, expected in alone.items():
            with subtests.test(name, ranks=size):
                assert_same(results[0][name], expected, 1e-10, name)
                for other in results[1:]:
                    assert_same(other[name], results[0][name], 0, name)
    results = [ad.load(tmp_path / f"{rank} of 2") for rank in range(2)]
    with subtests.test("refusals"):
        for parts, result in zip((REFUSALS, REFUSALS | REFUSALS_OF_OTHERS), results, strict=True):
            assert result["refusals"].keys() == parts.keys()
            assert {name: text for name, text in result["refusals"].items() if parts[name] not in text} == {}
    with subtests.test("refused losses"):
        for result in results:
            assert {part: text for part, text in result["refused losses"].items() if part not in text} == {}
    with subtests.test("float16"):
        (first, unbroken, resumed), (_, on_other_rank, _) = (result["float16"] for result in results)
        assert ad.equal(unbroken, resumed) and ad.equal(unbroken, on_other_rank) and not ad.equal(unbroken, first)
    with subtests.test("in step"):
        check_in_step([result["in step"] for result in results])


def check_in_step(results):
    assert len({result.pop("mask").numpy().tobytes() for result in results}) == len(results)
    for result in results:
        assert_same(result, results[0], 0, "state")
        assert_same(result["state, compiled=True"], result["state, compiled=False"], 1e-10, "compiled")
        assert result["state, compiled=False"]["1.running_mean"].abs().min() > 0
        assert result["threads"] == max(1, usable_cores() // len(results))
        assert result["items without gradients"] == 23
        assert result["overlapped"] == 3  # the buffers, and the last layer's two buckets


@pytest.mark.parametrize(
    ("how", "message", "steps"),
    [
        ("exception", "rank 1 of 2 ends all ranks: ValueError", 4),
        ("empty", "InputError, in a batch with no item for it", None),
        ("exit", "rank 0 is averaging gradients while rank 1 is exiting", 4),
        ("kill", "signal 9", 4),
        ("interrupt", "ends all ranks: KeyboardInterrupt", 5),
        ("early", "no data on this host", None),
    ],
)
def test_one_rank_ends_all_and_leaves_a_whole_checkpoint(launch, tmp_path, how, message, steps):
    status, output = launch(2, "ending.py", how, tmp_path / "run")
    assert status != 0
    assert message in output
    if how == "exception":
        assert output.count("ends all ranks") == 1
    if steps:
        assert checkpoints.read(tmp_path / "run")["extra"]["fit"]["steps"] == steps
        assert output.count(" 0/5 ") == 1  # one progress bar


def test_an_mpi_that_sees_another_number_of_processes_trains_nothing(launch, tmp_path):
    status, output = launch(1, "ending.py", "never", tmp_path / "run", OMPI_COMM_WORLD_SIZE="2")
    assert status != 0
    assert "has started 2 processes, but MPI sees 1" in output
    assert not (tmp_path / "run").exists()

"""PyTorch's programs for several processes, under each way of starting them, against PyTorch on gloo."""

import pickle

import pytest

from tests.libraries.harness import difference, require

ALIAS = "-m", "autodiff", "-q"
RUN = "-m", "torch.distributed.run", "--standalone"
large = pytest.mark.large


def results(launch, folder, ranks, *arguments):
    status, output = launch(ranks, *(str(x).replace("FOLDER", str(folder)) for x in arguments), GLOO_SOCKET_IFNAME="lo")
    assert status == 0, output
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.pickle"))]


@pytest.fixture(scope="module")
def on_gloo(launch, tmp_path_factory):
    require("torch")
    return results(launch, tmp_path_factory.mktemp("gloo"), 1, "torch_program.py", "FOLDER", 3, "fork")


@large
@pytest.mark.parametrize(
    ("ranks", "arguments"),
    [
        (1, [*RUN, "--nproc_per_node=3", "torch_program.py", "FOLDER"]),
        (1, ["torch_program.py", "FOLDER", 3, "spawn"]),
        (1, ["torch_program.py", "FOLDER", 3, "fork"]),
        (3, ["torch_program.py", "FOLDER"]),
    ],
    ids=["run", "spawn", "fork", "mpiexec"],
)
def test_three_ranks_compute_what_they_do_on_gloo(launch, on_gloo, tmp_path, ranks, arguments):
    ours = results(launch, tmp_path, ranks, *ALIAS, *arguments)
    assert len(ours) == 3
    print(f"largest difference {difference(ours, on_gloo, 1e-5):.1e}")

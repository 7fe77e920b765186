"""Workers that start afresh, as all do on macOS and Windows."""

import contextlib
import multiprocessing
import socket
import subprocess
import sys

import pytest

NOTEBOOK = """
import collections, multiprocessing, sys
from nn.data import DataLoader, Dataset

Pair, scale = collections.namedtuple("Pair", "x y"), 10
class Bad(Exception): pass
class Cell(Dataset):
    def __init__(self): self.reads = multiprocessing.get_context(sys.argv[1]).Value("i")
    def __len__(self): return 2
    def __getitem__(self, index):
        self.reads.value += 1
        if index: raise Bad
        return Pair(scale, 1)

cell = Cell()
batches = iter(DataLoader(cell, num_workers=1, collate_fn=lambda items: items[0], multiprocessing_context=sys.argv[1]))
first = next(batches)
try:
    next(batches)
except Bad:
    print(first, type(first) is Pair, cell.reads.value)
"""


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.large)])
def test_a_data_set_that_no_import_would_find(method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system has no {method}")
    done = subprocess.run([sys.executable, "-c", NOTEBOOK, method], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("Pair(x=10, y=1) True 2\n", "")


NO_CHOICE = """
import multiprocessing, autodiff as ad, nn, optim

list(nn.data.DataLoader([1], num_workers=1, collate_fn=lambda items: items, multiprocessing_context="spawn"))
model = nn.Linear(1, 1)
nn.fit(model, [(ad.ones(1, 1),) * 2], nn.MSELoss(), optim.SGD(model.parameters(), 0.1), progress=False)
assert multiprocessing.get_start_method(allow_none=True) is None
"""


def test_neither_spawning_nor_fit_sets_the_start_method():
    """From Python 3.14 that would be forkserver, under which a script needs a guard."""
    subprocess.run([sys.executable, "-c", NO_CHOICE], timeout=120, check=True)


STUCK = """
import socket, sys, time
from nn.data import DataLoader

def hang(items, port=int(sys.argv[1])):
    with socket.create_connection(("127.0.0.1", port)):
        time.sleep(120)

list(DataLoader([1], num_workers=1, collate_fn=hang, multiprocessing_context="spawn"))
"""


def test_a_busy_worker_ends_when_its_parent_is_killed():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        with subprocess.Popen([sys.executable, "-c", STUCK, str(server.getsockname()[1])]) as parent:
            try:
                worker, _ = server.accept()
            finally:
                parent.kill()
    with worker, contextlib.suppress(ConnectionResetError):  # which is how Windows reports the end
        worker.settimeout(60)
        assert worker.recv(1) == b""

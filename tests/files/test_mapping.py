"""Large files are mapped, and nothing that then happens to a file or to its tensors reaches the other."""

import subprocess
import sys

import pytest

# In a process of its own, since a mistake here kills it, and since nothing is mapped beside the real PyTorch.
PROGRAM = """
import gc, os, shutil, subprocess, sys, time
import autodiff as ad
from autodiff.ops.shape import mapping
from autodiff.serialization import save_pytorch

mapping.LEAST_MAPPED_BYTES, mapping._POLL_SECONDS = 2**16, 0.01
path, other = sys.argv[1] + "/weights", sys.argv[1] + "/other"
ad.save(0, other)
is_mapped = lambda: path in open("/proc/self/maps").read()
values = list(range(30000))

def in_child(x):
    started, go = os.pipe(), os.pipe()
    if not (child := os.fork()):
        os.write(started[1], b"1"), os.read(go[0], 1)
        os._exit(x.tolist()[1:] != values[1:])
    os.read(started[0], 1), os.truncate(path, 0), os.write(go[1], b"1")
    assert os.waitpid(child, 0)[1] == 0

def over_itself(x):
    with open(path, "wb") as file:
        save(x, file)
    assert ad.load(path, mmap=False).tolist() == x.tolist()

for save, events in [
    (ad.save, [over_itself]),
    (save_pytorch, [lambda x: save(x + 1, path), lambda x: os.remove(path), lambda x: shutil.copy(other, path),
                    lambda x: subprocess.run(["cp", other, path], check=True), in_child, over_itself]),
]:
    for event in events:
        save(ad.tensor(values), path)
        assert ad.load(path, mmap=False).tolist() == values and not is_mapped()
        x = ad.load(path)
        if not is_mapped() and mapping._lease(os.open(path, os.O_RDONLY)) is None:
            sys.exit("no leases")
        assert is_mapped()
        x[0] = -1
        assert ad.load(path, mmap=False).tolist() == values
        event(x)
        assert x.tolist() == [-1, *values[1:]]
        del x
        gc.collect()
for _ in range(3000):
    if mapping._leases:
        time.sleep(0.01)
assert not mapping._leases
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, files are read")
def test_mapped_tensors_outlive_their_file(tmp_path):
    result = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True)
    if result.stderr == "no leases\n":
        pytest.skip("this file system gives no leases, so files are read")
    assert result.returncode == 0, result.stderr

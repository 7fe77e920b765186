import io
import subprocess
import sys
from pathlib import Path

import pytest

import autodiff as ad
from autodiff.serialization import LoadError, save_pytorch
from tests.files.test_pytorch_files import repacked, written


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("rounds", [200, pytest.param(10_000, marks=pytest.mark.large)])
def test_fuzzed_files_load_or_raise_within_caps(rounds):
    command = [sys.executable, "-m", "tests.files.fuzz", str(rounds)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr


def test_altered_values_and_sizes_are_noticed():
    content = written(save_pytorch, ad.tensor(list(b"abcdef"), dtype=ad.uint8)).getvalue()
    with pytest.raises(LoadError, match="data/0 does not match its checksum"):
        ad.load(io.BytesIO(content.replace(b"abcdef", b"abcdeg")))
    with pytest.raises(LoadError, match="does not have the size of its storage"):
        ad.load(io.BytesIO(repacked({"data/0": bytes(4)}, ad.ones(2))))


def test_bools_are_zero_or_one():
    flags = ad.load(io.BytesIO(repacked({"data/0": b"\x00\x07\xff"}, ad.zeros(3, dtype=ad.bool))))
    assert flags.numpy().tobytes() == b"\x00\x01\x01"

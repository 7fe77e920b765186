"""The kernel tests again, compiled for CPUs with narrower vectors and fewer registers than this one may have."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from autodiff.kernels.cpu.simd.target import TARGET

HERE = Path(__file__).parent
SAME_ON_EVERY_TARGET = "test_buffers", "test_runtime", "test_target"
ALL = sorted(path.name for path in HERE.glob("test_*.py") if not path.name.startswith(SAME_ON_EVERY_TARGET))
A_FEW = (
    "test_matmul.py::test_random_shapes_and_layouts",
    "test_convolution.py::test_winograd_with_any_padding_and_channels",
    "test_softmax.py::test_cross_entropy",
)
AVX2, SSE2 = ("haswell", "+avx,+avx2,+fma", 32), ("x86-64", "+sse2", 16)
SCRIPT = """
import sys, pytest
from autodiff.kernels.cpu.simd.target import TARGET
assert TARGET.vector_bytes == int(sys.argv[1]), TARGET
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


@pytest.mark.skipif(not TARGET.is_x86, reason="the targets are x86 CPUs")
@pytest.mark.parametrize(
    ("target", "tests"),
    [
        pytest.param(AVX2, A_FEW, id="avx2-a-few"),
        pytest.param(AVX2, ALL, id="avx2", marks=pytest.mark.large),
        pytest.param(SSE2, ALL, id="sse2", marks=pytest.mark.large),
    ],
)
def test_kernels_on_a_narrower_target(target, tests):
    cpu, features, width = target
    if width >= TARGET.vector_bytes:
        pytest.skip("this CPU's own vectors are no wider")
    environment = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", SCRIPT, str(width), *(f"{HERE}/{test}" for test in tests)]
    done = subprocess.run(command, cwd=HERE.parents[1], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr

"""Kernels in the object format of macOS, which LLVM can also load on ARM Linux."""

import sys

import pytest

from autodiff.kernels.cpu.simd.target import TARGET
from tests.kernels.processes import run

SCRIPT = r"""
import ctypes, re
import llvmlite.binding as llvm

assert "autodiff.kernels.cpu.simd.target" not in sys.modules
llvm.get_process_triple = llvm.get_default_triple = lambda: "arm64-apple-darwin24.0.0"
from autodiff.kernels.cpu.jit import back_end

def load_as_on_macos(code, symbol, load=back_end.load, process=ctypes.CDLL(None)):
    # Only there does LLVM drop the leading underscore of a name that it looks for in the process.
    for name in map(bytes.decode, re.findall(rb"\0_(\w+)", code)):
        if hasattr(process, name):
            llvm.add_symbol(f"_{name}", ctypes.cast(process[name], ctypes.c_void_p).value)
    return load(code, symbol)

back_end.load = load_as_on_macos
work()
from autodiff import tensor

np.testing.assert_allclose(tensor(x / -x.size).exp().numpy(), np.exp(x / -x.size), rtol=1e-6)
print(workers())
"""


@pytest.mark.skipif(not TARGET.is_arm or sys.platform != "linux", reason="needs ARM Linux")
def test_kernels_for_apple_silicon_run_cold_and_from_the_cache(tmp_path):
    assert run(SCRIPT, tmp_path)[0] == "1"
    assert {path.read_bytes()[:4] for path in tmp_path.rglob("*.o")} == {b"\xcf\xfa\xed\xfe"}
    assert run(SCRIPT, tmp_path) == ("1", [])

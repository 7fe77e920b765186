"""What the record of the target makes of the environment, and of the operating system's caches."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from autodiff.kernels.cpu.simd import caches, target

VARIABLES = "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"
on_x86 = pytest.mark.skipif(not target.TARGET.is_x86, reason="the features are x86's")


@pytest.fixture
def chosen(monkeypatch):
    """chosen(name, features, avx) is the record under those variables, on a host with AVX-512."""
    host = dict.fromkeys(["64bit", "sse2", "avx", "avx2", "avx512f", "avx512vl", "f16c", "fma", "vaes"], True)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "icelake-server")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(host))

    def choose(*values):
        for variable, value in zip(VARIABLES, values, strict=True):
            monkeypatch.delenv(variable, raising=False) if value is None else monkeypatch.setenv(variable, value)
        return target.chosen_target()

    return choose


@on_x86
@pytest.mark.parametrize(
    ("values", "width"),
    [
        ((None, None, None), 64),
        ((None, None, "1"), 64),
        ((None, None, "0"), 16),  # VAES needs AVX2, and would switch it on again
        (("generic", None, None), 16),
        (("haswell", None, None), 64),  # the host's features still count
        (("haswell", "", None), 32),
        (("haswell", "+avx,+avx2,+fma", "0"), 32),  # named features are taken as they are
        ((None, "-avx512f", None), 32),
        ((None, "+avx512f,-avx2", None), 16),
        ((None, "+avx2", None), 64),  # the host's name brings the rest
        (("x86-64", "+avx512vl", None), 64),
        (("x86-64", "+avx", None), 16),
    ],
)
def test_numbas_variables_choose_the_vectors(chosen, values, width):
    found = chosen(*values)
    assert (found.cpu, found.vector_bytes) == (values[0] or "icelake-server", width)
    assert (found.registers, found.has_mask_registers) == ((32, True) if width == 64 else (16, False))


@on_x86
@pytest.mark.parametrize(
    ("name", "features", "multiplies"),
    [
        ("znver4", "", True),
        ("diamondrapids", "", True),
        ("znver4", "-avx512bw", False),
        ("icelake-server", "", False),
        ("arrowlake", "", False),  # it can only round
    ],
)
def test_which_cpus_multiply_bfloat16(chosen, name, features, multiplies):
    assert chosen(name, features, None).has_bfloat16 == multiplies


@on_x86
def test_kernels_run_where_avx_is_switched_off():
    """An AVX-512 instruction in code for a CPU without it would abort the process."""
    source = "import autodiff as ad; print(ad.zeros(10001).exp().numpy().sum())"
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    options = {"env": environment | {"NUMBA_ENABLE_AVX": "0"}, "cwd": Path(__file__).parents[2], "text": True}
    assert subprocess.check_output([sys.executable, "-c", source], **options).strip() == "10001.0"


@pytest.mark.parametrize(
    ("reported", "sizes"),
    [
        ([("Instruction", 1, "64K", "11"), ("Data", 1, "32K", "11"), ("Unified", 2, "512K", "11")], (32, 512)),
        ([("Data", 1, "32K", "00,01"), ("Unified", 2, "2048K", "03,03"), ("Unified", 3, "9216K", "ff,ff")], (32, 512)),
        ([("Data", 1, None, "1"), ("Unified", 2, None, "1")], (64, 1024)),
        ([], (64, 1024)),
    ],
    ids=["two threads to a core", "four cores to an L2", "no sizes", "no caches"],
)
def test_a_cores_share_of_the_caches_that_linux_reports(tmp_path, monkeypatch, reported, sizes):
    for index, values in enumerate(reported):
        (tmp_path / f"index{index}").mkdir()
        for name, value in zip(("type", "level", "size", "shared_cpu_map"), values, strict=True):
            if value:
                (tmp_path / f"index{index}" / name).write_text(f"{value}\n")
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(caches, "_LINUX_CACHES", tmp_path)
        meanwhile.setattr(sys, "platform", "linux")
        found = caches.cache_sizes()
    assert found == (sizes[0] << 10, sizes[1] << 10)


def test_this_machines_caches_are_plausible():
    assert 8 << 10 <= target.TARGET.l1_bytes <= target.TARGET.l2_bytes <= 64 << 20


def test_no_kernel_compiles_in_a_size_of_the_caches():
    for path in Path(target.__file__).parents[1].rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.endswith(".blocking"):
                assert {alias.name for alias in node.names} <= {"TILES", "CHANNELWISE_TILES", "DOT_TILES"}, path
            if isinstance(node, ast.FunctionDef) and {"kernel", "helper"} & {*map(ast.unparse, node.decorator_list)}:
                assert "blocking" not in {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}, node.name

"""The default thread count, on imitations of other machines."""

import ctypes
import os
import sys
from types import SimpleNamespace

import pytest

from autodiff.kernels import cores, usable_cores


@pytest.fixture
def linux(tmp_path, monkeypatch):
    """linux(allowed, files) gives the default on 16 cores, whose CPUs n and n + 16 are one core."""

    def default(allowed=range(32), files=(), topology=True):
        siblings = {
            f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 16},{cpu % 16 + 16}"
            for cpu in range(32 if topology else 0)
        }
        for name, text in (siblings | dict(files)).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        with monkeypatch.context() as meanwhile:
            meanwhile.setattr(usable_cores, "_ROOT", tmp_path)
            meanwhile.setattr(sys, "platform", "linux")
            meanwhile.setattr(os, "sched_getaffinity", lambda process: set(allowed), raising=False)
            return cores.default_threads.__wrapped__()

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return default


@pytest.mark.parametrize(("allowed", "wanted"), [(range(32), 16), (range(8), 8), ([0, 1, 16, 17], 2), ([5, 21], 1)])
def test_the_threads_of_one_core_count_once(linux, allowed, wanted):
    assert linux(allowed) == wanted


def test_without_a_topology_each_cpu_is_a_core(linux):
    assert linux(range(6), topology=False) == 6


@pytest.mark.parametrize(
    ("groups", "files", "wanted"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "125000 50000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "2400000 100000"}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "500000 100000", "a/cpu.max": "max 100000", "d/cpu.max": "1 1"}, 5),
        ("0::/a/b", {"a/b/cpu.max": "500000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("3:cpu,cpuacct:/docker/1f\n0::/", {"cpu/cpu.cfs_quota_us": "600000", "cpu/cpu.cfs_period_us": "100000"}, 6),
        ("4:cpuset:/a\n3:cpu:/b", {"cpu/a/cpu.cfs_quota_us": "1000", "cpu/a/cpu.cfs_period_us": "1000"}, 16),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("nonsense", {"cpu.max": ""}, 16),
    ],
)
def test_the_least_quota_of_the_groups_above_the_process_holds(linux, groups, files, wanted):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert linux(files=files | {"proc/self/cgroup": groups}) == wanted


@pytest.mark.parametrize(("asked", "wanted"), [("3", 3), ("24", 24), ("99", 32), ("0", 16), ("", 16), ("many", 16)])
def test_omp_num_threads_may_ask_for_up_to_every_logical_cpu(linux, monkeypatch, asked, wanted):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert linux() == wanted


@pytest.mark.parametrize(("figures", "wanted"), [({b"hw.perflevel0.physicalcpu": 6}, 6), ({}, 10)])
def test_macos_uses_its_performance_cores(monkeypatch, figures, wanted):
    def sysctlbyname(name, value, *_):
        value._obj.value = figures.get(name, 0)

    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(usable_cores, "allowed_cpus", lambda: range(10))
    assert usable_cores._on_macos() == wanted


@pytest.mark.parametrize(("physical", "affinity", "wanted"), [(8, 16, 8), (8, 3, 3), (8, 0, 8), (None, 0, 16)])
def test_windows_uses_its_physical_cores_within_the_affinity(monkeypatch, physical, affinity, wanted):
    process = SimpleNamespace(cpu_affinity=lambda: range(affinity))
    psutil = SimpleNamespace(cpu_count=lambda logical: 16 if logical else physical, Process=lambda: process)
    monkeypatch.setitem(sys.modules, "psutil", psutil)
    monkeypatch.setattr(usable_cores, "allowed_cpus", lambda: range(16))
    assert usable_cores._on_windows() == wanted


def test_this_machine_has_some():
    assert 1 <= usable_cores.usable_cores() <= os.cpu_count()

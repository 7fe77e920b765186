import subprocess
import sys

import numpy as np
import pytest

from autodiff import dtypes, kernels
from autodiff.kernels import registry, tuning
from autodiff.kernels.arrays import DeviceArray
from autodiff.kernels.registry import Entry, Kernel


class Elsewhere(DeviceArray):
    device, dtype, size = "other", dtypes.float32, 1


@pytest.fixture
def define(monkeypatch):
    """Makes a kernel whose forms return the names of their modules."""

    class Module:
        def __init__(self, name):
            self.probe = lambda *arrays, **options: name

    monkeypatch.setattr(registry, "load", Module)
    monkeypatch.setattr(registry, "REGISTRY", {})
    return lambda *forms, **options: Kernel("probe", *forms, **options).call


def test_the_form_follows_the_dtype_the_size_and_the_condition(define, monkeypatch):
    monkeypatch.setattr(tuning, "NATIVE_ELEMENTS", 4)
    wide = Entry("cpu.wide", least="NATIVE_ELEMENTS", when=lambda x, fast: fast)
    probe = define("reference.plain", wide, Entry("cpu.narrow", [dtypes.float16]))
    assert probe(np.ones(4), fast=True) == "cpu.wide"
    assert probe(np.ones(1, np.float16), fast=True) == "cpu.narrow"
    for x, fast in (np.ones(3), True), (np.ones(4), False), (np.ones(4, int), True):
        assert probe(x, fast=fast) == "reference.plain"


def test_any_operand_on_another_device_chooses_it(define):
    probe, host = define(None, Entry("cpu.here"), Entry("other.there"), lead=1), np.ones(1, np.float32)
    assert probe(None, host, host) == "cpu.here"
    assert probe(None, Elsewhere(), host) == probe(None, host, Elsewhere()) == "other.there"


def test_a_kernel_without_a_form_says_so(define):
    probe = define(None, Entry("cpu.here"))
    with pytest.raises(TypeError, match="probe has no kernel for int64"):
        probe(np.ones(1, np.int64))
    with pytest.raises(NotImplementedError, match="probe has no GPU form"):
        probe(Elsewhere())
    with pytest.raises(ValueError, match="two kernels are named probe"):
        define(None)


def test_every_entry_for_the_cpu_names_a_function_and_a_threshold():
    for name, kernel in kernels.REGISTRY.items():
        for entry in kernel.entries["cpu"].values():
            assert callable(getattr(registry.load(entry.module), name))
            assert entry.least is None or hasattr(tuning, entry.least)


def test_a_planned_call_goes_straight_to_its_plan():
    x, called = np.ones((8, 8), np.float32), []
    kernels.reduce_max(x, axes=(0,))
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name) if event == "call" else None)
    try:
        kernels.reduce_max(x, axes=(0,))
    finally:
        sys.setprofile(None)
    assert called[:2] == ["call", "take"]


def test_small_elementwise_work_and_products_load_no_back_end():
    code = (
        "import sys, autodiff as ad; x = ad.ones(3, 3); (x @ x).exp().flip(0) + x[0];"
        "assert not [name for name in sys.modules if name.startswith(('llvmlite', 'scipy', 'autodiff.kernels.cuda'))]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

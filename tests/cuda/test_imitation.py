"""The imitation catches what it is there to catch."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.kernels.registry import load


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("x[8] = 1;", "illegal memory access"),
        ("x[0] = x[-1];", "illegal memory access"),
        ("x[0] = x[Count(-1)];", "illegal memory access"),
        ("x[0] = load<4>(x + 1).v[0];", "misaligned address"),
    ],
)
def test_a_stray_access_raises(body, fault, request):
    if request.config.getoption("--device") != "imitation":
        pytest.skip("a real GPU would be of no further use")
    stray = load("cuda.plans").planner(lambda plan, x: plan.launch("stray", body, 1, 1, x=x) or ())
    stray(ad.tensor(np.zeros(8, np.float32), device="cuda")._array)
    with pytest.raises(RuntimeError, match=fault):
        ad.cuda.synchronize()

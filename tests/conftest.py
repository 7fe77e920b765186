import gc
import os

import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def torch():
    """PyTorch, as an oracle. Tests that need it skip where it is not installed, except in CI."""
    module = __import__("torch") if os.environ.get("CI") else pytest.importorskip("torch")
    module.set_num_threads(1)
    return module


@pytest.fixture
def small_heap():
    """A recording lists every object that exists, which is slow among all those of pytest and PyTorch."""
    gc.freeze()
    yield
    gc.unfreeze()

import gc
import os
import signal

import numpy as np
import pytest

# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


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

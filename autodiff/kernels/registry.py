"""Loading the back ends."""

import functools
import importlib
from typing import Any

from autodiff.kernels.cores import undisturbed

# While a profiler runs, the last of these is called with the kernels of each plan that runs.
launch_listeners: list = []


@functools.cache
def load(module: str) -> Any:
    """A module of a back end, such as "cpu.gemm.matmul". The first one imports Numba or CuPy."""
    with undisturbed():
        return importlib.import_module(f"{__package__}.{module}")

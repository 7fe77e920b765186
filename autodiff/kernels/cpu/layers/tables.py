"""A cache for tables that depend on the size of an image, and so reach a planner as operands."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.kernels import tuning
from autodiff.trees import leaves


def kept_tables(function: Callable) -> Callable:
    """`lru_cache`, which starts afresh once the arrays in its results take too much memory."""
    held = 0

    @functools.lru_cache(tuning.PLANS_PER_KERNEL)
    def cached(*args: Any) -> Any:
        nonlocal held
        if held > tuning.TABLE_BYTES_PER_KERNEL:
            cached.cache_clear()
            held = 0
        result = function(*args)
        held += sum([x.nbytes for x in leaves(result) if isinstance(x, np.ndarray)])
        return result

    return cached

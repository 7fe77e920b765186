"""Recurrences and sorted orders along the last axis, of any dtype and size: NumPy when small, else a native kernel."""

from typing import Any

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.quiet import quiet
from autodiff.kernels.reductions import is_native
from autodiff.kernels.reference import scans as plain
from autodiff.kernels.registry import load


def recurrence(a: Any, b: Any, reverse: bool) -> np.ndarray:
    """s[0] = b[0] and s[i] = a[i] · s[i - 1] + b[i], from the far end if `reverse`; floats accumulate in float64.

    a and b have one shape and dtype. If one is None, these are the running sums of b or the running products of a.
    """
    if is_native(a if b is None else b):
        return load("cpu.loops.scans").recurrence(a, b, reverse=reverse)
    return quiet().run(plain.recurrence, a, b, reverse=reverse)


def product(x: Any, gains: Any = None) -> np.ndarray:
    """The product (..., 1) of x (..., n); or, given `gains` (..., 1), those times the product of all but each element.

    Floats accumulate in float64, and nothing is divided, so zeros are no case.
    """
    if is_native(x) and x.size:
        return load("cpu.loops.scans").product(x, gains)
    return quiet().run(plain.product, x, gains)


def best_positions(x: np.ndarray, count: int, largest: bool) -> np.ndarray:
    """The first `count` indices of the sorted order, with NaN as the largest value and ties in their first order.

    Which of several equal values make the cut is not defined.
    """
    if is_native(x, long=True) and 0 < count <= tuning.INSERTED_PLACES:
        return load("cpu.loops.scans").best_positions(x, count=count, largest=largest)
    return quiet().run(plain.best_positions, x, count=count, largest=largest)

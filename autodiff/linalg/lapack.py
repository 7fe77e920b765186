"""Two ways into LAPACK, on arrays.

NumPy loops over a batch in C, but always works in double precision. SciPy takes one matrix at a time in its own
precision, which is several times faster for large ones.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.kernels import no_gpu_form, tuning
from autodiff.linalg.common import failure


def _call(name: str, a: np.ndarray, *args: Any, **options: Any) -> list[np.ndarray]:
    """The results of a routine, such as "gesv", for one matrix."""
    from scipy.linalg import get_lapack_funcs

    *results, status = get_lapack_funcs(name, dtype=a.dtype)(a, *args, **options)
    if status:
        raise np.linalg.LinAlgError(name)
    return results


def _run(on_batch: Callable, on_one: Callable, name: str, problem: str, *arrays: np.ndarray) -> np.ndarray:
    """A result of the last array's matrix shape for each system, or an error that names the first matrix to fail."""
    if kernels.is_on_gpu(arrays[0]):
        raise no_gpu_form(name)
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
    result = np.empty(batch + arrays[-1].shape[-2:], arrays[0].dtype)
    if not result.size:
        return result
    if arrays[0].shape[-1] < tuning.LAPACK_ROWS:
        try:
            return on_batch(*arrays)
        except np.linalg.LinAlgError:
            on_one = on_batch  # NumPy does not say which matrix failed; the loop finds it.
    for index in np.ndindex(batch):
        try:
            result[index] = on_one(*(np.broadcast_to(x, batch + x.shape[-2:])[index] for x in arrays))
        except np.linalg.LinAlgError:
            raise failure(name, problem, index) from None
    return result


def solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """X (..., n, k) with a X = b."""
    return _run(np.linalg.solve, lambda a, b: _call("gesv", a, b)[-1], "solve", "is singular", a, b)


def inv(a: np.ndarray) -> np.ndarray:
    """The inverses (..., n, n)."""

    def invert(a: np.ndarray) -> np.ndarray:
        # The default workspace is too small for LAPACK to work in blocks.
        return _call("getri", *_call("getrf", a), lwork=tuning.LAPACK_BLOCK * len(a), overwrite_lu=True)[0]

    return _run(np.linalg.inv, invert, "inv", "is singular", a)


def cholesky(a: np.ndarray) -> np.ndarray:
    """The lower factors (..., n, n). A transpose is in LAPACK's column order already."""
    return _run(np.linalg.cholesky, lambda a: _call("potrf", a.T)[0].T, "cholesky", "is not positive definite", a)

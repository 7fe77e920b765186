"""The general way to compute on 16-bit floats: widen them, run the work in float32, and round each result once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.dtypes import FALLBACK, FLOATING, NARROW_FLOATS
from autodiff.kernels.arrays import Array
from autodiff.kernels.portable.copies import copy, copy_into
from autodiff.kernels.quiet import quiet


def widened(array: Any) -> Any:
    """An array of 16-bit floats in their fallback dtype, broadcast as it was. Any other, or None, stays as it is."""
    if array is None or array.dtype not in NARROW_FLOATS:
        return array
    if not array.size or all(array.strides):
        return _cast(array, FALLBACK[array.dtype])
    distinct = array[tuple([slice(None) if step else slice(1) for step in array.strides])]
    return np.broadcast_to(_cast(distinct, FALLBACK[array.dtype]), array.shape)


def rounded(result: Any, dtype: np.dtype) -> Any:
    """A float result in `dtype`. Any other, or None, stays as it is."""
    return result if result is None or result.dtype == dtype or result.dtype not in FLOATING else _cast(result, dtype)


def _cast(array: Any, dtype: np.dtype) -> Any:
    return quiet().run(array.astype, dtype) if isinstance(array, np.generic) else copy(array, dtype)


def run_widened(
    function: Callable, arrays: Sequence[Any], dtypes: np.dtype | Sequence[np.dtype | None], writes: int = 0
) -> Any:
    """`function(*arrays)` on widened arrays, of which it overwrites the first `writes`.

    dtypes: what its float results are rounded to. With one for each of the first results, the others stay wide.
    """
    wide = [*map(widened, arrays)]
    results = function(*wide)
    for target, source in zip(arrays[:writes], wide, strict=False):
        if source is not target:
            copy_into(target, source)
    several: tuple[Array, ...] = results if isinstance(results, tuple) else (results,)
    wanted = [dtypes] * len(several) if isinstance(dtypes, np.dtype) else dtypes
    firsts = [x if dtype is None else rounded(x, dtype) for x, dtype in zip(several, wanted, strict=False)]
    return (*firsts, *several[len(firsts) :]) if several is results else (firsts or several)[0]

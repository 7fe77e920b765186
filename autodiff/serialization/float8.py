"""The 8-bit floats of safetensors files. Each widens to float32 without rounding."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class _Float8(NamedTuple):
    """A sign bit, an exponent, and `mantissa_bits`. The formats spend different codes on special values."""

    mantissa_bits: int
    bias: int
    nans: tuple[int, ...]
    infinities: tuple[int, ...] = ()

    def widen(self, codes: np.ndarray) -> np.ndarray:
        return _every_value(self)[codes]


@functools.cache
def _every_value(kind: _Float8) -> np.ndarray:
    """The float32 that each of the 256 codes stands for."""
    exponent, mantissa = np.divmod(np.arange(128), 2**kind.mantissa_bits)
    # An exponent of 0 marks a subnormal number, which has no leading 1.
    sizes = ((exponent > 0) + mantissa / 2**kind.mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - kind.bias)
    values = np.concatenate([sizes, -sizes]).astype(np.float32)
    values[list(kind.infinities)] *= np.inf
    values[list(kind.nans)] = np.nan
    return values


def _widen_scale(codes: np.ndarray) -> np.ndarray:
    """E8M0 is a power of 2, with no sign and no zero."""
    return np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)[codes]


# For each name in a file, the function from its bytes to float32.
FORMATS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "F8_E4M3": _Float8(3, 7, nans=(0x7F, 0xFF)).widen,
    "F8_E5M2": _Float8(2, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF), infinities=(0x7C, 0xFC)).widen,
    "F8_E4M3FNUZ": _Float8(3, 8, nans=(0x80,)).widen,
    "F8_E5M2FNUZ": _Float8(2, 16, nans=(0x80,)).widen,
    "F8_E8M0": _widen_scale,
}

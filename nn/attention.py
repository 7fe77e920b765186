"""PyTorch's choice among kernels for `scaled_dot_product_attention`. They differ only in rounding, and we have one."""

import contextlib
import enum
from collections.abc import Iterator, Sequence

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(enum.Enum):
    """The names of PyTorch's kernels."""

    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4


@contextlib.contextmanager
def sdpa_kernel(backends: SDPBackend | Sequence[SDPBackend], set_priority: bool = False) -> Iterator[dict]:
    """A block, or a decorator, in which attention runs as always: with any mask, and every derivative."""
    if not all(
        isinstance(backend, SDPBackend) for backend in (backends if isinstance(backends, Sequence) else [backends])
    ):
        raise TypeError(f"sdpa_kernel: expected an SDPBackend or a list of them, got {backends!r}")
    yield {}

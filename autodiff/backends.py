"""Settings of the kernels.

`cpu.winograd` allows Winograd's method for float32 convolutions. It is about twice as fast, with a relative error
under 2e-5, but spreads rounding errors and NaN over a 4×4 tile of outputs. The others are there for ported scripts
to set and ask, and have no effect.
"""

from types import SimpleNamespace

cpu = SimpleNamespace(winograd=True)
cudnn = SimpleNamespace(enabled=False, benchmark=False, deterministic=True, is_available=lambda: False)
mps = SimpleNamespace(is_available=lambda: False)


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Do nothing, as the same seed and thread count always give the same bits."""


def set_float32_matmul_precision(precision: str) -> None:
    """Do nothing, as float32 products always keep float32's precision."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision: expected 'highest', 'high' or 'medium', got {precision!r}")

"""Settings of the kernels.

`cpu.winograd` allows Winograd's method for float32 convolutions. It is about twice as fast, with a relative error
under 2e-5, but an input may change the last bits of neighbouring outputs whose windows lack it.

On the GPU, `cudnn.allow_tf32` lets float32 convolutions round their inputs to 11 bits, and `cuda.matmul.allow_tf32`
lets matrix products do so. `cudnn.deterministic` bars the methods of convolution that add in no fixed order. The
others are there for ported scripts to set and ask, and have no effect.
"""

import importlib
from types import SimpleNamespace

from autodiff import devices
from autodiff.errors import InputError
from autodiff.kernels.settings import cuda as cuda
from autodiff.kernels.settings import cudnn as cudnn


def get_cpu_capability() -> str:
    """The CPU's widest vectors, by PyTorch's names: "AVX512", "AVX2", or else "DEFAULT"."""
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return "AVX512" if features.get("AVX512_SKX") else "AVX2" if features.get("AVX2") else "DEFAULT"


cpu = SimpleNamespace(winograd=True, get_cpu_capability=get_cpu_capability)
cudnn.is_available = devices.has_gpu
mps = SimpleNamespace(is_available=lambda: False)
_noted = SimpleNamespace(deterministic=False, warn_only=False, lower_precision="high")


def in_force() -> tuple:
    """The settings that have an effect."""
    return cpu.winograd, cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.deterministic


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Note the wish, and no more: on the CPU the same seed and thread count always give the same bits."""
    _noted.deterministic, _noted.warn_only = bool(mode), bool(warn_only)


def are_deterministic_algorithms_enabled() -> bool:
    """What `use_deterministic_algorithms` was last given."""
    return _noted.deterministic


def is_deterministic_algorithms_warn_only_enabled() -> bool:
    """The `warn_only` that `use_deterministic_algorithms` was last given."""
    return _noted.warn_only


def set_deterministic_debug_mode(debug_mode: int | str) -> None:
    """`use_deterministic_algorithms` by level: 0 or "default", 1 or "warn", 2 or "error"."""
    level = {"default": 0, "warn": 1, "error": 2}.get(debug_mode, debug_mode)  # type: ignore[arg-type]
    if level not in (0, 1, 2):
        raise InputError(f"set_deterministic_debug_mode: expected 'default', 'warn' or 'error', got {debug_mode!r}")
    use_deterministic_algorithms(level != 0, warn_only=level == 1)


def get_deterministic_debug_mode() -> int:
    """The level of `set_deterministic_debug_mode`."""
    return 2 - _noted.warn_only if _noted.deterministic else 0


def set_flush_denormal(mode: bool) -> bool:
    """False, which says that this cannot be set: kernels keep subnormal numbers."""
    return False


def set_num_interop_threads(num: int) -> None:
    """Check the number, and no more: threads share the work of one op, and each op runs where it is called."""
    if num < 1:
        raise InputError(f"set_num_interop_threads: expected a positive number, got {num}")


def get_num_interop_threads() -> int:
    """1: each op runs where it is called."""
    return 1


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` was given, or "highest" while TF32 is not allowed."""
    return _noted.lower_precision if cuda.matmul.allow_tf32 else "highest"


def set_float32_matmul_precision(precision: str) -> None:
    """Allow TF32 in matrix products on the GPU, unless `precision` is "highest". The CPU always keeps float32's."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision: expected 'highest', 'high' or 'medium', got {precision!r}")
    cuda.matmul.allow_tf32 = precision != "highest"
    _noted.lower_precision = "medium" if precision == "medium" else "high"

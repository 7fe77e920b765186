"""Settings of the kernels.

`cpu.winograd` allows Winograd's method for float32 convolutions. It is about twice as fast, with a relative error
under 2e-5, but an input may change the last bits of neighbouring outputs whose windows lack it.

On the GPU, `cudnn.allow_tf32` lets float32 convolutions round their inputs to 11 bits, and `cuda.matmul.allow_tf32`
lets matrix products do so. `cudnn.deterministic` bars the methods of convolution that add in no fixed order. The
others are there for ported scripts to set and ask, and have no effect.
"""

from types import SimpleNamespace

from autodiff import devices
from autodiff.kernels.settings import cuda as cuda
from autodiff.kernels.settings import cudnn as cudnn

cpu = SimpleNamespace(winograd=True)
cudnn.is_available = devices.has_gpu
mps = SimpleNamespace(is_available=lambda: False)


def in_force() -> tuple:
    """The settings that have an effect."""
    return cpu.winograd, cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.deterministic


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Do nothing, as on the CPU the same seed and thread count always give the same bits."""


def set_float32_matmul_precision(precision: str) -> None:
    """Allow TF32 in matrix products on the GPU, unless `precision` is "highest". The CPU always keeps float32's."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision: expected 'highest', 'high' or 'medium', got {precision!r}")
    cuda.matmul.allow_tf32 = precision != "highest"

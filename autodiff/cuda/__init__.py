"""The GPU, under the names of `torch.cuda`. A process uses one, and without one these do nothing."""

from typing import Any

from autodiff import devices
from autodiff.core import writes
from autodiff.cuda import amp as amp


def is_available() -> bool:
    """Whether there is a GPU, and the `cuda` extra is installed."""
    return devices.has_gpu()


def device_count() -> int:
    """The number of GPUs that this process can use: 1 or 0."""
    return int(is_available())


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """False: bfloat16 runs on the CPU only."""
    return False


def _cupy(device: devices.Device = None) -> Any:
    devices.resolved("cuda" if device is None else device)
    import cupy

    return cupy


def current_device() -> int:
    """The index of the GPU: 0."""
    return _cupy().cuda.runtime.getDevice()


def get_device_name(device: devices.Device = None) -> str:
    """The GPU's name."""
    return _cupy(device).cuda.runtime.getDeviceProperties(0)["name"].decode()


def manual_seed(seed: int) -> None:
    """Do nothing: both devices draw from one generator, which `ad.manual_seed` seeds."""


def manual_seed_all(seed: int) -> None:
    """Do nothing: both devices draw from one generator, which `ad.manual_seed` seeds."""


def memory_allocated(device: devices.Device = None) -> int:
    """The bytes that tensors, compiled functions and workspaces take on the GPU."""
    return _cupy(device).get_default_memory_pool().used_bytes() if is_available() else 0


def memory_reserved(device: devices.Device = None) -> int:
    """`memory_allocated`, and the bytes that are kept for later."""
    return _cupy(device).get_default_memory_pool().total_bytes() if is_available() else 0


def empty_cache() -> None:
    """Give back the GPU memory that is kept for later."""
    if is_available():
        _cupy().get_default_memory_pool().free_all_blocks()


def synchronize(device: devices.Device = None) -> None:
    """Do all deferred work, on any device, and wait for the GPU, where an op returns as soon as it is queued."""
    writes.finish_readers()
    wait(device)


def wait(device: devices.Device = None) -> None:
    """`synchronize`, but deferred work goes on waiting for the ops that may fuse with it."""
    if devices.gpu_in_use():
        _cupy(device).cuda.runtime.deviceSynchronize()

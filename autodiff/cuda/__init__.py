"""The GPU, under the names of `torch.cuda`. A process uses one, and without one these do nothing."""

import contextlib
import time
from types import SimpleNamespace
from typing import Any

from autodiff import core, devices, random
from autodiff.cuda import amp as amp
from autodiff.errors import OutOfMemoryError as OutOfMemoryError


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


def set_device(device: devices.Device) -> None:
    """Raise unless `device` is the one GPU. None and negative numbers ask for nothing."""
    if device is not None and not (isinstance(device, int) and device < 0):
        devices.resolved(device)


def device(device: devices.Device) -> contextlib.AbstractContextManager:
    """`set_device`, for a `with` block."""
    set_device(device)
    return contextlib.nullcontext()


def get_device_properties(device: devices.Device = None) -> SimpleNamespace:
    """The GPU's `name`, `major` and `minor` version, `total_memory` in bytes and `multi_processor_count`."""
    found = _cupy(device).cuda.runtime.getDeviceProperties(0)
    names = {"major": "major", "minor": "minor", "total_memory": "totalGlobalMem"}
    names |= {"multi_processor_count": "multiProcessorCount"}
    return SimpleNamespace(name=get_device_name(device), **{ours: found[theirs] for ours, theirs in names.items()})


def get_device_capability(device: devices.Device = None) -> tuple[int, int]:
    """The GPU's major and minor version."""
    properties = get_device_properties(device)
    return properties.major, properties.minor


def get_rng_state(device: devices.Device = None) -> core.Tensor:
    """`ad.get_rng_state`, as both devices draw from one generator."""
    return random.get_rng_state()


def set_rng_state(new_state: core.Tensor, device: devices.Device = None) -> None:
    """`ad.set_rng_state`."""
    random.set_rng_state(new_state)


def get_rng_state_all() -> list[core.Tensor]:
    """`get_rng_state` for each GPU."""
    return [get_rng_state() for _ in range(device_count())]


def set_rng_state_all(new_states: list[core.Tensor]) -> None:
    """Restore what `get_rng_state_all` gave."""
    for state in new_states[: device_count()]:
        set_rng_state(state)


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


def max_memory_allocated(device: devices.Device = None) -> int:
    """`memory_reserved`, which bounds the peak since `empty_cache` from above. No exact peak is kept."""
    return memory_reserved(device)


max_memory_reserved = max_memory_allocated
"""The same bound as `max_memory_allocated`."""


def reset_peak_memory_stats(device: devices.Device = None) -> None:
    """`empty_cache`, from which `max_memory_allocated` counts."""
    empty_cache()


def empty_cache() -> None:
    """Give back the GPU memory that is kept for later."""
    if is_available():
        _cupy().get_default_memory_pool().free_all_blocks()


def synchronize(device: devices.Device = None) -> None:
    """Do all deferred work, on any device, and wait for the GPU, where an op returns as soon as it is queued."""
    core.writes.finish_readers()
    wait(device)


def wait(device: devices.Device = None) -> None:
    """`synchronize`, but deferred work goes on waiting for the ops that may fuse with it."""
    if devices.gpu_in_use():
        _cupy(device).cuda.runtime.deviceSynchronize()


class Event:
    """A point in time, for timing. Recording one waits for all the work before it."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._time: float | None = None

    def record(self, stream: None = None) -> None:
        """Wait, and note the time."""
        synchronize()
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        """Do nothing, as `record` has waited."""

    def query(self) -> bool:
        """True, as `record` has waited."""
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """The milliseconds from this event to another."""
        if self._time is None or end_event._time is None:
            raise RuntimeError("elapsed_time: record() both events first")
        return 1000 * (end_event._time - self._time)

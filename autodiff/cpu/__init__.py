"""The CPU, under the names of `torch.cpu`."""

from autodiff.core import writes
from autodiff.cpu import amp as amp


def is_available() -> bool:
    """True."""
    return True


def device_count() -> int:
    """1, whatever the number of cores."""
    return 1


def synchronize(device: object = None) -> None:
    """Do all deferred work."""
    writes.finish_readers()


def current_device() -> str:
    """The name "cpu"."""
    return "cpu"


def set_device(device: object) -> None:
    """Nothing, as there is one CPU device."""

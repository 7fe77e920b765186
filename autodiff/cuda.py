"""What scripts ask of `torch.cuda` before they settle for the CPU."""

from autodiff import amp as amp


def is_available() -> bool:
    """False: tapegrad runs on the CPU."""
    return False


def device_count() -> int:
    """The number of GPUs in use: 0."""
    return 0


def manual_seed(seed: int) -> None:
    """Do nothing, as there is no GPU to seed; `ad.manual_seed` seeds every draw."""


def manual_seed_all(seed: int) -> None:
    """Do nothing, as there is no GPU to seed; `ad.manual_seed` seeds every draw."""


def empty_cache() -> None:
    """Do nothing, as no GPU memory is held."""


def synchronize(device: object = None) -> None:
    """Do nothing, as every op has finished when it returns."""

"""What ops raise for bad arguments.

NumPy raises `ValueError` and `TypeError` where PyTorch raises `RuntimeError`. These are both, so either `except` works.
"""


class InputError(ValueError, RuntimeError):
    """An argument has a shape or a value that the op cannot take."""


class DtypeError(TypeError, RuntimeError):
    """A tensor has a dtype that the op cannot take."""


# PyTorch's name. NumPy and CuPy both raise this when they cannot allocate.
OutOfMemoryError = MemoryError


class DistError(RuntimeError):
    """Processes that train together cannot meet, or one of them has ended, timed out or taken other steps."""

"""Switches for the places where this library differs from PyTorch on purpose.

Each is named for what PyTorch does, and is off in a native program. `compat/meanings.py` turns them on for a program
that says `import torch`, and describes each.
"""


class _PyTorch:
    # Modules and optimizers.

    # Tensors.

    # Files.

    # Data.

    # Several processes.
    pass


pytorch = _PyTorch()

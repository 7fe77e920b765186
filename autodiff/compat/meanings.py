"""Where this library differs from PyTorch on purpose, a program that says `import torch` gets PyTorch's meaning."""

import pkgutil

from autodiff.conventions import pytorch

# Each switch of `autodiff.conventions`, with what holds once it is on.
SWITCHES: dict[str, str] = {
    # Modules and optimizers.
    # Tensors.
    "own_types": "a `Size` prints as `torch.Size([2, 3])`, and a plain tuple is none",
    # Files.
    # Data.
    # Several processes.
}

# Attributes that are too hot for a switch: their owner, their name, what replaces them, and what then holds.
# Owners and replacements are written as "module:name", below `autodiff`.
SWAPS: list[tuple[str, str, str, str]] = [
    # Modules and optimizers.
    # Tensors.
    ("core:Tensor", "dtype", "compat.alias.dtype_objects:dtype_of", "`x.dtype` is a `torch.dtype`"),
    ("core:Tensor", "shape", "compat.alias.dtype_objects:shape_of", "`x.shape` is a `Size`"),
]


def adopt() -> None:
    """Give the whole process PyTorch's meanings."""
    for switch in SWITCHES:
        setattr(pytorch, switch, True)
    for owner, name, replacement, _ in SWAPS:
        setattr(pkgutil.resolve_name(f"autodiff.{owner}"), name, pkgutil.resolve_name(f"autodiff.{replacement}"))

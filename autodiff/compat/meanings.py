"""Where this library differs from PyTorch on purpose, a program that says `import torch` gets PyTorch's meaning."""

import pkgutil

from autodiff.conventions import pytorch

# Each switch of `autodiff.conventions`, with what holds once it is on.
SWITCHES: dict[str, str] = {
    # Modules and optimizers.
    "member_tables": "A new module keeps its members in dicts. Plain lists do not count, and containers take None",
    "live_state_dict": "The state_dict of a module or an optimizer shares its memory",
    "loads_what_fits": "A load_state_dict that fails has loaded the rest, and assign=True replaces the members",
    "sorted_parameter_dicts": "A ParameterDict sorts the keys of a plain dict",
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
    ("nn.module:Module", "__getattr__", "nn.module.tables:look_up", "Members are found in those dicts"),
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

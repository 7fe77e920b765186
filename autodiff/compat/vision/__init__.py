"""Stand-ins for torchvision: for its compiled operators, and for the whole package where it is not installed."""

from autodiff import library


def install() -> None:
    """Make `import torchvision` work without PyTorch."""
    library.substitutes["torchvision"] = f"{__name__}.operators"

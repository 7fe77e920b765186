"""`ad.checkpoint`, where PyTorch keeps it."""

from autodiff.transforms.checkpoint import checkpoint

__all__ = ["checkpoint"]

"""Mixed precision, under the names of `torch.amp`: products in 16 bits, and a scale that keeps gradients in range."""

from autodiff.amp.regions import autocast, custom_bwd, custom_fwd, is_autocast_available
from autodiff.amp.scaling import GradScaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]

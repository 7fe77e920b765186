"""What PyTorch keeps under `torch.utils`, loaded as `autodiff.utils`. Each module loads on first access."""

from typing import TYPE_CHECKING

from autodiff.lazy import lazy_names

if TYPE_CHECKING:
    from . import checkpoint, data
else:
    __getattr__, __dir__ = lazy_names(globals(), {name: f"{__name__}.{name}" for name in ("checkpoint", "data")})

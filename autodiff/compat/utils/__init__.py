"""What PyTorch keeps under `torch.utils`, loaded as `autodiff.utils`. Each module loads on first access."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("checkpoint", "data"):
        raise AttributeError(f"module 'autodiff.utils' has no attribute {name!r}")
    return importlib.import_module(f"autodiff.utils.{name}")

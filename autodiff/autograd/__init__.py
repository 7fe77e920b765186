"""PyTorch's `torch.autograd`: gradients from the tape, custom functions, and checks."""

import importlib
from typing import Any

from autodiff.autograd.engine import RemovableHandle, backward, grad
from autodiff.autograd.variable import Variable
from autodiff.grad_mode import enable_grad, no_grad, set_grad_enabled

# These are built on the transforms, which are built on `engine`, so they load on first access.
_HOMES = {"Function": "function", "gradcheck": "checks", "gradgradcheck": "checks"}


def __getattr__(name: str) -> Any:
    if name in ("function", "functional"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("detect_anomaly", "set_detect_anomaly"):
        return getattr(importlib.import_module("autodiff"), name)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

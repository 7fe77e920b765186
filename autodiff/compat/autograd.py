"""What PyTorch also keeps in `torch.autograd`: the older `Variable`, and the search for anomalies."""

import importlib
from typing import Any

from autodiff import autograd
from autodiff.core.tensor import Tensor


class _AnyTensor(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_AnyTensor):
    """Calling it gives a tensor on the same memory with no history. Every tensor counts as an instance."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable: expected a tensor, got a {type(data).__name__}")
        return data.detach().requires_grad_(requires_grad)


def _on_first_access(name: str) -> Any:
    if name not in ("detect_anomaly", "set_detect_anomaly"):
        raise AttributeError(f"module 'autodiff.autograd' has no attribute {name!r}")
    return getattr(importlib.import_module("autodiff.inspection.anomalies"), name)


vars(autograd).update(Variable=Variable, __getattr__=_on_first_access)

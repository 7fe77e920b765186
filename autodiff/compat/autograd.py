"""What PyTorch also keeps in `torch.autograd`: the older `Variable`, and the search for anomalies."""

import warnings
from typing import Any

from autodiff import autograd
from autodiff.core import Tensor
from autodiff.lazy import lazy_names


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_AnyTensor):
    """Calling it gives a tensor on the same memory with no history. Every tensor counts as an instance."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Any:
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable: expected a tensor, got a {type(data).__name__}")
        if volatile:
            warnings.warn("Variable: volatile has no effect, as in PyTorch: use no_grad()", stacklevel=2)
        return data.detach().requires_grad_(requires_grad)


_LAZY = {name: f"autodiff.inspection.anomalies:{name}" for name in ("detect_anomaly", "set_detect_anomaly")}
_LAZY |= {
    name: f"autodiff.overrides:{name}" for name in ("handle_torch_function", "has_torch_function", "is_tensor_like")
}
_LAZY |= {"profiler": "autodiff.profiler.older", "_profiler_enabled": "autodiff.profiler.older:is_enabled"}
_load, _listing = lazy_names(vars(autograd), _LAZY)
vars(autograd).update(Variable=Variable, __getattr__=_load, __dir__=_listing)

"""The wrapper that older PyTorch scripts put around their inputs."""

from typing import Any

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

"""Tensors that modules treat specially."""

from typing import Any

import autodiff as ad
from autodiff import Tensor


class Parameter(Tensor):
    """A leaf that a module trains and saves. It shares the memory of a tensor, and copies anything else."""

    def __init__(self, data: Any = None, requires_grad: bool = True) -> None:
        super().__init__()
        if data is not None:
            self.data = data if isinstance(data, Tensor) else ad.tensor(data)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """Assigned to a module, it becomes a buffer: saved (if `persistent`) and cast, but not trained."""

    def __init__(self, data: Any, *, persistent: bool = True) -> None:
        super().__init__()
        self.data, self.persistent = data if isinstance(data, Tensor) else ad.tensor(data), persistent

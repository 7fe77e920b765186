"""Tensors that modules treat specially. Pickles name this module, so it must not move."""

from autodiff.core import Operand, Tensor
from autodiff.ops.tensors.creation import tensor


def _writable(data: Operand) -> Tensor:
    if not isinstance(data, Tensor):
        return tensor(data)
    return data.detach().clone() if data.ndim and not data._array.flags.writeable else data


class Parameter(Tensor):
    """A leaf that a module trains and saves. It shares the memory of a writable tensor, and copies anything else."""

    def __init__(self, data: Operand | None = None, requires_grad: bool = True) -> None:
        super().__init__()
        if data is not None:
            self.data = _writable(data)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """Assigned to a module, it becomes a buffer: saved (if `persistent`) and cast, but not trained."""

    def __init__(self, data: Operand, *, persistent: bool = True) -> None:
        super().__init__()
        self.data, self.persistent = _writable(data), persistent

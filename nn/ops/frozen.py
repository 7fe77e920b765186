"""Batch normalisation that no longer learns, for batches too small to have statistics."""

import autodiff as ad
from autodiff import Tensor

from ..functional.normalization import batch_norm
from ..layers import BatchNorm2d
from ..module import Module
from ..parameter import Buffer

__all__ = ["FrozenBatchNorm2d", "freeze_batch_norm"]


class FrozenBatchNorm2d(Module):
    """`BatchNorm2d` of (N, num_features, H, W) that always evaluates. Its weight and bias are buffers."""

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        self.num_features, self.eps = num_features, eps
        self.weight, self.bias = Buffer(ad.ones(num_features)), Buffer(ad.zeros(num_features))
        self.running_mean, self.running_var = Buffer(ad.zeros(num_features)), Buffer(ad.ones(num_features))

    def forward(self, input: Tensor) -> Tensor:
        return batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


def freeze_batch_norm(module: Module) -> Module:
    """Replace each `BatchNorm2d` under `module` by a `FrozenBatchNorm2d` with its values, and return the module."""
    norms = {name: norm for name, norm in module.named_modules(remove_duplicate=False) if type(norm) is BatchNorm2d}
    if untracked := [name for name, norm in norms.items() if norm.running_mean is None]:
        raise ValueError(f"freeze_batch_norm: {untracked} keep no running statistics")
    for name, norm in norms.items():
        frozen = FrozenBatchNorm2d(norm.num_features, norm.eps).to(norm.running_mean)
        frozen.load_state_dict(norm.state_dict(), strict=False)
        if not name:
            return frozen
        parent, _, child = name.rpartition(".")
        setattr(module.get_submodule(parent), child, frozen)
    return module

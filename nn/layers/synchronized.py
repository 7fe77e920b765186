"""Batch normalisation across the processes that train one model."""

from typing import Any

from autodiff import Tensor

from .. import ranks
from ..module import Module
from .normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d, _BatchNorm

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(_BatchNorm):
    """Batch norm of (N, C, *) that, in data-parallel training, takes its moments from the items of all ranks."""

    _ndims = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: None = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        _require_no_group(process_group)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and ranks.are_training()):
            return super().forward(input)
        from ..parallel.statistics import sync_batch_norm

        return self._run(sync_batch_norm, input)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: None = None) -> Module:
        """Turn each batch norm in `module` into a SyncBatchNorm, in place, and return `module`."""
        _require_no_group(process_group)
        plain = BatchNorm1d, BatchNorm2d, BatchNorm3d
        norms = {name: layer for name, layer in module.named_modules() if isinstance(layer, plain)}
        # A subclass may name its own counterpart.
        kinds = {name: cls if type(x) in plain else vars(type(x)).get("_synchronized") for name, x in norms.items()}
        if custom := [name for name, kind in kinds.items() if kind is None]:
            raise TypeError(f"convert_sync_batchnorm: {custom} are of subclasses, whose own code would be lost")
        for name, layer in norms.items():
            layer.__class__ = kinds[name]  # type: ignore[assignment]
        return module


def _require_no_group(process_group: Any) -> None:
    if process_group is not None:
        raise ValueError("SyncBatchNorm: there are no process groups; it always spans all ranks")

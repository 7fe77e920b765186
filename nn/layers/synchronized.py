"""Batch normalisation across the processes that train one model."""

import functools
from typing import Any

import autodiff as ad
from autodiff import Tensor
from autodiff.conventions import pytorch
from autodiff.devices import Device
from autodiff.distributed import groups
from autodiff.dtypes import FALLBACK, DType
from autodiff.ops.neural.normalization import batch_norm_eval

from ..distributed import ranks
from ..distributed.sums import moments
from ..functional.normalization import _check_channels, _operands
from ..module import Module
from .normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d, _BatchNorm

__all__ = ["SyncBatchNorm"]


def _sync_batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *,
    among: Any,
) -> Tensor:
    """`batch_norm` in training, of (N, C, *), where the other ranks hold the rest of the batch."""
    x, weight, bias = _operands("SyncBatchNorm", input, weight, bias, eps)
    _check_channels("SyncBatchNorm", x, weight, bias, running_mean, running_var)
    mean, variance, count = moments(x, among)
    if running_mean is not None:
        with ad.no_grad():
            for running, moment in (running_mean, mean), (running_var, variance * count / (count - 1)):
                running.copy_(running * (1 - momentum) + moment * momentum)
    return batch_norm_eval(x, weight, bias, *(moment.to(FALLBACK[x.dtype]) for moment in (mean, variance)), eps=eps)


class SyncBatchNorm(_BatchNorm):
    """Batch norm of (N, C, *) that, in data-parallel training, takes its moments from the items of all ranks.

    With a `process_group`, it takes them from the ranks of that group.
    """

    _ndims = (2, 3, 4, 5)
    process_group: groups.ProcessGroup | None = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: groups.ProcessGroup | None = None,
        device: Device = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = _checked(process_group)

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and (among := self._communicator())):
            return super().forward(input)
        return self._run(functools.partial(_sync_batch_norm, among=among), input)

    def _communicator(self) -> Any:
        """That of the ranks which hold the batch, or None if this one has it all."""
        if self.process_group is not None or (pytorch.process_groups and groups.is_initialized()):
            return (group := groups.member_of(self.process_group)) and group.communicator
        return ranks.world() if ranks.are_training() else None

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: groups.ProcessGroup | None = None) -> Module:
        """Turn each batch norm in `module` into a SyncBatchNorm, in place, and return `module`."""
        _checked(process_group)
        plain = BatchNorm1d, BatchNorm2d, BatchNorm3d
        norms = {name: layer for name, layer in module.named_modules() if isinstance(layer, plain)}
        # A subclass may name its own counterpart.
        kinds = {name: cls if type(x) in plain else vars(type(x)).get("_synchronized") for name, x in norms.items()}
        if pytorch.process_groups:  # PyTorch drops the code of a subclass
            kinds = {name: kind or cls for name, kind in kinds.items()}
        if custom := [name for name, kind in kinds.items() if kind is None]:
            raise TypeError(f"convert_sync_batchnorm: {custom} are of subclasses, whose own code would be lost")
        for name, layer in norms.items():
            layer.__class__ = kinds[name]  # type: ignore[assignment]
            layer.process_group = process_group
        return module


def _checked(process_group: Any) -> Any:
    if process_group is not None:
        groups.member_of(process_group)
    return process_group

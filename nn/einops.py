"""The layers of einops, which this module needs: what `einops.layers.torch` is to PyTorch."""

from typing import Any

from einops.layers import RearrangeMixin, ReduceMixin
from einops.layers._einmix import _EinmixMixin

import autodiff as ad
from autodiff.core import Tensor

from .module import Module
from .parameter import Parameter

__all__ = ["EinMix", "Rearrange", "Reduce"]


class Rearrange(RearrangeMixin, Module):
    """`einops.rearrange` with a fixed pattern, such as `Rearrange("b c h w -> b (c h w)")`."""

    def forward(self, input: Tensor) -> Tensor:
        """The input, from the shape on the pattern's left to that on its right."""
        return self._apply_recipe(input)


class Reduce(ReduceMixin, Module):
    """`einops.reduce` with a fixed pattern, such as `Reduce("b c h w -> b c", "mean")`."""

    def forward(self, input: Tensor) -> Tensor:
        """The input, reduced over the axes that the pattern's right side lacks."""
        return self._apply_recipe(input)


class EinMix(_EinmixMixin, Module):
    """A dense layer given by a pattern, such as `EinMix("b t c -> b s c", weight_shape="t s", t=8, s=4)`."""

    def _create_parameters(self, weight_shape: Any, weight_bound: float, bias_shape: Any, bias_bound: float) -> None:
        self.weight = Parameter(ad.empty(weight_shape).uniform_(-weight_bound, weight_bound))
        self.bias = None if bias_shape is None else Parameter(ad.empty(bias_shape).uniform_(-bias_bound, bias_bound))

    def _create_rearrange_layers(self, before: Any, before_lengths: Any, after: Any, after_lengths: Any) -> None:
        self.pre_rearrange = None if before is None else Rearrange(before, **before_lengths)
        self.post_rearrange = None if after is None else Rearrange(after, **after_lengths)

    def forward(self, input: Tensor) -> Tensor:
        """The input times the weight, summed over the axes that the pattern's right side lacks, plus the bias."""
        x = input if self.pre_rearrange is None else self.pre_rearrange(input)
        y = ad.einsum(self.einsum_pattern, x, self.weight)
        y = y if self.bias is None else y + self.bias
        return y if self.post_rearrange is None else self.post_rearrange(y)

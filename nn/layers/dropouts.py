"""Dropout layers. In evaluation they return their input."""

from collections.abc import Callable

from autodiff import Tensor

from .. import functional as F
from ..functional.dropouts import check_probability
from ..module import Module

__all__ = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout"]


class _Dropout(Module):
    _function: Callable[..., Tensor]

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_probability(p, type(self).__name__)
        self.p, self.inplace = p, inplace

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.p, self.training, self.inplace)


class Dropout(_Dropout):
    """Zeroes each element with probability `p`, and divides the others by 1 - p."""

    _function = F.dropout


class Dropout1d(_Dropout):
    """`Dropout` of whole channels of (N, C, L) or (C, L)."""

    _function = F.dropout1d


class Dropout2d(_Dropout):
    """`Dropout` of whole channels of (N, C, H, W)."""

    _function = F.dropout2d


class Dropout3d(_Dropout):
    """`Dropout` of whole channels of (N, C, D, H, W) or (C, D, H, W)."""

    _function = F.dropout3d


class AlphaDropout(_Dropout):
    """Dropout for SELU networks: it keeps a mean of 0 and a variance of 1."""

    _function = F.alpha_dropout


class FeatureAlphaDropout(_Dropout):
    """`AlphaDropout` of whole channels of (N, C, *)."""

    _function = F.feature_alpha_dropout

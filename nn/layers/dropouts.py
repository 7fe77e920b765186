"""Dropout layers. In evaluation they return their input."""

from autodiff import Tensor

from .. import functional as F
from ..functional.dropouts import check_probability
from .base import FunctionLayer

__all__ = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout"]


class _Dropout(FunctionLayer):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_probability(p, type(self).__name__)
        self.p, self.inplace = p, inplace

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.p, self.training, self.inplace)


class Dropout(_Dropout, function=F.dropout):
    """Zeroes each element with probability `p`, and divides the others by 1 - p."""


class Dropout1d(_Dropout, function=F.dropout1d):
    """`Dropout` of whole channels of (N, C, L) or (C, L)."""


class Dropout2d(_Dropout, function=F.dropout2d):
    """`Dropout` of whole channels of (N, C, H, W)."""


class Dropout3d(_Dropout, function=F.dropout3d):
    """`Dropout` of whole channels of (N, C, D, H, W) or (C, D, H, W)."""


class AlphaDropout(_Dropout, function=F.alpha_dropout):
    """Dropout for SELU networks: it keeps a mean of 0 and a variance of 1."""


class FeatureAlphaDropout(_Dropout, function=F.feature_alpha_dropout):
    """`AlphaDropout` of whole channels of (N, C, *)."""

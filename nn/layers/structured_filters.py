"""Convolutions whose filters have a structure: Gabor functions, or groups that are learned by pruning."""

import math

import autodiff as ad
from autodiff import Tensor

from .. import functional as F
from ..functional.spatial import Size, per_axis
from ..module import Module
from ..parameter import Buffer, Parameter
from .convolution import Conv2d

__all__ = ["GaborConv2d", "LearnedGroupConv2d"]


class GaborConv2d(Module):
    """Convolution of (N, in_channels, H, W) with Gabor filters, whose settings are learned.

    A filter is exp(-(u² + aspect² v²) / (2 sigma²)) cos(frequency u + phase), where (u, v) is the offset (x, y) from
    the centre in axes turned by `angle`. The filters start as a bank of 8 angles at each of 5 frequencies, with random
    phases; `requires_grad_(False)` keeps them so.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size, stride: Size = 1, padding: Size | str = 0
    ) -> None:
        self.in_channels, self.out_channels, self.stride, self.padding = in_channels, out_channels, stride, padding
        self.kernel_size = per_axis(kernel_size, 2, "GaborConv2d: kernel_size", 1)
        number, angles = ad.arange(out_channels).unsqueeze(1).repeat(1, in_channels), min(out_channels, 8)
        self.angle = Parameter(number % angles * (math.pi / angles))
        self.frequency = Parameter(math.pi / 2 * 2 ** (-0.5 * (number // angles % 5)))
        self.sigma = Parameter(math.pi / self.frequency.detach())
        self.aspect = Parameter(ad.ones(number.shape))
        self.phase = Parameter(ad.rand(number.shape) * math.pi)

    @property
    def weight(self) -> Tensor:
        """The filters, (out_channels, in_channels, kH, kW)."""
        settings = self.angle, self.frequency, self.sigma, self.aspect, self.phase
        angle, frequency, sigma, aspect, phase = (setting[..., None, None] for setting in settings)
        rows, x = (ad.arange(n, dtype=angle.dtype, device=angle.device) - (n - 1) / 2 for n in self.kernel_size)
        y = rows.unsqueeze(1)
        u, v = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
        return (-(u**2 + (aspect * v) ** 2) / (2 * sigma**2)).exp() * (frequency * u + phase).cos()

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight, None, self.stride, self.padding)


class LearnedGroupConv2d(Conv2d):
    """CondenseNet's convolution of (N, in_channels, H, W), in which each group of filters learns which inputs to keep.

    Train with a multiple of `group_lasso()` in the loss, and call `condense()` after each of `condense_factor - 1`
    stages. Each group then reads 1 / condense_factor of the inputs; `mask` (groups, in_channels) shows which.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        padding: Size | str = 0,
        groups: int = 4,
        condense_factor: int = 4,
        bias: bool = False,
    ) -> None:
        if min(groups, condense_factor) < 1 or out_channels % groups or in_channels % condense_factor:
            raise ValueError(
                f"LearnedGroupConv2d: groups={groups} must divide {out_channels} outputs, "
                f"and condense_factor={condense_factor} must divide {in_channels} inputs"
            )
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, bias=bias)
        self.condense_factor, self.mask = condense_factor, Buffer(ad.ones(groups, in_channels, dtype=ad.bool))

    def extra_repr(self) -> str:
        return super().extra_repr().replace("groups=1", f"groups={len(self.mask)}")

    def _grouped_weight(self) -> Tensor:
        """The weights that are left, as (groups, filters, in_channels, kH, kW)."""
        return self.weight.unflatten(0, (len(self.mask), -1)) * self.mask[:, None, :, None, None]

    def group_lasso(self) -> Tensor:
        """The sum, over groups and inputs, of the norm of the weights that join the two."""
        return ad.linalg.vector_norm(self._grouped_weight(), dim=(1, 3, 4)).sum()

    def condense(self) -> None:
        """Cut each group off from the in_channels / condense_factor inputs that it weighs least, in the L1 norm."""
        step, kept = self.in_channels // self.condense_factor, int(self.mask[0].sum())
        if kept <= step:
            raise RuntimeError(f"LearnedGroupConv2d: all {self.condense_factor - 1} stages of condensing are done")
        importance = ad.where(self.mask, self._grouped_weight().detach().abs().sum((1, 3, 4)), math.inf)
        self.mask.scatter_(1, importance.topk(step, largest=False).indices, False)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self._grouped_weight().flatten(0, 1), self.bias)

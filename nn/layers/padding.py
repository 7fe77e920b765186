"""Padding layers. `padding` is one width for all sides, or (before, after) for each axis from the last backwards."""

from collections.abc import Sequence

from autodiff import Tensor
from autodiff.ops.declare import sizes

from .. import functional as F
from ..functional.spatial import Size
from ..module import Module

__all__ = [
    "CircularPad1d", "CircularPad2d", "CircularPad3d", "ConstantPad1d", "ConstantPad2d", "ConstantPad3d",
    "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d", "ReplicationPad1d", "ReplicationPad2d",
    "ReplicationPad3d", "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
]  # fmt: skip


class _Pad(Module):
    rank: int
    mode = "constant"
    value = 0.0

    def __init__(self, padding: Size) -> None:
        super().__init__()
        name, count = type(self).__name__, 2 * self.rank
        self.padding = sizes((padding,), name) * (1 if isinstance(padding, Sequence) else count)
        if len(self.padding) != count:
            raise ValueError(f"{name}: padding must be one width, or {count} of them; got {padding}")

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self.mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: Size, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPad):
    """Pads the last axis with `value`."""

    rank = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two axes with `value`."""

    rank = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three axes with `value`."""

    rank = 3


class ZeroPad1d(_Pad):
    """Pads the last axis with zeros."""

    rank = 1


class ZeroPad2d(_Pad):
    """Pads the last two axes with zeros."""

    rank = 2


class ZeroPad3d(_Pad):
    """Pads the last three axes with zeros."""

    rank = 3


class ReflectionPad1d(_Pad):
    """Pads the last axis with a mirror image that leaves out the edge."""

    rank, mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two axes with a mirror image that leaves out the edge."""

    rank, mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads the last three axes with a mirror image that leaves out the edge."""

    rank, mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last axis by repeating the edge."""

    rank, mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads the last two axes by repeating the edge."""

    rank, mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads the last three axes by repeating the edge."""

    rank, mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads the last axis with the far end."""

    rank, mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads the last two axes with the far end."""

    rank, mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads the last three axes with the far end."""

    rank, mode = 3, "circular"

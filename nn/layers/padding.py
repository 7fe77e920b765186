"""Padding layers. `padding` is one width for all sides, or (before, after) for each axis from the last backwards."""

from collections.abc import Sequence
from typing import Any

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
    mode: str
    value = 0.0

    def __init_subclass__(cls, rank: int | None = None, mode: str = "constant", **options: Any) -> None:
        super().__init_subclass__(**options)
        if rank is not None:
            cls.rank, cls.mode = rank, mode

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


class ConstantPad1d(_ConstantPad, rank=1):
    """Pads the last axis with `value`."""


class ConstantPad2d(_ConstantPad, rank=2):
    """Pads the last two axes with `value`."""


class ConstantPad3d(_ConstantPad, rank=3):
    """Pads the last three axes with `value`."""


class ZeroPad1d(_Pad, rank=1):
    """Pads the last axis with zeros."""


class ZeroPad2d(_Pad, rank=2):
    """Pads the last two axes with zeros."""


class ZeroPad3d(_Pad, rank=3):
    """Pads the last three axes with zeros."""


class ReflectionPad1d(_Pad, rank=1, mode="reflect"):
    """Pads the last axis with a mirror image that leaves out the edge."""


class ReflectionPad2d(_Pad, rank=2, mode="reflect"):
    """Pads the last two axes with a mirror image that leaves out the edge."""


class ReflectionPad3d(_Pad, rank=3, mode="reflect"):
    """Pads the last three axes with a mirror image that leaves out the edge."""


class ReplicationPad1d(_Pad, rank=1, mode="replicate"):
    """Pads the last axis by repeating the edge."""


class ReplicationPad2d(_Pad, rank=2, mode="replicate"):
    """Pads the last two axes by repeating the edge."""


class ReplicationPad3d(_Pad, rank=3, mode="replicate"):
    """Pads the last three axes by repeating the edge."""


class CircularPad1d(_Pad, rank=1, mode="circular"):
    """Pads the last axis with the far end."""


class CircularPad2d(_Pad, rank=2, mode="circular"):
    """Pads the last two axes with the far end."""


class CircularPad3d(_Pad, rank=3, mode="circular"):
    """Pads the last three axes with the far end."""

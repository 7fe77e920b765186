"""Small pieces of many heads."""

import functools
import math
from typing import Any, TypeVar

from ... import init
from ...blocks import Conv2dNormActivation, Maker
from ...blocks.initialization import he_by_outputs, initialize
from ...layers import Sequential
from ...module import Module

M = TypeVar("M", bound=Module)


def initialised(module: M, std: float | None = None, prior: float = 0.5) -> M:
    """Draw its layers' weights with deviation `std`, by default He's; and set the biases to the logit of `prior`."""
    fill = he_by_outputs if std is None else functools.partial(init.normal_, std=std)
    initialize(module, fill, fill, bias=math.log(prior / (1 - prior)))
    return module


def tower(in_channels: int, channels: int, depth: int, norm_layer: Maker | None = None) -> Sequential:
    """`depth` 3x3 convolutions, each with a ReLU, from (N, in_channels, H, W) to (N, channels, H, W)."""
    widths = [in_channels, *[channels] * depth][:depth]
    return initialised(Sequential(*(Conv2dNormActivation(width, channels, norm_layer=norm_layer) for width in widths)))


def taken(options: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove the options whose names begin with `prefix`, and return them without it."""
    return {name.removeprefix(prefix): options.pop(name) for name in list(options) if name.startswith(prefix)}

"""The first artificial neurons: a weighted sum and a threshold."""

import autodiff as ad
from autodiff.core import Operand, Tensor, as_operand
from autodiff.devices import Device
from autodiff.dtypes import DType
from autodiff.ops.declare import require

from .. import functional as F
from .. import init
from ..module import Module
from ..parameter import Buffer

__all__ = ["McCullochPitts", "Perceptron"]


class McCullochPitts(Module):
    """1 where the weighted sum reaches `threshold`, else 0 (McCulloch and Pitts, 1943). Nothing is learned.

    A weight (in,) takes (..., in) to (...), and a weight (out, in) takes it to (..., out). The threshold is a number,
    or one for each unit. `McCullochPitts([1, 1], 2)` is AND, and `McCullochPitts([-1], 0)` is NOT.
    """

    def __init__(self, weight: Operand, threshold: Operand, dtype: DType = None) -> None:
        dtype = ad.get_default_dtype() if dtype is None else dtype
        self.weight, self.threshold = (Buffer(ad.tensor(value, dtype=dtype)) for value in (weight, threshold))
        if self.weight.ndim not in (1, 2) or self.threshold.shape not in ((), self.weight.shape[:-1]):
            shapes = f"a weight of shape {self.weight.shape} and a threshold of shape {self.threshold.shape}"
            raise ValueError(f"McCullochPitts: {shapes} do not describe a unit or a layer of them")

    def forward(self, input: Tensor) -> Tensor:
        dtype = self.weight.dtype
        return (F.linear(as_operand(input).to(dtype), self.weight) >= self.threshold).to(dtype)


class Perceptron(Module):
    """1 where x·weight + bias ≥ 0, else 0, from (..., in_features) to (...) (Rosenblatt, 1958).

    The step has no useful gradient, so `learn` takes the place of an optimizer.
    """

    def __init__(self, in_features: int, device: Device = None, dtype: DType = None) -> None:
        self.in_features = in_features
        self.weight = init.new_parameter(in_features, device=device, dtype=dtype)
        self.bias = init.new_parameter(device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        dtype = self.weight.dtype
        return (F.linear(as_operand(input).to(dtype), self.weight, self.bias) >= 0).to(dtype)

    @ad.no_grad()
    def learn(self, inputs: Tensor, targets: Tensor, lr: float = 1.0) -> int:
        """One pass of w += lr (y − ŷ) x over inputs (N, in_features) and targets (N,) of 0 or 1, in their order.

        Returns the number of mistakes. If a plane separates the classes, it reaches 0 after finitely many passes.
        """
        inputs, targets = (as_operand(values).to(self.weight.dtype) for values in (inputs, targets))
        if targets.ndim != 1 or inputs.shape != (len(targets), self.in_features):
            raise ValueError(
                f"Perceptron: expected inputs (N, {self.in_features}) and targets (N,), "
                f"got {inputs.shape} and {targets.shape}"
            )
        require(inputs.isfinite(), inputs, "Perceptron: inputs must be finite")
        require((targets == 0) | (targets == 1), targets, "Perceptron: targets must be 0 or 1")
        mistakes = 0
        for x, y in zip(inputs, targets, strict=True):
            if error := (y - self(x)).item():
                self.weight.add_(x, alpha=lr * error)
                self.bias.add_(lr * error)
                mistakes += 1
        return mistakes

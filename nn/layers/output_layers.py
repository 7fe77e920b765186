"""Last layers for many classes, which go from features straight to a loss."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import autodiff as ad
from autodiff import Tensor
from autodiff.devices import Device
from autodiff.dtypes import DType
from autodiff.ops.neural.losses import checked_labels

from .. import functional as F
from ..functional.classification import LinearCrossEntropyOptions
from ..module import Module
from .containers import ModuleList, Sequential
from .linear import Linear
from .losses import _WeightedLoss

__all__ = ["AdaptiveLogSoftmaxWithLoss", "LinearCrossEntropyLoss", "LinearCrossEntropyOptions"]


class LinearCrossEntropyLoss(_WeightedLoss):
    """A dense layer from features (N, in_features), and the cross-entropy. See `functional.linear_cross_entropy`."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: Device = None,
        dtype: DType = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: LinearCrossEntropyOptions | None = None,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.num_classes, self.out_features, self.options = num_classes, out_features, options
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing
        self.linear = Linear(in_features, num_classes * math.prod(out_features), bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.linear_cross_entropy(
            input,
            self.linear.weight.unflatten(0, (self.num_classes, *self.out_features)),
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
        )


class AdaptiveSoftmaxOutput(NamedTuple):
    """The log-probability of each label, and the mean of their negatives."""

    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """A softmax in two steps (Grave et al., 2017), for classes that are numbered from the commonest.

    The head chooses among the classes below `cutoffs[0]` and a cluster for each later range of them. Each cluster has a
    softmax of its own, on `div_value` times fewer features than the one before.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        self.in_features, self.n_classes, self.div_value, self.head_bias = in_features, n_classes, div_value, head_bias
        self.cutoffs = [*cutoffs, n_classes]
        if len(self.cutoffs) < 2 or any(low >= high for low, high in itertools.pairwise([0, *self.cutoffs])):
            raise ValueError(f"AdaptiveLogSoftmaxWithLoss: cutoffs must rise from 1 to {n_classes - 1}, got {cutoffs}")
        self.shortlist_size, self.n_clusters = self.cutoffs[0], len(self.cutoffs) - 1
        self.head_size = self.shortlist_size + self.n_clusters
        self.head, self.tail = Linear(in_features, self.head_size, head_bias, device, dtype), ModuleList()
        for depth, (low, high) in enumerate(itertools.pairwise(self.cutoffs), 1):
            sizes = in_features, int(in_features // div_value**depth), high - low
            self.tail.append(Sequential(*(Linear(*pair, False, device, dtype) for pair in itertools.pairwise(sizes))))

    def reset_parameters(self) -> None:
        """Draw every weight afresh."""
        for layer in (self.head, *itertools.chain(*self.tail)):
            layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> AdaptiveSoftmaxOutput:
        """For features (N, in_features) and labels (N,). N may be left out. Only the labels' clusters are computed."""
        name = type(self).__name__
        if input_.shape[:-1] != target_.shape or target_.ndim > 1:
            raise ValueError(f"{name}: expected features (N, D) and labels (N,), got {input_.shape}, {target_.shape}")
        x, labels = ad.atleast_2d(input_), checked_labels(target_.reshape(-1), count=self.n_classes, name=name)
        choices, within = labels, x.new_zeros(len(x))
        for cluster, (low, high) in enumerate(itertools.pairwise(self.cutoffs)):
            is_inside = (labels >= low) & (labels < high)
            if len(rows := is_inside.nonzero()[:, 0]):
                choices = ad.where(is_inside, self.shortlist_size + cluster, choices)
                losses = F.cross_entropy(self.tail[cluster](x[rows]), labels[rows] - low, reduction="none")
                within = within.index_add(0, rows, losses)
        losses = F.cross_entropy(self.head(x), choices, reduction="none") + within
        return AdaptiveSoftmaxOutput(-losses.reshape(target_.shape), losses.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probabilities (N, n_classes) of all classes."""
        common, *clusters = self.head(input).log_softmax(1).split([self.shortlist_size, *[1] * self.n_clusters], 1)
        rare = [share + layers(input).log_softmax(1) for share, layers in zip(clusters, self.tail, strict=True)]
        return ad.cat([common, *rare], 1)

    def predict(self, input: Tensor) -> Tensor:
        """The likeliest class (N,). Clusters are computed only for the rows in which the head prefers one."""
        best = self.head(input).argmax(1)
        if (is_open := best >= self.shortlist_size).any():
            best[is_open] = self.log_prob(input[is_open]).argmax(1)
        return best

"""What all classifiers share: a body that makes feature maps, which detectors and segmenters borrow, and a head."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import autodiff as ad
from autodiff import Tensor

from .. import functional as F
from ..layers import Sequential
from ..layers.containers import run_sequence
from ..module import Module
from ..module.training_mode import in_mode

# Two image sizes that every stride divides. A map's sizes for them differ by their difference over its stride.
_PROBES = (256, 512)


class Classifier(Module):
    """From images (N, in_channels, H, W) to logits (N, num_classes): the children named in `body`, then `classify`.

    A name in `body` may go one level down, as "trunk.stage1". A layer may pass on a tuple that starts with its map.
    """

    body: tuple[str, ...] = ("features",)
    # How many of the body's last layers only prepare for the head, so that a backbone does without them.
    head_layers = 0

    def classify(self, features: Tensor) -> Tensor:
        """Logits from the body's last map."""
        return self.classifier(F.adaptive_avg_pool2d(features, 1).flatten(1))

    def forward(self, x: Tensor) -> Any:
        check_images(self, x)
        return self.classify(run_sequence([attrgetter(name)(self) for name in self.body], x))


def check_images(model: Module, x: Tensor) -> None:
    """Refuse one image without a batch axis, whose channels a head would take for samples."""
    if x.ndim != 4:
        raise ValueError(f"{type(model).__name__}: expected images (N, C, H, W), got shape {tuple(x.shape)}")


def checked_backbone(backbone: object) -> Module:
    """`backbone`, if it is a module that says which maps it returns."""
    if not isinstance(backbone, Module) or not isinstance(getattr(backbone, "channels", None), Mapping):
        raise TypeError(
            "backbone must be a classifier's name, or a module that returns {stride: map} and has `channels`, such as "
            f"create(name, features_only=True); got {type(backbone).__name__}"
        )
    return backbone


def first_convolution(model: Module) -> tuple[str, Tensor]:
    """The key and the weight (out_channels, in_channels, kH, kW) of the layer that reads the image."""
    return next((key, tensor) for key, tensor in model.state_dict(keep_vars=True).items() if tensor.ndim >= 4)


def _paths(classifier: Classifier) -> list[str]:
    """The dotted names of the body's layers. A body of one `Sequential` is taken apart."""
    first, *others = classifier.body
    child = attrgetter(first)(classifier)
    if others or not isinstance(child, Sequential):
        return list(classifier.body)
    return [f"{first}.{name}" for name in child._modules]


def _map(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _measure(layers: Sequence[Module], first_weight: Tensor) -> dict[int, tuple[int, int]]:
    """For each stride, how many layers give the last map of that stride, and its channels."""
    # Batches of no images have shapes, but cost no arithmetic.
    small, large = (first_weight.new_zeros((0, first_weight.shape[1], size, size)) for size in _PROBES)
    found = {}
    for count, layer in enumerate(layers, 1):
        with in_mode(layer, training=False), ad.no_grad():
            small, large = layer(small), layer(large)
        found[(_PROBES[1] - _PROBES[0]) // (_map(large).shape[2] - _map(small).shape[2])] = count, _map(small).shape[1]
    return found


class Backbone(Module):
    """A classifier's body: from (N, in_channels, H, W) to {stride: map (N, channels[stride], H / stride, W / stride)}.

    Each map is the last one of its stride, finest first. The layers are the classifier's own, under the same keys;
    those after the last of `out_strides` are left out.
    """

    def __init__(self, classifier: Classifier, out_strides: Sequence[int] | None = None) -> None:
        if not isinstance(classifier, Classifier):
            raise TypeError(f"Backbone: {type(classifier).__name__} has no feature maps by stride")
        paths = _paths(classifier)[: -classifier.head_layers or None]
        layers = [attrgetter(path)(classifier) for path in paths]
        found = _measure(layers, first_convolution(classifier)[1])
        strides = sorted(found if out_strides is None else set(out_strides))
        if not strides or not found.keys() >= set(strides):
            raise ValueError(f"Backbone: {type(classifier).__name__} has the strides {list(found)}, not {out_strides}")
        self.channels = {stride: found[stride][1] for stride in strides}
        self._ends = {stride: found[stride][0] for stride in strides}
        self._paths = paths[: self._ends[strides[-1]]]
        for path, layer in zip(self._paths, layers, strict=False):
            parent, _, name = path.rpartition(".")
            if parent and parent not in self._modules:
                self.add_module(parent, Sequential())
            (getattr(self, parent) if parent else self).add_module(name, layer)
        self.training = classifier.training

    def forward(self, x: Tensor) -> dict[int, Tensor]:
        check_images(self, x)
        layers = [attrgetter(path)(self) for path in self._paths]
        maps, start = {}, 0
        for stride, end in self._ends.items():
            x = run_sequence(layers[start:end], x)
            maps[stride], start = _map(x), end
        return maps

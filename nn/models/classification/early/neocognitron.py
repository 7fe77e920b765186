"""The Neocognitron (Fukushima, 1980), with the cells of its later versions, and a linear read-out."""

from collections.abc import Sequence

import autodiff as ad
from autodiff import Tensor

from .... import functional as F
from ....layers import BatchNorm1d, Linear, Sequential
from ....module import Module
from ....parameter import Buffer
from ...backbone import check_images
from ...registry import register
from ..parts import random_patches

__all__ = ["Neocognitron"]
# How many patches each layer learns from, and in how many rounds.
_PATCHES, _ROUNDS = 20_000, 20


def _contrast(x: Tensor) -> Tensor:
    """The on-centre and off-centre cells: how much brighter, and how much darker, a pixel is than its surround."""
    difference = x - F.avg_pool2d(x, 5, 1, 2, count_include_pad=False)
    return F.relu(ad.cat([difference, -difference], 1))


class _Stage(Module):
    """S-cells, which fire where the cosine of a patch and their plane's template exceeds `threshold`, and then C-cells,
    which take the root mean square of 3x3 S-cells at half the size.
    """

    def __init__(self, channels: int, planes: int, kernel: int, threshold: float) -> None:
        self.templates, self.threshold = Buffer(ad.rand(planes, channels, kernel, kernel)), threshold
        self.kernel = kernel

    def forward(self, x: Tensor) -> Tensor:
        directions = F.normalize(self.templates.flatten(1)).view(self.templates.shape)
        excitation = F.conv2d(x, directions, padding=self.kernel // 2)
        # The V-cells' inhibition is the patch's norm.
        energy = F.avg_pool2d(x.square().sum(1, keepdim=True), self.kernel, 1, self.kernel // 2)
        inhibition = self.kernel * energy.sqrt()
        simple = F.relu(excitation - self.threshold * inhibition) / (1 - self.threshold)
        return F.avg_pool2d(simple.square(), 3, 2, 1).sqrt()

    def self_organize(self, x: Tensor) -> None:
        patches = random_patches(x, self.kernel, _PATCHES).flatten(1)
        strengths = patches.norm(dim=1)
        patches = patches[strengths > strengths.mean() / 2]
        if not len(patches):
            raise ValueError("Neocognitron: these images have no contrast to learn from")
        templates = self._recruit(F.normalize(patches))
        for batch in patches.chunk(_ROUNDS):
            winners = (batch @ F.normalize(templates).T).argmax(1)
            templates = templates.index_add(0, winners, batch)
        self.templates.copy_(templates.view(self.templates.shape))

    def _recruit(self, directions: Tensor) -> Tensor:
        """A first template for each plane: a patch drawn by how poorly the planes so far respond to it."""
        best, recruits = directions.new_zeros(len(directions)), []
        for _ in range(len(self.templates)):
            recruits.append(directions[ad.multinomial((1 - best).clamp(min=1e-6).square(), 1)[0]])
            best = ad.maximum(best, directions @ recruits[-1])
        return ad.stack(recruits)


class Neocognitron(Module):
    """From (N, in_channels, H, W) to logits, through stages of `planes[i]` templates of size `kernels[i]`.

    The templates are buffers, and random until `self_organize` has run. Only the read-out is trained by gradients: a
    dense layer on the last C-cells, averaged to `grid` x `grid` and standardised.
    """

    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 1,
        planes: Sequence[int] = (16, 64, 128),
        kernels: Sequence[int] = (5, 3, 3),
        threshold: float = 0.6,
        grid: int = 4,
    ) -> None:
        if not 0 <= threshold < 1:
            raise ValueError(f"Neocognitron: threshold must lie in [0, 1), got {threshold}")
        rows = zip((2 * in_channels, *planes[:-1]), planes, kernels, strict=True)
        self.stages, self.grid = Sequential(*(_Stage(*row, threshold) for row in rows)), grid
        features = planes[-1] * grid**2
        self.classifier = Sequential(BatchNorm1d(features, affine=False), Linear(features, num_classes))

    @ad.no_grad()
    def self_organize(self, images: Tensor) -> None:
        """Learn the templates from unlabelled images (N, in_channels, H, W), a stage at a time.

        At each patch, the plane that responds most adds the patch to its template, and the others do not change.
        """
        check_images(self, images)
        x = _contrast(images)
        for stage in self.stages:
            stage.self_organize(x)
            x = stage(x)

    def forward(self, x: Tensor) -> Tensor:
        check_images(self, x)
        return self.classifier(F.adaptive_avg_pool2d(self.stages(_contrast(x)), self.grid).flatten(1))


register("classification", Neocognitron, {
    "neocognitron": {},
    "neocognitron_mini": {"planes": (16, 64), "kernels": (3, 3)},
})  # fmt: skip

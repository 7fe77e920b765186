"""DCGAN (Radford et al., 2016), with the usual adversarial losses and a gradient penalty (Gulrajani et al., 2017)."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import autodiff as ad
from autodiff import Tensor, optim
from autodiff.core import as_operand
from autodiff.counts import require_counts

from ... import functional as F
from ... import init
from ...layers import BatchNorm2d, Conv2d, ConvTranspose2d, Flatten, GroupNorm, Sequential, Unflatten
from ...layers.activation import LeakyReLU, ReLU, Tanh
from ...module import Module
from ...module.training_mode import in_mode
from ..registry import register

__all__ = ["DCGAN", "gradient_penalty"]


class _Game(NamedTuple):
    """What a score costs: the discriminator, for a real image and for a fake one, and the generator, for its fake."""

    real: Callable[[Tensor], Tensor]
    fake: Callable[[Tensor], Tensor]
    generator: Callable[[Tensor], Tensor]


_GAMES = {
    "non_saturating": _Game(lambda s: F.softplus(-s), F.softplus, lambda s: F.softplus(-s)),
    "minimax": _Game(lambda s: F.softplus(-s), F.softplus, lambda s: -F.softplus(s)),
    "hinge": _Game(lambda s: (1 - s).relu(), lambda s: (1 + s).relu(), lambda s: -s),
    "wasserstein": _Game(lambda s: -s, lambda s: s, lambda s: -s),
}


def gradient_penalty(critic: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor) -> Tensor:
    """The mean of (‖∇critic‖ − 1)² at a random point between each `real` and `fake` item, both (N, ...).

    The critic must score each item on its own, so it cannot use batch normalisation.
    """
    real, fake = as_operand(real).detach(), as_operand(fake).detach()
    if real.shape != fake.shape or real.ndim < 2:
        raise ValueError(f"gradient_penalty: expected two batches of one shape, got {real.shape} and {fake.shape}")
    share = ad.rand(len(real), *(1,) * (real.ndim - 1), dtype=fake.dtype, device=fake.device)
    with ad.enable_grad():
        between = (fake + share * (real - fake)).requires_grad_()
        (slope,) = ad.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


class DCGAN(Module):
    """A `generator` of images (N, in_channels, image_size, image_size) in [−1, 1], and their `discriminator`.

    The generator takes noise (N, noise_size), and the discriminator gives scores (N,). Each has `width` channels next
    to the image, and twice as many at each halving of the size. `objective` is "non_saturating", "minimax", "hinge" or
    "wasserstein". `penalty` weighs the gradient penalty, and defaults to 10 for "wasserstein" and to 0 otherwise. With
    a penalty the discriminator normalises each image on its own.
    """

    def __init__(
        self,
        in_channels: int = 3,
        image_size: int = 64,
        noise_size: int = 100,
        width: int = 64,
        objective: str = "non_saturating",
        penalty: float | None = None,
    ) -> None:
        require_counts(self, in_channels=in_channels, image_size=image_size, noise_size=noise_size, width=width)
        if objective not in _GAMES:
            raise ValueError(f"DCGAN: objective must be one of {list(_GAMES)}, got {objective!r}")
        if penalty is None:
            penalty = 10.0 if objective == "wasserstein" else 0.0
        if not 0 <= penalty < math.inf:
            raise ValueError(f"DCGAN: penalty must be a number from 0, got {penalty}")
        if image_size % 2:
            raise ValueError(f"DCGAN: image_size must be even, got {image_size}")
        self.shape, self.noise_size = (in_channels, image_size, image_size), noise_size
        self.objective, self.penalty = objective, penalty
        widths, size = [width], image_size // 2
        while size % 2 == 0 and size >= 8:
            widths, size = [*widths, 2 * widths[-1]], size // 2

        first = ConvTranspose2d(noise_size, widths[-1], size, bias=False)
        self.generator = Sequential(Unflatten(1, (noise_size, 1, 1)), first, BatchNorm2d(widths[-1]), ReLU())
        for wide, narrow in itertools.pairwise(widths[::-1]):
            self.generator.extend([ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False), BatchNorm2d(narrow), ReLU()])
        self.generator.extend([ConvTranspose2d(width, in_channels, 4, 2, 1), Tanh()])

        # Without this bias, a shallow discriminator could not tell an image from a fainter copy.
        self.discriminator = Sequential(Conv2d(in_channels, width, 4, 2, 1), LeakyReLU(0.2))
        for narrow, wide in itertools.pairwise(widths):
            norm = GroupNorm(1, wide) if penalty else BatchNorm2d(wide)
            self.discriminator.extend([Conv2d(narrow, wide, 4, 2, 1, bias=False), norm, LeakyReLU(0.2)])
        self.discriminator.extend([Conv2d(widths[-1], 1, size, bias=False), Flatten(0)])
        for layer in self.modules():
            if isinstance(layer, Conv2d | ConvTranspose2d):
                init.normal_(layer.weight, std=0.02)

    def forward(self, noise: Tensor) -> Tensor:
        return self.generator(noise)

    def noise(self, count: int, generator: ad.Generator | None = None) -> Tensor:
        """Standard normal inputs (count, noise_size) for the generator."""
        require_counts(self, count=count)
        like = next(self.parameters())
        return ad.randn(count, self.noise_size, dtype=like.dtype, device=like.device, generator=generator)

    def sample(self, count: int = 1, *, generator: ad.Generator | None = None) -> Tensor:
        """Draw `count` images, in evaluation mode."""
        with in_mode(self, training=False), ad.no_grad():
            return self(self.noise(count, generator))

    def discriminator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        """The discriminator's loss, with its penalty. No gradient reaches the generator."""
        game, fake = _GAMES[self.objective], fake.detach()
        loss = game.real(self._scores(real)).mean() + game.fake(self._scores(fake)).mean()
        return loss + self.penalty * gradient_penalty(self.discriminator, real, fake) if self.penalty else loss

    def generator_loss(self, fake: Tensor) -> Tensor:
        """How badly `fake` images fool the discriminator. It also serves as a regulariser on another model's output."""
        return _GAMES[self.objective].generator(self._scores(fake)).mean()

    def training_step(
        self,
        real: Tensor,
        *,
        generator_optimizer: optim.Optimizer | None,
        discriminator_optimizer: optim.Optimizer | None,
    ) -> dict[str, Tensor]:
        """Update the discriminator on a batch of `real` images in [−1, 1], and then the generator. Returns both losses.

        A player whose optimizer is None stays as it is, so that the other can take several steps to its one.
        """
        real = self._checked(real)
        for name, optimizer in ("generator", generator_optimizer), ("discriminator", discriminator_optimizer):
            held = {id(p) for group in optimizer.param_groups for p in group["params"]} if optimizer else set()
            if not held <= set(map(id, getattr(self, name).parameters())):
                raise ValueError(f"DCGAN: {name}_optimizer must hold only the parameters of the {name}")
        with in_mode(self, training=True), ad.enable_grad():
            fake = self(self.noise(len(real)))
            discriminator_loss = _descend(discriminator_optimizer, self.discriminator_loss(real, fake))
            generator_loss = _descend(generator_optimizer, self.generator_loss(fake))
        return {"generator": generator_loss, "discriminator": discriminator_loss}

    def _checked(self, images: Tensor) -> Tensor:
        images = as_operand(images)
        if images.shape[1:] != self.shape or not images.is_floating_point():
            raise ValueError(f"DCGAN: expected a batch of {self.shape} floats, got {images.dtype} of {images.shape}")
        return images

    def _scores(self, images: Tensor) -> Tensor:
        return self.discriminator(self._checked(images))


def _descend(optimizer: optim.Optimizer | None, loss: Tensor) -> Tensor:
    """One step on `loss`, which gives a gradient to the optimizer's parameters alone."""
    if optimizer is not None:
        optimizer.zero_grad()
        loss.backward(inputs=[p for group in optimizer.param_groups for p in group["params"] if p.requires_grad])
        optimizer.step()
    return loss.detach()


register("generative", DCGAN, {"dcgan": {}, "wgan_gp": {"objective": "wasserstein"}})

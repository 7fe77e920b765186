"""Deep models that are built from restricted Boltzmann machines, one layer at a time."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Self

import autodiff as ad
from autodiff import Tensor
from autodiff.devices import Device
from autodiff.dtypes import DType

from .. import functional as F
from ..layers import Linear, ModuleList, Sequential
from ..layers.activation import Sigmoid
from ..module import Module
from .undirected import RBM, EnergyModel, coin_flips

__all__ = ["DBM", "DBN", "DeepAutoencoder"]


def _adjacent(sizes: Sequence[int], name: str) -> list[tuple[int, int]]:
    if len(sizes) < 2 or min(sizes) < 1:
        raise ValueError(f"{name}: expected the positive sizes of two or more layers, visible first, got {sizes}")
    return list(pairwise(sizes))


class _Stack(Module):
    """RBMs, each on the hidden units of the one before."""

    def __init__(self, sizes: Sequence[int], device: Device = None, dtype: DType = None) -> None:
        self.sizes = tuple(sizes)
        self.rbms = ModuleList(RBM(*pair, device, dtype) for pair in _adjacent(sizes, type(self).__name__))

    def _gain(self, layer: int) -> int:
        """The factor on a layer's log-odds while one RBM alone drives it."""
        return 1

    def _upward(self, visible: Tensor, depth: int) -> list[Tensor]:
        """The visible units, and the probabilities of the next `depth` layers, each given the one below."""
        layers = [self.rbms[0]._units(visible, self.sizes[0])]
        for layer, rbm in enumerate(self.rbms[:depth], 1):
            layers.append(ad.sigmoid(self._gain(layer) * rbm.hidden_logits(layers[-1])))
        return layers

    def _greedy_loss(self, visible: Tensor, level: int, steps: int) -> Tensor:
        """The contrastive divergence of RBM `level`, with its two layers' gains."""
        rbm, down, up = self.rbms[level], self._gain(level), self._gain(level + 1)
        with ad.no_grad():
            below, above = self._upward(visible, level + 1)[-2:]
            data = ad.cat([below, above], -1)
            for _ in range(steps):
                below = coin_flips(down * rbm.visible_logits(ad.bernoulli(above)))
                above = ad.sigmoid(up * rbm.hidden_logits(below))
        return rbm.energy(data).mean() - rbm.energy(ad.cat([below, above], -1)).mean()

    def pretrain(self, batches: Iterable[Any], optimizer: Any, epochs: int = 1, steps: int = 1) -> Self:
        """Train each RBM in turn for `epochs`, by `steps`-step contrastive divergence on the features below it.

        `batches` is a list or a `DataLoader` of data (N, sizes[0]) in [0, 1], or of tuples that start with it.
        `optimizer` holds all the parameters; only those of the RBM in training get gradients, so the rest stay put.
        """
        name = type(self).__name__
        if hasattr(batches, "__next__"):
            raise TypeError(f"{name}: pretrain reads the batches many times: pass a list or a DataLoader, no iterator")
        if steps < 1:
            raise ValueError(f"{name}: steps must be at least 1, got {steps}")
        for level in range(len(self.rbms)):
            for _ in range(epochs):
                for batch in batches:
                    optimizer.zero_grad()
                    self._greedy_loss(batch[0] if isinstance(batch, tuple | list) else batch, level, steps).backward()
                    optimizer.step()
        optimizer.zero_grad()
        return self


class DBN(_Stack):
    """A deep belief network with layers of `sizes`, visible first (Hinton, Osindero and Teh, 2006).

    The top two layers are an RBM, and each lower layer is drawn given the one above. Calling it gives the top layer's
    probabilities, from (..., sizes[0]) to (..., sizes[-1]): features that back-propagation can tune further.
    """

    def forward(self, visible: Tensor) -> Tensor:
        return self._upward(visible, len(self.rbms))[-1]

    @ad.no_grad()
    def sample(self, count: int, steps: int = 100) -> Tensor:
        """Visible units (count, sizes[0]): `steps` Gibbs sweeps of the top RBM, and then one pass down."""
        *lower, top = self.rbms
        layer = top.sample(count, steps)
        for rbm in reversed(lower):
            layer = coin_flips(rbm.visible_logits(layer))
        return layer

    def log_prob(self, visible: Tensor) -> Tensor:
        """The exact ln p(visible), from (..., sizes[0]) to (...). Each hidden layer must be small."""
        *lower, top = self.rbms
        layers = [*self._upward(visible, 0), *(rbm.configurations(rbm.hidden_size) for rbm in lower)]
        log_prob = top.log_prob(layers[-1])
        for rbm, (below, above) in reversed(list(zip(lower, pairwise(layers), strict=True))):
            logits = rbm.visible_logits(above)
            log_conditional = below @ logits.T + F.logsigmoid(-logits).sum(-1)
            log_prob = ad.logsumexp(log_conditional + log_prob, -1)
        return log_prob


class DBM(_Stack, EnergyModel):
    """A deep Boltzmann machine with layers of `sizes`, visible first (Salakhutdinov and Hinton, 2009).

    Its energy is the sum of its RBMs' energies, and a state holds the layers in order. After `pretrain`, train it as a
    whole with `contrastive_loss`. `infer` gives the mean-field probabilities after `inference_steps` rounds; calling
    it gives those of the top layer, from (..., sizes[0]) to (..., sizes[-1]).
    """

    def __init__(
        self, sizes: Sequence[int], inference_steps: int = 10, device: Device = None, dtype: DType = None
    ) -> None:
        super().__init__(sizes, device, dtype)
        self.visible_size, self.hidden_size, self.inference_steps = sizes[0], sum(sizes[1:]), inference_steps

    def _gain(self, layer: int) -> int:
        # An inner layer listens to two RBMs, so one alone counts double.
        return 2 if 0 < layer < len(self.rbms) else 1

    def _logits(self, layers: list[Tensor], layer: int) -> Tensor:
        """The log-odds of one layer, given its neighbours."""
        if layer == 0:
            return self.rbms[0].visible_logits(layers[1])
        from_below = self.rbms[layer - 1].hidden_logits(layers[layer - 1])
        if layer == len(self.rbms):
            return from_below
        return from_below + self.rbms[layer].visible_logits(layers[layer + 1])

    def energy(self, state: Tensor) -> Tensor:
        pairs = pairwise(self._units(state, self.size).split(self.sizes, -1))
        return ad.stack([rbm.energy(ad.cat(pair, -1)) for rbm, pair in zip(self.rbms, pairs, strict=True)]).sum(0)

    def infer(self, visible: Tensor) -> Tensor:
        layers = self._upward(visible, len(self.rbms))
        for layer in [*range(1, len(layers))] * self.inference_steps:
            layers[layer] = ad.sigmoid(self._logits(layers, layer))
        return ad.cat(layers, -1)

    def sweep(self, state: Tensor) -> Tensor:
        layers = list(state.split(self.sizes, -1))
        # The visible layer comes last, so that it is drawn from sampled units even after `infer`.
        for layer in reversed(range(len(layers))):
            layers[layer] = coin_flips(self._logits(layers, layer))
        return ad.cat(layers, -1)

    def forward(self, visible: Tensor) -> Tensor:
        return self.infer(visible)[..., -self.sizes[-1] :]


class DeepAutoencoder(Module):
    """Sigmoid layers of `sizes`, input first, as `encoder`, and their mirror image as `decoder`.

    Calling it reconstructs (..., sizes[0]) in [0, 1]. `from_dbn` starts it from pre-trained weights, and
    back-propagation tunes it (Hinton and Salakhutdinov, 2006).
    """

    def __init__(self, sizes: Sequence[int], device: Device = None, dtype: DType = None) -> None:
        self.sizes, self.encoder, self.decoder = tuple(sizes), Sequential(), Sequential()
        pairs = _adjacent(sizes, "DeepAutoencoder")
        for below, above in pairs:
            self.encoder.extend([Linear(below, above, device=device, dtype=dtype), Sigmoid()])
        for below, above in reversed(pairs):
            self.decoder.extend([Linear(above, below, device=device, dtype=dtype), Sigmoid()])

    @classmethod
    def from_dbn(cls, dbn: DBN) -> Self:
        """Unroll a stack: the encoder and the decoder each get their own copy of its weights."""
        model = cls(dbn.sizes, dtype=dbn.rbms[0].weight.dtype)
        for rbm, up, down in zip(dbn.rbms, model.encoder[::2], model.decoder[-2::-2], strict=True):
            up.load_state_dict({"weight": rbm.weight.detach().T, "bias": rbm.hidden_bias.detach()})
            down.load_state_dict({"weight": rbm.weight.detach(), "bias": rbm.visible_bias.detach()})
        return model

    def forward(self, input: Tensor) -> Tensor:
        return self.decoder(self.encoder(input))

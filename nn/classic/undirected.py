"""Networks of two-valued units with symmetric couplings, where p(state) ∝ exp(−energy)."""

from collections.abc import Callable, Iterable
from typing import Any

import autodiff as ad
from autodiff.core import Operand, Tensor, as_operand
from autodiff.devices import Device
from autodiff.dtypes import DType
from autodiff.ops.declare import require

from .. import functional as F
from .. import init
from ..module import Module
from ..parameter import Buffer

__all__ = ["RBM", "BoltzmannMachine", "EnergyModel", "Hopfield", "MarkovNetwork"]

# An exact sum visits 2 ** units states.
_MOST_ENUMERATED_UNITS = 20


def coin_flips(logits: Tensor) -> Tensor:
    """1 with probability σ(logits), else 0."""
    return ad.bernoulli(ad.sigmoid(logits))


class EnergyModel(Module):
    """What the undirected models share. A subclass defines `energy`, `infer` and `sweep`.

    A state (..., size) holds the visible units and then the hidden ones. Units are 0 or 1, or ±1 with `spins`; values
    in between stand for expectations. To learn, give `contrastive_loss` to any optimizer. `free_energy`,
    `log_partition` and `log_prob` are exact, and so raise where they would enumerate more than 20 units.
    """

    visible_size: int
    hidden_size = 0
    spins = False

    @property
    def size(self) -> int:
        """The number of units."""
        return self.visible_size + self.hidden_size

    @property
    def _dtype(self) -> DType:
        return next(self.parameters()).dtype

    def _units(self, values: Operand, count: int) -> Tensor:
        """`values` in the model's dtype, if they can be those of `count` units."""
        name, values, lowest = type(self).__name__, as_operand(values).to(self._dtype), -1 if self.spins else 0
        if values.shape[-1:] != (count,):
            raise ValueError(f"{name}: expected the values of {count} units, (..., {count}), got {values.shape}")
        require((values >= lowest) & (values <= 1), values, f"{name}: a unit's value must lie in [{lowest}, 1]")
        return values

    def _from_bits(self, bits: Tensor) -> Tensor:
        return (2 * bits - 1 if self.spins else bits).to(self._dtype)

    def _random_units(self, *shape: int) -> Tensor:
        return self._from_bits(ad.randint(2, shape))

    def configurations(self, count: int) -> Tensor:
        """Every setting of `count` units, (2 ** count, count), in the order of binary numbers."""
        if count > _MOST_ENUMERATED_UNITS:
            raise ValueError(
                f"{type(self).__name__}: an exact sum over {count} units has 2**{count} terms; "
                f"the most is {_MOST_ENUMERATED_UNITS} units"
            )
        return self._from_bits(ad.arange(2**count)[:, None] // 2 ** ad.arange(count).flip(0) % 2)

    def energy(self, state: Tensor) -> Tensor:
        """The energy (...) of states (..., size)."""
        raise NotImplementedError

    def infer(self, visible: Tensor) -> Tensor:
        """Visible units (..., visible_size) completed to a state (..., size) by what they imply of the hidden ones."""
        raise NotImplementedError

    def sweep(self, state: Tensor) -> Tensor:
        """A new state, in which each unit is drawn once given the others. `gibbs` checks its input and calls this."""
        raise NotImplementedError

    def forward(self, state: Tensor) -> Tensor:
        return self.energy(state)

    def free_energy(self, visible: Tensor) -> Tensor:
        """−ln Σ exp(−energy) over the hidden units, from (..., visible_size) to (...)."""
        visible, hidden = self._units(visible, self.visible_size), self.configurations(self.hidden_size)
        pairs = (*visible.shape[:-1], len(hidden))
        states = ad.cat([visible[..., None, :].expand(*pairs, -1), hidden.expand(*pairs, -1)], -1)
        return -ad.logsumexp(-self.energy(states), -1)

    def log_partition(self) -> Tensor:
        """ln Σ exp(−energy) over all states."""
        return ad.logsumexp(-self.energy(self.configurations(self.size)), 0)

    def log_prob(self, visible: Tensor) -> Tensor:
        """ln p(visible), from (..., visible_size) to (...)."""
        return -self.free_energy(visible) - self.log_partition()

    @ad.no_grad()
    def gibbs(self, state: Tensor, steps: int = 1) -> Tensor:
        """States (..., size) after `steps` sweeps of Gibbs sampling."""
        if steps < 1:
            raise ValueError(f"{type(self).__name__}: steps must be at least 1, got {steps}")
        state = self._units(state, self.size)
        for _ in range(steps):
            state = self.sweep(state)
        return state

    def sample(self, count: int, steps: int = 100) -> Tensor:
        """The visible units (count, visible_size) of chains that run for `steps` sweeps from random states."""
        return self.gibbs(self._random_units(count, self.size), steps)[:, : self.visible_size]

    def contrastive_loss(self, visible: Tensor, steps: int = 1, chains: Tensor | None = None) -> Tensor:
        """The mean energy of data (..., visible_size) less that of the model's samples.

        Descending it is the Boltzmann rule, ΔW ∝ ⟨ssᵀ⟩data − ⟨ssᵀ⟩model; its value is no measure of fit. The samples
        are `steps` sweeps away from the data (contrastive divergence), or else are the states `chains` (..., size),
        which the caller keeps and advances with `gibbs` (persistent contrastive divergence).
        """
        with ad.no_grad():
            data = self.infer(visible)
        samples = self.gibbs(data, steps) if chains is None else self._units(chains, self.size).detach()
        return self._expected_energy(data).mean() - self._expected_energy(samples).mean()

    def _expected_energy(self, state: Tensor) -> Tensor:
        """The energy, or a stand-in whose gradient has the same mean and less noise."""
        return self.energy(state)


class MarkovNetwork(EnergyModel):
    """`size` visible units with energy −½ sᵀWs − bᵀs, where W is `couplings()`.

    `edges` lists the pairs of units that are linked; by default all are.
    """

    def __init__(
        self,
        size: int,
        edges: Iterable[tuple[int, int]] | None = None,
        spins: bool = False,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        self.visible_size, self.spins = size, spins
        self.weight = init.new_parameter(size, size, device=device, dtype=dtype)
        self.bias = init.new_parameter(size, device=device, dtype=dtype)
        linked = ~ad.eye(size, dtype=ad.bool) if edges is None else ad.zeros(size, size, dtype=ad.bool)
        for i, j in () if edges is None else edges:
            if i == j or not (0 <= i < size and 0 <= j < size):
                raise ValueError(f"{type(self).__name__}: the edge ({i}, {j}) does not join two of {size} units")
            linked[i, j] = linked[j, i] = True
        self.linked = Buffer(linked.to(device))

    def couplings(self) -> Tensor:
        """The symmetric part of `weight`, (size, size), with 0 on the diagonal and between units with no link."""
        return ad.where(self.linked, (self.weight + self.weight.T) / 2, 0)

    def energy(self, state: Tensor) -> Tensor:
        state = self._units(state, self.size)
        return -(state * (state @ self.couplings() / 2 + self.bias)).sum(-1)

    def infer(self, visible: Tensor) -> Tensor:
        return self._units(visible, self.size)

    def sweep(self, state: Tensor) -> Tensor:
        return self._update_in_turn(state, range(self.size), self._draw)

    def _draw(self, field: Tensor) -> Tensor:
        # Flipping a spin moves it by 2, and so changes the energy by twice its field.
        return self._from_bits(coin_flips(2 * field if self.spins else field))

    def _update_in_turn(self, state: Tensor, units: Iterable[int], rule: Callable[[Tensor], Tensor]) -> Tensor:
        """A copy of `state` in which each of `units` in turn is set to `rule(Σⱼ wᵢⱼsⱼ + bᵢ)`."""
        state, couplings = state.clone(), self.couplings()
        for unit in units:
            state[..., unit] = rule(state @ couplings[unit] + self.bias[unit])
        return state


class Hopfield(MarkovNetwork):
    """An associative memory of `size` units of ±1 (Hopfield, 1982). It holds about 0.14 random patterns per unit."""

    def __init__(self, size: int, device: Device = None, dtype: DType = None) -> None:
        super().__init__(size, spins=True, device=device, dtype=dtype)

    @ad.no_grad()
    def store(self, patterns: Tensor) -> None:
        """Replace the memory by Hebb's rule: wᵢⱼ is the mean of xᵢxⱼ over patterns (..., size) of ±1."""
        patterns = self._units(patterns, self.size).reshape(-1, self.size)
        if not len(patterns):
            raise ValueError("Hopfield: there are no patterns to store")
        require(patterns.abs() == 1, patterns, "Hopfield: a pattern holds only -1 and 1")
        self.weight.copy_(self.linked * (patterns.T @ patterns) / len(patterns))

    @ad.no_grad()
    def forward(self, state: Tensor, synchronous: bool = False, max_steps: int = 100) -> Tensor:
        """Recall from cues (..., size), with 0 for an unknown unit: sᵢ = 1 if Σⱼ wᵢⱼsⱼ + bᵢ ≥ 0, else −1.

        A step updates every unit, and recall ends when one changes nothing, or after `max_steps`. Updates in turn never
        raise the energy, and settle; `synchronous` ones may swing between two states for ever.
        """
        state, couplings = self._units(state, self.size), self.couplings()
        # Hebbian fields are often exactly 0, and rounding must not decide those ties.
        rounding = 4 * ad.finfo(state.dtype).eps * couplings.abs().sum(-1).amax()

        def threshold(field: Tensor) -> Tensor:
            return self._from_bits((field >= -rounding).long())

        for _ in range(max_steps):
            previous = state
            if synchronous:
                state = threshold(state @ couplings + self.bias)
            else:
                state = self._update_in_turn(state, range(self.size), threshold)
            if ad.equal(state, previous):
                break
        return state


class BoltzmannMachine(MarkovNetwork):
    """A `MarkovNetwork` whose last `hidden_size` units the data never shows (Ackley, Hinton and Sejnowski, 1985).

    `infer` draws them by `inference_steps` Gibbs sweeps with the visible units held fixed.
    """

    def __init__(self, visible_size: int, hidden_size: int, inference_steps: int = 10, **options: Any) -> None:
        super().__init__(visible_size + hidden_size, **options)
        self.visible_size, self.hidden_size, self.inference_steps = visible_size, hidden_size, inference_steps
        # Hidden units that start alike get the same expected gradient.
        init.normal_(self.weight, std=0.01)

    @ad.no_grad()
    def infer(self, visible: Tensor) -> Tensor:
        visible = self._units(visible, self.visible_size)
        state = ad.cat([visible, self._random_units(*visible.shape[:-1], self.hidden_size)], -1)
        return self._update_in_turn(state, [*range(self.visible_size, self.size)] * self.inference_steps, self._draw)


class RBM(EnergyModel):
    """A restricted Boltzmann machine: energy −aᵀv − bᵀh − vᵀWh, with `weight` (visible_size, hidden_size).

    Calling it gives p(h = 1 | v), from (..., visible_size) to (..., hidden_size). `free_energy` works at any size, and
    `log_prob` whenever one of the two layers is small.
    """

    def __init__(self, visible_size: int, hidden_size: int, device: Device = None, dtype: DType = None) -> None:
        self.visible_size, self.hidden_size = visible_size, hidden_size
        self.weight = init.new_parameter(visible_size, hidden_size, device=device, dtype=dtype)
        self.visible_bias = init.new_parameter(visible_size, device=device, dtype=dtype)
        self.hidden_bias = init.new_parameter(hidden_size, device=device, dtype=dtype)
        init.normal_(self.weight, std=0.01)

    def hidden_logits(self, visible: Tensor) -> Tensor:
        """The log-odds (..., hidden_size) of the hidden units, given the visible ones (..., visible_size)."""
        return self._units(visible, self.visible_size) @ self.weight + self.hidden_bias

    def visible_logits(self, hidden: Tensor) -> Tensor:
        """The log-odds (..., visible_size) of the visible units, given the hidden ones (..., hidden_size)."""
        return F.linear(self._units(hidden, self.hidden_size), self.weight, self.visible_bias)

    def forward(self, visible: Tensor) -> Tensor:
        return ad.sigmoid(self.hidden_logits(visible))

    def energy(self, state: Tensor) -> Tensor:
        visible, hidden = self._units(state, self.size).split([self.visible_size, self.hidden_size], -1)
        return -visible @ self.visible_bias - (self.hidden_logits(visible) * hidden).sum(-1)

    def infer(self, visible: Tensor) -> Tensor:
        visible = self._units(visible, self.visible_size)
        return ad.cat([visible, self(visible)], -1)

    def sweep(self, state: Tensor) -> Tensor:
        hidden = coin_flips(self.hidden_logits(state[..., : self.visible_size]))
        return ad.cat([coin_flips(self.visible_logits(hidden)), hidden], -1)

    def free_energy(self, visible: Tensor) -> Tensor:
        visible = self._units(visible, self.visible_size)
        return _summed_out(visible, self.visible_bias, self.hidden_logits(visible))

    def log_partition(self) -> Tensor:
        if self.visible_size <= self.hidden_size:
            return ad.logsumexp(-self.free_energy(self.configurations(self.visible_size)), 0)
        hidden = self.configurations(self.hidden_size)
        return ad.logsumexp(-_summed_out(hidden, self.hidden_bias, self.visible_logits(hidden)), 0)

    def _expected_energy(self, state: Tensor) -> Tensor:
        return self.free_energy(state[..., : self.visible_size])


def _summed_out(layer: Tensor, bias: Tensor, other_logits: Tensor) -> Tensor:
    """The free energy of one layer of an RBM: given it, the other's units are independent, so their sum factors."""
    return F.logsigmoid(-other_logits).sum(-1) - layer @ bias

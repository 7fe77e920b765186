"""Search by REINFORCE (Zoph and Le, 2017): an LSTM takes the decisions in turn, and learns from the scores."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, optim
from autodiff.core import using
from autodiff.counts import require_counts

from ..blocks.initialization import zeroed
from ..layers import Embedding, Linear, LSTMCell
from ..module import Module
from .space import Genome, Path, Space
from .trials import Result, Study, random_stream

# The share of the baseline that each batch leaves in place.
_BASELINE_DECAY = 0.7


class _Controller(Module):
    """A distribution over genomes, uniform at first. Each option has a logit, and an embedding that is read back."""

    def __init__(self, space: Space, hidden_size: int) -> None:
        self.space = space
        # Row 0 starts a genome.
        *starts, rows = itertools.accumulate(space.decisions.values(), initial=1)
        self.first_rows = dict(zip(space.decisions, starts, strict=True))
        self.embedding, self.cell = Embedding(rows, hidden_size), LSTMCell(hidden_size, hidden_size)
        self.head = zeroed(Linear(hidden_size, rows))

    def forward(self, rng: np.random.Generator) -> tuple[Genome, Tensor, Tensor]:
        """Draw a genome. Also returns its log probability, and the summed entropy of its decisions."""
        row, state, log_probs, entropies = 0, None, [], []

        def decide(path: Path, count: int) -> int:
            nonlocal row, state
            state, first = self.cell(self.embedding.weight[row], state), self.first_rows[path]
            options = self.head(state[0])[first : first + count].log_softmax(0)
            taken = int(np.argmax(options.numpy() + rng.gumbel(size=count)))
            row = first + taken
            log_probs.append(options[taken])
            entropies.append(-(options.exp() * options).sum())
            return taken

        genome = self.space.walk(decide)[1]
        return genome, sum(log_probs, ad.zeros(())), sum(entropies, ad.zeros(()))


def reinforce(
    space: Any,
    evaluate: Callable,
    budget: int,
    *,
    batch_size: int = 5,
    lr: float = 0.02,
    entropy_weight: float = 0.1,
    hidden_size: int = 32,
    mode: str = "max",
    seed: int | None = None,
    on_error: str = "warn",
) -> Result:
    """Draw candidates from a controller, which Adam updates after each `batch_size` of them.

    A candidate's advantage is its score less a moving average, in units of their recent spread, so the scale of the
    scores does not matter. A failure counts as the worst score so far. `entropy_weight` keeps the controller
    exploring, and grows while it proposes known candidates. `nn.search.strategies` describes the other arguments.
    """
    study, rng = Study("reinforce", space, evaluate, budget, mode, on_error), random_stream(seed)
    require_counts("reinforce", batch_size=batch_size, hidden_size=hidden_size)
    if not 0 <= entropy_weight < math.inf:
        raise ValueError(f"reinforce: entropy_weight must be a number from 0, got {entropy_weight}")
    # The controller is small, and its choices are read at each step, so it stays on the CPU.
    with ad.device("cpu"), using(generator=ad.Generator().manual_seed(int(rng.integers(2**63)))):
        controller = _Controller(study.space, hidden_size)
    optimizer, baseline = optim.Adam(controller.parameters(), lr=lr), _Baseline()
    while True:
        rewards, terms = [], []
        for _ in range(batch_size):
            with ad.device("cpu"), ad.enable_grad():
                genome, log_prob, entropy = controller(rng)
            rewards.append(study.reward(genome))
            terms.append((log_prob, entropy))
            if study.stopped:
                return study.result()
        exploration = entropy_weight * (1 + study.repeats)
        optimizer.zero_grad()
        with ad.enable_grad():
            for advantage, (log_prob, entropy) in zip(baseline.advantages(rewards), terms, strict=True):
                (-(advantage * log_prob + exploration * entropy) / batch_size).backward()
        optimizer.step()


class _Baseline:
    """Moving averages of the rewards, and of their squared distance from that."""

    def __init__(self) -> None:
        self.mean = self.variance = 0.0
        self.worst = math.inf

    def advantages(self, rewards: list[float]) -> list[float]:
        scores = [reward for reward in rewards if reward > -math.inf]
        decay = _BASELINE_DECAY if self.worst < math.inf else 0.0
        self.worst = min([self.worst, *scores])
        if self.worst == math.inf:
            return [0.0] * len(rewards)
        values = np.maximum(rewards, self.worst)
        gaps = values - (self.mean if decay else values.mean())
        self.mean = decay * self.mean + (1 - decay) * values.mean()
        self.variance = decay * self.variance + (1 - decay) * np.square(gaps).mean()
        return (gaps / (math.sqrt(self.variance) or 1.0)).tolist()

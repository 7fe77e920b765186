"""Laws of whole numbers. Their `log_density` is the log probability, and their draws have no gradient."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.core import Tensor
from autodiff.laws import draws
from autodiff.laws.base import Law, Value
from autodiff.laws.bounded import Beta, Gamma
from autodiff.laws.draws import Shape
from autodiff.ops.elementwise import elementwise
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.incomplete import log_beta
from autodiff.ops.pointwise.transcendental import logaddexp, sigmoid, xlogy
from autodiff.ops.tensors.creation import arange


def weighted(weights: Tensor, logs: Tensor) -> Tensor:
    """weights * logs, where an impossible outcome (0 times an infinite logarithm) adds nothing."""
    return weights * where((weights == 0) & ~(abs(logs) < math.inf), 0, logs)


def log_choose(n: Tensor, k: Tensor) -> Tensor:
    """The logarithm of the binomial coefficient."""
    return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()


def _times(count: Any, x: Any) -> Any:
    return where(count == 0, 0, count * x)


@elementwise(
    successes=lambda g, logits: -g * logaddexp(-logits, 0),
    failures=lambda g, logits: -g * logaddexp(logits, 0),
    logits=lambda g, successes, failures, logits: g * (successes * sigmoid(-logits) - failures * sigmoid(logits)),
)
def _log_sequence(successes: Any, failures: Any, logits: Any) -> Any:
    unlikely = _times(where(logits < 0, successes, failures), abs(logits))
    return -unlikely - (successes + failures) * logaddexp(-abs(logits), 0)


class Trial:
    """A trial that succeeds with probability `p`, and fails with probability `q`."""

    def __init__(self, p: Tensor) -> None:
        self.p = p

    @property
    def q(self) -> Tensor:
        return 1 - self.p

    def logs(self) -> tuple[Tensor, Tensor]:
        """log p and log q."""
        return self.p.log(), (-self.p).log1p()

    def log_sequence(self, successes: Tensor, failures: Tensor) -> Tensor:
        """The log probability of one sequence of trials with these counts."""
        log_p, log_q = self.logs()
        return weighted(successes, log_p) + weighted(failures, log_q)

    def entropy(self) -> Tensor:
        log_p, log_q = self.logs()
        return -weighted(self.p, log_p) - weighted(self.q, log_q)


class LogitTrial(Trial):
    """A trial given by its log odds, which keep both tails."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    @property
    def p(self) -> Tensor:  # type: ignore[override]
        return self.logits.sigmoid()

    @property
    def q(self) -> Tensor:
        return (-self.logits).sigmoid()

    def logs(self) -> tuple[Tensor, Tensor]:
        return -logaddexp(-self.logits, 0), -logaddexp(self.logits, 0)

    def log_sequence(self, successes: Tensor, failures: Tensor) -> Tensor:
        return _log_sequence(successes, failures, self.logits)


class Bernoulli(Law):
    low, high = 0.0, 1.0

    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    def log_density(self, x: Tensor) -> Tensor:
        return self.trial.log_sequence(x, 1 - x)

    def cdf(self, x: Tensor) -> Tensor:
        return where(x >= 1, 1, self.trial.q)

    def sf(self, x: Tensor) -> Tensor:
        return where(x >= 1, 0, self.trial.p)

    def mean(self) -> Value:
        return self.trial.p

    def mode(self) -> Value:
        p = self.trial.p
        return where(p == 0.5, math.nan, (p > 0.5).to(p.dtype))

    def variance(self) -> Value:
        return self.trial.p * self.trial.q

    def entropy(self) -> Value:
        return self.trial.entropy()


def _binomial_draws(rng: np.random.Generator, n: np.ndarray, p: np.ndarray) -> Any:
    return rng.binomial(n.astype(np.int64), p)


class Binomial(Law):
    low = 0.0

    def __init__(self, n: Tensor, trial: Trial) -> None:
        self.high = self.n = n
        self.trial = trial

    def log_density(self, x: Tensor) -> Tensor:
        return log_choose(self.n, x) + self.trial.log_sequence(x, self.n - x)

    def _waiting(self, x: Tensor) -> Beta:
        """The law of the least p at which there would have been more than x successes."""
        return Beta(x + 1, (self.n - x).clamp(min=1))

    def cdf(self, x: Tensor) -> Tensor:
        return where(x >= self.n, 1, self._waiting(x).sf(self.trial.p))

    def sf(self, x: Tensor) -> Tensor:
        return where(x >= self.n, 0, self._waiting(x).cdf(self.trial.p))

    def mean(self) -> Value:
        return self.n * self.trial.p

    def mode(self) -> Value:
        return ((self.n + 1) * self.trial.p).floor().minimum(self.n)

    def variance(self) -> Value:
        return self.n * self.trial.p * self.trial.q

    def expected(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The mean of `function(count, its log probability)`, as a sum over every count."""
        most, axes = int(self.n.detach().amax()) if self.n.numel() else 0, max(self.n.ndim, self.trial.p.ndim)
        counts = arange(most + 1, dtype=self.n.dtype, device=self.n.device).reshape(-1, *[1] * axes)
        logs = self.log_density(counts)
        return where(counts > self.n, 0, weighted(logs.exp(), function(counts, logs))).sum(0)

    def entropy(self) -> Value:
        return self.expected(lambda count, logs: -logs)

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return draws.sampled(_binomial_draws, shape, self.n, self.trial.p)


class BetaBinomial(Law):
    low = 0.0

    def __init__(self, n: Tensor, a: Tensor, b: Tensor) -> None:
        self.high, self.n, self.a, self.b = n, n, a, b

    def log_density(self, x: Tensor) -> Tensor:
        return log_choose(self.n, x) + log_beta(x + self.a, self.n - x + self.b) - log_beta(self.a, self.b)

    def mean(self) -> Value:
        return self.n * Beta(self.a, self.b).mean()

    def variance(self) -> Value:
        return self.n * (self.a + self.b + self.n) * Beta(self.a, self.b).variance()


def _poisson_draws(rng: np.random.Generator, rate: np.ndarray) -> Any:
    return rng.poisson(rate)


class Poisson(Law):
    low = 0.0

    def __init__(self, rate: Tensor) -> None:
        self.rate = rate

    def log_density(self, x: Tensor) -> Tensor:
        return xlogy(x, self.rate) - self.rate - (x + 1).lgamma()

    def cdf(self, x: Tensor) -> Tensor:
        return Gamma(x + 1).sf(self.rate)

    def sf(self, x: Tensor) -> Tensor:
        return Gamma(x + 1).cdf(self.rate)

    def mean(self) -> Value:
        return self.rate

    variance = mean

    def mode(self) -> Value:
        return self.rate.floor()

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return draws.sampled(_poisson_draws, shape, self.rate)


def _mixed_poisson_draws(rng: np.random.Generator, n: np.ndarray, odds: np.ndarray) -> Any:
    return rng.poisson(rng.standard_gamma(n) * odds)


class NegativeBinomial(Law):
    """The failures before the n-th success, or with `of_successes`, the successes before the n-th failure."""

    low = 0.0

    def __init__(self, n: Tensor, trial: Trial, of_successes: bool = False) -> None:
        self.n, self.trial, self.of_successes = n, trial, of_successes

    def _chances(self) -> tuple[Tensor, Tensor]:
        """Those of the outcome that is counted, and of the other."""
        return (self.trial.p, self.trial.q) if self.of_successes else (self.trial.q, self.trial.p)

    def log_density(self, x: Tensor) -> Tensor:
        orders = where(x + self.n == 0, 0, (x + self.n).lgamma() - self.n.lgamma() - (x + 1).lgamma())
        return orders + self.trial.log_sequence(*((x, self.n) if self.of_successes else (self.n, x)))

    def cdf(self, x: Tensor) -> Tensor:
        return Beta(self.n, x + 1).cdf(self._chances()[1])

    def sf(self, x: Tensor) -> Tensor:
        return Beta(self.n, x + 1).sf(self._chances()[1])

    def _odds(self) -> Tensor:
        counted, other = self._chances()
        return counted / other

    def mean(self) -> Value:
        return self.n * self._odds()

    def mode(self) -> Value:
        return ((self.n - 1) * self._odds()).floor().clamp(min=0)

    def variance(self) -> Value:
        return self.mean() / self._chances()[1]

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return draws.sampled(_mixed_poisson_draws, shape, self.n, self._odds())


class Geometric(Law):
    """The failures before the first success."""

    low = 0.0

    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    def log_density(self, x: Tensor) -> Tensor:
        return self.trial.log_sequence(x.new_ones(()), x)

    def log_sf(self, x: Tensor) -> Tensor:
        return (x + 1) * self.trial.logs()[1]

    def cdf(self, x: Tensor) -> Tensor:
        return -self.log_sf(x).expm1()

    def sf(self, x: Tensor) -> Tensor:
        return self.log_sf(x).exp()

    def mean(self) -> Value:
        return self.trial.q / self.trial.p

    def mode(self) -> Value:
        return 0.0

    def variance(self) -> Value:
        return self.mean() / self.trial.p

    def entropy(self) -> Value:
        return self.trial.entropy() / self.trial.p

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return (draws.uniforms(shape, like).log() / (-self.trial.p).log1p()).floor()

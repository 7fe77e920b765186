"""What the distributions share that take either `probs` or `logits`. The one that is not given is derived on demand."""

import math

from autodiff import dtypes
from autodiff.core import Operand, Tensor
from autodiff.distributions.base import Distribution
from autodiff.distributions.utils import broadcast_parameters, derived
from autodiff.laws.counts import LogitTrial, Trial
from autodiff.ops.casting import widened
from autodiff.ops.pointwise.conditional import where


def floored(probs: Tensor, logs: Tensor) -> Tensor:
    """The `logs` of probabilities, where one that has rounded to 0 counts as the dtype's precision."""
    return where(probs == 0, math.log(dtypes.float_info(probs.dtype).eps), logs)


class _FlooredTrial(Trial):
    def logs(self) -> tuple[Tensor, Tensor]:
        log_p, log_q = super().logs()
        return floored(self.p, log_p), floored(self.q, log_q)

    def log_sequence(self, successes: Tensor, failures: Tensor) -> Tensor:
        log_p, log_q = self.logs()
        return successes * log_p + failures * log_q


class ProbsOrLogits(Distribution):
    probs: derived
    logits: derived

    _is_logits = derived(lambda self: "logits" in vars(self))
    _param = derived(lambda self: self.logits if self._is_logits else self.probs)

    @property
    def param_shape(self) -> tuple[int, ...]:
        """The shape of `probs` and of `logits`."""
        return self._param.size()

    def _one_of(self, probs: Operand | None, logits: Operand | None, *others: Operand) -> list[Tensor]:
        """The one of the two that is not None, and further parameters, broadcast together."""
        if (probs is None) == (logits is None):
            raise ValueError(f"{type(self).__name__}: give exactly one of probs and logits")
        return broadcast_parameters(type(self).__name__, logits if probs is None else probs, *others)

    def _keep(self, given: Tensor, is_logits: bool) -> None:
        setattr(self, "logits" if is_logits else "probs", given)


class OfTrials(ProbsOrLogits):
    """The parameter is the chance that one trial succeeds."""

    @derived
    def probs(self) -> Tensor:
        """The probability of a success."""
        return self.logits.sigmoid()

    @derived
    def logits(self) -> Tensor:
        """The log odds of a success."""
        log_p, log_q = _FlooredTrial(widened(self.probs)).logs()
        return log_p - log_q

    @property
    def _trial(self) -> Trial:
        # To autocast, its logarithms are a cross entropy.
        return LogitTrial(widened(self.logits)) if self._is_logits else _FlooredTrial(widened(self.probs))

"""What all models of the form p(x) = Π p(xᵢ | earlier x) share: likelihood, sampling and beam search."""

import contextlib
import math
from collections.abc import Hashable, Iterator
from typing import Any

import autodiff as ad
from autodiff.core import Operand, Tensor, as_operand
from autodiff.counts import require_count, require_counts
from autodiff.ops.declare import require

from ... import functional as F
from ...layers import Linear
from ...module import Module
from ...module.training_mode import in_mode
from ...utils import parametrize

__all__ = ["Autoregressive"]


def checked_tokens(owner: object, tokens: Operand, num_tokens: int) -> Tensor:
    """`tokens` as int64, if they are whole numbers below `num_tokens`."""
    tokens = as_operand(tokens)
    whole = tokens.long()
    fits = (whole == tokens) & (whole >= 0) & (whole < num_tokens)
    require(fits, tokens, f"{type(owner).__name__}: expected whole numbers from 0 to {num_tokens - 1}")
    return whole


class Cache:
    """What layers remember from step to step while sampling: under each key, a list of tensors (N, ...)."""

    def __init__(self) -> None:
        self.position = 0
        self._kept: dict[Hashable, list[Tensor]] = {}

    def __getitem__(self, key: Hashable) -> list[Tensor]:
        return self._kept.setdefault(key, [])

    def select(self, rows: Tensor) -> None:
        """Carry on with these members of the batch."""
        for kept in self._kept.values():
            kept[:] = [tensor[rows] for tensor in kept]


class Autoregressive(Module):
    """A distribution over arrays of tokens, the whole numbers below `num_tokens`, drawn one after another.

    `shape` is that of one sample, or None for sequences of any length. With `context_size`, the distribution is
    conditional: each method then takes a `context` (N, context_size). A subclass defines `predict`.
    """

    # Whether `predict` can use a cache.
    caches = True
    max_length: float = math.inf

    def __init__(
        self, num_tokens: int, width: int, context_size: int | None = None, shape: tuple[int, ...] | None = None
    ) -> None:
        require_counts(self, num_tokens=num_tokens, width=width)
        self.num_tokens, self.context_size, self.shape = num_tokens, context_size, shape
        self.conditioning = None if context_size is None else Linear(context_size, width, bias=False)

    def predict(self, previous: Tensor, bias: Tensor | int, cache: Cache | None) -> Tensor:
        """The logits (N, T, num_tokens) of the token that follows each of `previous` (N, T).

        A sequence starts with the extra token `num_tokens`. `bias` is the context as (N, 1, width), or 0. Given a
        `cache`, T is 1, and the earlier tokens were passed in earlier calls.
        """
        raise NotImplementedError(f"{type(self).__name__} must define predict()")

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The logits (N, num_tokens, ...) of each token of x (N, ...), given those before it."""
        tokens = self._as_sequences(x)
        self._check_length(tokens.shape[1])
        previous = F.pad(tokens[:, :-1], (1, 0), value=self.num_tokens)
        logits = self.predict(previous, self._bias(context, len(tokens)), None)
        return self._as_samples(logits.transpose(1, 2))

    def loss(self, logits: Tensor, x: Tensor) -> Tensor:
        """The mean of −ln p for one token: the loss for `nn.fit`, on batches (x, x) or (x, context, x)."""
        return F.cross_entropy(logits, checked_tokens(self, x, self.num_tokens))

    def log_prob(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """ln p(x), of shape (N,)."""
        return -F.cross_entropy(self(x, context), as_operand(x).long(), reduction="none").flatten(1).sum(1)

    def sample(
        self,
        count: int = 1,
        length: int | None = None,
        *,
        context: Tensor | None = None,
        prefix: Tensor | None = None,
        temperature: float = 1.0,
        cached: bool = True,
        generator: ad.Generator | None = None,
    ) -> Tensor:
        """Draw (count, *shape), or (count, length) from a sequence model, in evaluation mode.

        Each sample starts with its `prefix`, which counts towards its length. `prefix` and `context` have 1 or `count`
        rows. The logits are divided by `temperature`, and 0 takes the likeliest token. Without `cached`, each step
        runs the model on all that went before.
        """
        require_counts(self, count=count)
        if not 0 <= temperature < math.inf:
            raise ValueError(f"{type(self).__name__}: temperature must be a number from 0, got {temperature}")
        length = self._sample_length(length)
        tokens = self._starts(count, length)
        given = tokens[:, :0] if prefix is None else self._as_sequences(prefix, whole=False)
        if len(given) not in (1, count) or given.shape[1] > length:
            raise ValueError(
                f"{type(self).__name__}: a prefix of shape {as_operand(prefix).shape} does not fit "
                f"{count} samples of {length} tokens"
            )
        known = given.shape[1]
        tokens[:, 1 : known + 1] = given
        cache = Cache() if cached and self.caches else None
        with self._decoding():
            bias = self._bias(context, count)
            for position in range(0 if cache else known, length):
                logits = self._next_logits(tokens[:, : position + 1], bias, cache)
                if position >= known:
                    tokens[:, position + 1] = _draw(logits, temperature, generator)
        return self._as_samples(tokens[:, 1:]).contiguous()

    def beam_search(
        self, length: int | None = None, beams: int = 4, *, context: Tensor | None = None, end: int | None = None
    ) -> Tensor:
        """The likeliest sample found by keeping `beams` candidates at each step: one for each row of `context`, or 1.

        A sequence that reaches the token `end` is complete, and is filled up with it.
        """
        require_counts(self, beams=beams)
        length, count = self._sample_length(length), 1 if context is None else len(context)
        tokens, cache = self._starts(count * beams, length), Cache() if self.caches else None
        choices = ad.arange(self.num_tokens, device=tokens.device)
        first_rows = beams * ad.arange(count, device=tokens.device)[:, None]
        if end is not None:
            only_end = (choices == checked_tokens(self, end, self.num_tokens)).float().log()
        with self._decoding():
            bias = self._bias(context, count)
            bias = bias if context is None else bias.repeat_interleave(beams, 0)
            # The beams start alike, so only one of each group counts.
            scores = (ad.arange(count * beams, device=tokens.device) % beams == 0).float().log()
            for position in range(length):
                gains = self._next_logits(tokens[:, : position + 1], bias, cache).log_softmax(1)
                if end is not None:
                    gains = ad.where(tokens[:, position, None] == end, only_end, gains)
                scores, best = (scores[:, None] + gains).reshape(count, -1).topk(beams)
                scores, rows = scores.flatten(), (first_rows + best // self.num_tokens).flatten()
                tokens = tokens[rows]
                tokens[:, position + 1] = best.flatten() % self.num_tokens
                if cache:
                    cache.select(rows)
        return self._as_samples(tokens[::beams, 1:]).contiguous()

    def _as_sequences(self, x: Operand, whole: bool = True) -> Tensor:
        """Samples, or unless `whole` their beginnings, as (N, T) in the order in which tokens are drawn."""
        x = checked_tokens(self, x, self.num_tokens)
        if x.ndim != 2 or (whole and self.shape not in (None, x.shape[1:])):
            wanted = self.shape[0] if self.shape and whole else "length"
            raise ValueError(f"{type(self).__name__}: expected tokens of shape (N, {wanted}), got {x.shape}")
        return x

    def _as_samples(self, sequences: Tensor) -> Tensor:
        """The inverse of `_as_sequences`, on the last axis."""
        return sequences

    def _check_length(self, length: int) -> None:
        if not 1 <= length <= self.max_length:
            raise ValueError(f"{type(self).__name__}: the length must be from 1 to {self.max_length}, got {length}")

    def _sample_length(self, length: int | None) -> int:
        if self.shape is None:
            length = require_count(type(self).__name__, "length", length)
            self._check_length(length)
            return length
        if length not in (None, math.prod(self.shape)):
            raise ValueError(f"{type(self).__name__}: samples have the fixed shape {self.shape}, got length={length}")
        return math.prod(self.shape)

    def _bias(self, context: Tensor | None, count: int) -> Any:
        if context is None and self.conditioning is None:
            return 0
        shape = None if context is None else as_operand(context).shape
        if self.conditioning is None or shape not in ((1, self.context_size), (count, self.context_size)):
            wanted = "no context" if self.conditioning is None else f"a context of shape {count, self.context_size}"
            raise ValueError(f"{type(self).__name__}: expected {wanted}, got {shape}")
        return self.conditioning(context)[:, None]

    def _starts(self, count: int, length: int) -> Tensor:
        """Room (count, 1 + length) for sequences, filled with the start token."""
        return next(self.parameters()).new_full((count, 1 + length), self.num_tokens, dtype=ad.long)

    def _next_logits(self, tokens: Tensor, bias: Tensor | int, cache: Cache | None) -> Tensor:
        if cache is not None:
            cache.position = tokens.shape[1] - 1
            tokens = tokens[:, -1:]
        logits = self.predict(tokens, bias, cache)[:, -1]
        if logits.isnan().any():
            raise FloatingPointError(f"{type(self).__name__}: the logits are NaN; has training diverged?")
        return logits

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        with in_mode(self, training=False), ad.no_grad(), parametrize.cached():
            yield


def _draw(logits: Tensor, temperature: float, generator: ad.Generator | None) -> Tensor:
    if temperature == 0:
        return logits.argmax(1)
    # With the largest at 0, and in float64, no temperature overflows.
    weights = ((logits - logits.amax(1, keepdim=True)).double() / temperature).exp()
    return ad.multinomial(weights, 1, generator=generator)[:, 0]

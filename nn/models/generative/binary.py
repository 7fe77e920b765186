"""Models of binary vectors: NADE (Larochelle and Murray, 2011) and DARN (Gregor et al., 2014)."""

import math

import autodiff as ad
from autodiff import Tensor
from autodiff.counts import require_counts

from ... import functional as F
from ... import init
from ...layers import Linear, Sequential, Tanh
from ...module import Module
from ..registry import register
from .autoregressive import Autoregressive, Cache, checked_tokens

__all__ = ["DARN", "NADE"]

# DARN sums over every code up to this many bits.
_MOST_ENUMERATED_BITS = 16
# It scores about this many bits of data at a time.
_BITS_AT_ONCE = 1 << 22


def _two_logits(log_odds: Tensor) -> Tensor:
    return F.pad(log_odds[..., None], (1, 0))


def _log_prob_of_bits(bits: Tensor, log_odds: Tensor) -> Tensor:
    return (bits * F.logsigmoid(log_odds) + (1 - bits) * F.logsigmoid(-log_odds)).sum(-1)


class NADE(Autoregressive):
    """Bits (N, size), each predicted by a hidden layer from those before it. The layers share their weights.

    Each hidden layer adds one term to the last one's sum, so all of them cost O(size · hidden_size).
    """

    def __init__(self, size: int = 784, hidden_size: int = 500, context_size: int | None = None) -> None:
        require_counts(self, size=size, hidden_size=hidden_size)
        super().__init__(2, hidden_size, context_size, (size,))
        # Row 0 belongs to the start token, and so is the hidden bias. Row i belongs to bit i − 1.
        self.encoder = init.uniform_(init.new_parameter(size, hidden_size), -(size**-0.5), size**-0.5)
        self.decoder: Module = Linear(hidden_size, size)

    def predict(self, previous: Tensor, bias: Tensor | int, cache: Cache | None) -> Tensor:
        start = cache.position if cache else 0
        here = slice(start, start + previous.shape[1])
        sums = ((previous > 0)[..., None] * self.encoder[here]).cumsum(1)
        if cache:
            sums = sum(cache[self], sums)
            cache[self][:] = [sums]
        return _two_logits(((sums + bias).sigmoid() * self.decoder.weight[here]).sum(2) + self.decoder.bias[here])


class _LogisticChain(Autoregressive):
    """Bits (N, size), each a logistic regression on those before it."""

    def __init__(self, size: int, context_size: int | None = None) -> None:
        super().__init__(2, size, context_size, (size,))
        self.earlier: Module = Linear(size, size)

    def log_odds(self, bits: Tensor) -> Tensor:
        """Of each of the leading `bits` (..., T), before the context is added. It is differentiable in them."""
        count = bits.shape[-1]
        return F.linear(bits, self.earlier.weight[:count, :count].tril(-1), self.earlier.bias[:count])

    def predict(self, previous: Tensor, bias: Tensor | int, cache: Cache | None) -> Tensor:
        if cache is None:
            log_odds = self.log_odds(F.pad(previous[:, 1:], (0, 1)).to(self.earlier.weight.dtype))
            return _two_logits(log_odds if isinstance(bias, int) else log_odds + bias[:, 0, : previous.shape[1]])
        # The log odds of all bits, from those drawn so far.
        kept, position = cache[self], cache.position
        if position:
            kept[0] = kept[0] + previous * self.earlier.weight[:, position - 1]
        else:
            kept.append((self.earlier.bias[None, None] + bias)[:, 0].expand(len(previous), -1))
        return _two_logits(kept[0][:, position, None])


class DARN(Module):
    """An autoencoder of bits (N, size) through a random binary code: p(x) = Σ p(code) p(x | code).

    Both of those factors are autoregressive. The encoder q(code | x) draws its bits independently.
    """

    def __init__(self, size: int = 784, code_size: int = 16, hidden_size: int = 100) -> None:
        require_counts(self, size=size, code_size=code_size, hidden_size=hidden_size)
        self.size, self.code_size = size, code_size
        self.encoder = Sequential(Linear(size, hidden_size), Tanh(), Linear(hidden_size, code_size))
        self.prior = _LogisticChain(code_size)
        self.decoder = Sequential(Linear(code_size, hidden_size), Tanh())
        self.visible = _LogisticChain(size, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        """The description lengths (N,) in nats, ln q(code | x) − ln p(x, code), for one drawn code each.

        Their expectation is the variational upper bound on −ln p(x). The gradient passes through the draw by the
        paper's estimator, which is unbiased where the length is quadratic in each bit of the code.
        """
        x = self._bits(x)
        log_odds = self.encoder(x)
        code = _draw_bits(log_odds)
        log_q = F.logsigmoid((2 * code - 1) * log_odds)
        code = code + (code - 0.5) * (log_q - log_q.detach())
        # The encoder's direct effect on ln q has mean zero, and would only add noise.
        return _log_prob_of_bits(code, log_odds.detach()) - self._log_joint(x, code)

    def loss(self, lengths: Tensor, x: Tensor) -> Tensor:
        """The mean description length for one bit: the loss for `nn.fit`, on batches (x, x)."""
        return lengths.mean() / self.size

    def log_prob(self, x: Tensor, samples: int | None = None) -> Tensor:
        """ln p(x), of shape (N,): summed over every code, or estimated from `samples` codes that the encoder draws.

        The estimate is too low on average, by less as `samples` grows.
        """
        x = self._bits(x)
        at_once = max(_BITS_AT_ONCE // max(x.numel(), 1), 1)
        if samples is None:
            if self.code_size > _MOST_ENUMERATED_BITS:
                raise ValueError(f"DARN: 2^{self.code_size} codes are too many to sum over; pass a number of samples")
            numbers = ad.arange(2**self.code_size, device=x.device)[:, None, None]
            codes = (numbers // 2 ** ad.arange(self.code_size, device=x.device) % 2).to(x.dtype)
            return ad.cat([self._log_joint(x, some) for some in codes.split(at_once)]).logsumexp(0)
        require_counts(self, samples=samples)
        log_odds, terms = self.encoder(x).detach(), []
        for start in range(0, samples, at_once):
            codes = _draw_bits(log_odds.expand(min(at_once, samples - start), -1, -1))
            terms.append(self._log_joint(x, codes) - _log_prob_of_bits(codes, log_odds))
        return ad.cat(terms).logsumexp(0) - math.log(samples)

    def sample(self, count: int = 1, *, temperature: float = 1.0, generator: ad.Generator | None = None) -> Tensor:
        """Draw (count, size): a code from the prior, and then the bits, both at `temperature`."""
        code = self.prior.sample(count, temperature=temperature, generator=generator)
        with ad.no_grad():
            context = self.decoder(code.to(self.prior.earlier.weight.dtype))
        return self.visible.sample(count, context=context, temperature=temperature, generator=generator)

    def _bits(self, x: Tensor) -> Tensor:
        bits = checked_tokens(self, x, 2)
        if bits.shape[1:] != (self.size,):
            raise ValueError(f"DARN: expected bits of shape (N, {self.size}), got {bits.shape}")
        return bits.to(self.prior.earlier.weight.dtype)

    def _log_joint(self, x: Tensor, code: Tensor) -> Tensor:
        """ln p(x, code) for x (N, size) and codes (..., N or 1, code_size)."""
        assert self.visible.conditioning is not None
        log_odds = self.visible.log_odds(x) + self.visible.conditioning(self.decoder(code))
        return _log_prob_of_bits(code, self.prior.log_odds(code)) + _log_prob_of_bits(x, log_odds)


def _draw_bits(log_odds: Tensor) -> Tensor:
    return (ad.rand_like(log_odds) < log_odds.detach().sigmoid()).to(log_odds.dtype)


register("generative", NADE, {"nade": {}})
register("generative", DARN, {"darn": {}})

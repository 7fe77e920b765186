"""Models of sequences by recurrence and by attention."""

import autodiff as ad
from autodiff import Tensor
from autodiff.counts import require_counts

from ... import functional as F
from ...layers import GELU, GRU, LSTM, RNN, Dropout, Embedding, LayerNorm, Linear, ModuleList, Sequential
from ...module import Module
from ..registry import register
from .autoregressive import Autoregressive, Cache

__all__ = ["CausalTransformer", "RNNGenerator"]

_CELLS = {"lstm": LSTM, "gru": GRU, "rnn": RNN}


class RNNGenerator(Autoregressive):
    """Tokens (N, T), each predicted from the state of a stack of "lstm", "gru" or "rnn" layers."""

    def __init__(
        self,
        num_tokens: int = 256,
        width: int = 256,
        depth: int = 1,
        cell: str = "lstm",
        dropout: float = 0.0,
        context_size: int | None = None,
    ) -> None:
        if cell not in _CELLS:
            raise ValueError(f"RNNGenerator: cell must be one of {list(_CELLS)}, got {cell!r}")
        require_counts(self, depth=depth)
        super().__init__(num_tokens, width, context_size)
        self.embedding = Embedding(num_tokens + 1, width)
        self.rnn = _CELLS[cell](width, width, depth, batch_first=True, dropout=dropout if depth > 1 else 0.0)
        self.head = Sequential(Dropout(dropout), Linear(width, num_tokens))

    def predict(self, previous: Tensor, bias: Tensor | int, cache: Cache | None) -> Tensor:
        x = self.embedding(previous) + bias
        if cache is None:
            return self.head(self.rnn(x)[0])
        paired, before = isinstance(self.rnn, LSTM), [part.transpose(0, 1) for part in cache[self]]
        x, state = self.rnn(x, (before if paired else before[0]) if before else None)
        cache[self][:] = [part.transpose(0, 1) for part in (state if paired else [state])]
        return self.head(x)


class _AttentionBlock(Module):
    """Causal self-attention and then a perceptron, each on a normalised copy of (N, T, width) and added to it."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        self.heads = heads
        self.project = Sequential(LayerNorm(width), Linear(width, 3 * width))
        self.merge = Sequential(Linear(width, width), Dropout(dropout))
        self.perceptron = Sequential(
            LayerNorm(width), Linear(width, 4 * width), GELU(), Linear(4 * width, width), Dropout(dropout)
        )

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        queries, keys, values = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        if cache:
            if kept := cache[self]:
                keys, values = ad.cat([kept[0], keys], 2), ad.cat([kept[1], values], 2)
            kept[:] = keys, values
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=cache is None)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


class CausalTransformer(Autoregressive):
    """Tokens (N, T), each predicted by attending to those before it. Positions are learned, up to `max_length`."""

    def __init__(
        self,
        num_tokens: int = 256,
        width: int = 128,
        depth: int = 4,
        heads: int = 4,
        max_length: int = 256,
        dropout: float = 0.0,
        context_size: int | None = None,
    ) -> None:
        require_counts(self, depth=depth, heads=heads, max_length=max_length)
        super().__init__(num_tokens, width, context_size)
        if width % heads:
            raise ValueError(f"CausalTransformer: heads={heads} must divide width={width}")
        self.max_length = max_length
        self.embedding, self.positions = Embedding(num_tokens + 1, width), Embedding(max_length, width)
        self.blocks = ModuleList([_AttentionBlock(width, heads, dropout) for _ in range(depth)])
        self.head = Sequential(LayerNorm(width), Linear(width, num_tokens))

    def predict(self, previous: Tensor, bias: Tensor | int, cache: Cache | None) -> Tensor:
        start = cache.position if cache else 0
        x = self.embedding(previous) + self.positions.weight[start : start + previous.shape[1]] + bias
        for block in self.blocks:
            x = block(x, cache)
        return self.head(x)


register("generative", RNNGenerator, {"rnn_generator": {}})
register("generative", CausalTransformer, {"causal_transformer": {}})

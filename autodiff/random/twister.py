"""PyTorch's generator on the CPU: the words of a Mersenne Twister, and the ways in which it makes draws of them."""

import itertools
import math
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import wrap, writable
from autodiff.errors import InputError
from autodiff.kernels import fork_safe_lock
from autodiff.kernels.reference.sampling import WORDS, fractions, temper

DEFAULT_SEED = 67280421310721
# The bytes of `torch.get_rng_state()`. One word fewer than `left` remains before the next twist.
STATE = np.dtype({
    "names": ["seed", "left", "is_seeded", "next", "key", "normal", "has_normal"],
    "formats": ["<u8", "<i4", "<i4", "<u8", f"({WORDS},)<u8", "<f8", "<i4"],
    "offsets": [0, 8, 12, 16, 24, 5024, 5040],
    "itemsize": 5056,
})  # fmt: skip
# The parts of our own state, in int32. Normal draws that are made singly come in pairs, and the second waits there.
_USED, _HAS_NORMAL, _NORMAL, _KEY, _OUTPUT = 0, 1, slice(2, 4), slice(4, 4 + WORDS), slice(4 + WORDS, 4 + 2 * WORDS)
# Coins are flipped so many at a time, so that their words stay in the cache.
_COINS = 2**15
_lock = fork_safe_lock()


class Twister:
    """It has the methods of NumPy's generator. Those that are written out here give PyTorch's numbers.

    The state is a tensor, so that `checkpoint` can undo a draw as it does any write.
    """

    def __init__(self) -> None:
        self.state = wrap(np.zeros(_OUTPUT.stop, np.int32))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.random.Generator, name):
            raise AttributeError(name)
        return getattr(np.random.default_rng(self._words(4)), name)

    def restart(self, seed: int) -> None:
        """Start from the low 32 bits of a seed."""
        key = itertools.accumulate(
            range(1, WORDS), lambda word, at: (1812433253 * (word ^ word >> 30) + at) % 2**32, initial=seed % 2**32
        )
        self._set(np.fromiter(key, np.uint32), WORDS, None)

    def _set(self, key: np.ndarray, used: int, normal: float | None) -> None:
        with _lock:
            state = writable(self.state, "set_state")
            state[_USED], state[_HAS_NORMAL], state[_KEY] = used, normal is not None, key.view(np.int32)
            state[_NORMAL].view(np.float64)[0], state[_OUTPUT] = normal or 0, temper(state[_KEY])

    def to_bytes(self, seed: int) -> np.ndarray:
        """PyTorch's form of the state, as uint8."""
        own, state = self.state._values("get_state").copy(), np.zeros(1, STATE)
        used, key, normal = own[_USED], own[_KEY].view(np.uint32), own[_NORMAL].view(np.float64)[0]
        state[0] = seed, WORDS + 1 - used, 1, used, key, normal * own[_HAS_NORMAL], own[_HAS_NORMAL]
        return state.view(np.uint8)

    def load_bytes(self, data: bytes) -> int:
        """Continue from PyTorch's form of a state, and return its seed."""
        (state,) = np.frombuffer(data, STATE)
        if not state["is_seeded"] or not 0 < state["left"] <= WORDS:
            raise InputError("set_state: these bytes are not the state of a generator")
        normal = state["normal"] if state["has_normal"] else None
        self._set(state["key"].astype(np.uint32), WORDS + 1 - state["left"], normal)
        return int(state["seed"])

    def _words(self, count: int) -> np.ndarray:
        """The next words, as uint32 of (count,)."""
        with _lock:
            state = writable(self.state, "a random draw")
            start = state.item(_USED)
            stop = start + count
            if stop <= WORDS:
                state[_USED] = stop
                return state[_OUTPUT][start:stop].astype(np.uint32)
            words, keys = kernels.twisted(kernels.repeated_zero((-(-stop // WORDS), WORDS), dtypes.int32), state[_KEY])
            state[_USED], state[_KEY], state[_OUTPUT] = stop - words.size + WORDS, keys[0], words[-1]
        return words.reshape(-1)[start:stop].view(np.uint32)

    def _pairs(self, count: int) -> np.ndarray:
        """The next 2 · count words, as int64 of (count,)."""
        pairs = self._words(2 * count).view(np.int64)
        return pairs if pairs.flags.aligned else pairs.copy()

    def random(self, size: Any = None, dtype: Any = np.float64) -> Any:
        shape, count = _counted(size)
        if dtype == np.float32:
            words = self._words(count)
            words &= np.uint32(2**24 - 1)
            return np.multiply(words.view(np.int32), 2.0**-24, dtype=np.float32).reshape(shape)
        return (kernels.fractions(self._pairs(count)) * 2.0**-53).reshape(shape)

    def integers(self, low: Any, high: Any = None, size: Any = None) -> Any:
        start, stop = (0, low) if high is None else (low, high)
        shape, count = _counted(size)
        if stop - start < 2**28:
            return (self._words(count) % np.uint32(stop - start) + np.int64(start)).reshape(shape)
        pairs = self._pairs(count).view(np.uint64)
        draws = (pairs << 32) | (pairs >> 32)
        offsets = draws % np.uint64(stop - start) if stop - start < 2**64 else draws
        return (offsets.view(np.int64) + start).reshape(shape)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64) -> Any:
        shape, count = _counted(size)
        if count < 16:
            return np.array(self._single_normals(count), dtype).reshape(shape)
        uniform, whole = self.random(count, dtype), count - count % 16
        values = kernels.normal_blocks(uniform[:whole].reshape(-1, 2, 8)).reshape(-1)
        if whole < count:  # one more block, which overlaps the last
            last = kernels.normal_blocks(self.random((1, 2, 8), dtype))
            values = np.concatenate([values[: count - 16], last.reshape(-1)])
        return values.reshape(shape)

    def _single_normals(self, count: int) -> list[float]:
        state = writable(self.state, "a random draw")
        reserve = state[_NORMAL].view(np.float64)
        values = [reserve.item()] * state.item(_HAS_NORMAL)
        pairs = self._pairs(max(count - len(values) + 1, 0) // 2 * 2).tolist()
        for first, second in zip(pairs[::2], pairs[1::2], strict=True):
            angle = fractions(first) * 2.0**-53 * (2 * math.pi)
            radius = math.sqrt(-2 * math.log1p(-fractions(second) * 2.0**-53))
            values += radius * math.cos(angle), radius * math.sin(angle)
        state[_HAS_NORMAL], reserve[0] = len(values) > count, values[-1] if values else 0
        return values[:count]

    def standard_exponential(self, size: Any = None, dtype: Any = np.float64) -> Any:
        return np.asarray(-np.log1p(-self.random(size)), dtype)

    def gumbel(self, *, size: Any = None) -> Any:
        return np.asarray(-np.log(self.standard_exponential(size)))

    def geometric(self, p: Any, size: Any = None) -> Any:
        return np.asarray(kernels.quietly(lambda: np.ceil(np.log(self.random(size)) / np.log1p(-p)).clip(1)))

    def permutation(self, x: Any) -> Any:
        return kernels.shuffled(self._words(x - 1).astype(np.int64)) if x else np.arange(0)

    def choice(self, a: Any, size: Any, replace: bool, p: Any = None) -> Any:
        """`size` numbers below `a`, as `multinomial` draws them if there are chances `p`, and else as `randperm`."""
        if p is None:
            return self.integers(a, size=size) if replace else self.permutation(a)[:size]
        if replace and size > 1:
            totals = np.cumsum(p)
            return np.searchsorted(totals / totals[-1], self.random(size), side="right")
        return np.argsort(-p / self.standard_exponential(a), kind="stable")[:size]


def _counted(size: Any) -> tuple[tuple[int, ...], int]:
    """The shape that NumPy's `size` means, and how many elements that has."""
    shape = size if isinstance(size, tuple) else () if size is None else (size,)
    return shape, math.prod(shape)


def coin_flips(rng: Any, shape: tuple[int, ...], p: float) -> np.ndarray:
    """`rng.random(shape) < p`, for which a `Twister` need not make the floats."""
    if not isinstance(rng, Twister):
        return np.asarray(rng.random(shape) < p)
    flips, cut = kernels.empty((math.prod(shape),), dtypes.bool), math.ceil(p * 2**53)
    for start in range(0, len(flips), _COINS):
        part = flips[start : start + _COINS]
        np.less(kernels.fractions(rng._pairs(len(part))), cut, out=part)
    return flips.reshape(shape)

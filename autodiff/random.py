"""Counter-based randomness: draw number k of seed s is Philox's stream with key s from counter k · 2¹²⁸ on."""

import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core.storage import writable
from autodiff.core.tensor import Tensor, as_operand, wrap
from autodiff.devices import check_device
from autodiff.kernels.cores import fork_safe_lock
from autodiff.ops.creation import created, new_shape
from autodiff.ops.declare import method, op
from autodiff.ops.searching import searchsorted

__all__ = [
    *("Generator", "bernoulli", "get_rng_state", "initial_seed", "manual_seed", "multinomial", "rand", "rand_like"),
    *("randint", "randn", "randn_like", "randperm", "seed", "set_rng_state"),
]
_lock = fork_safe_lock()


class Generator:
    """A stream of draws. Its whole state is one int64 tensor: the seed, and the number of draws so far."""

    def __init__(self, device: Any = None) -> None:
        check_device(device)
        self._state = wrap(np.zeros(2, np.int64))
        self.seed()

    def manual_seed(self, seed: int) -> "Generator":
        """Start again from `seed`, taken modulo 2⁶⁴; returns the generator."""
        return self.set_state(np.array([seed.__index__() % 2**64, 0], np.uint64).view(np.int64))

    def seed(self) -> int:
        """Start again from a seed that the system picks, and return it."""
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def initial_seed(self) -> int:
        """The seed."""
        return int(self._state._data[0]) % 2**64

    def get_state(self) -> Tensor:
        """A copy of the state, of shape (2,)."""
        return wrap(self._state._data.copy())

    def set_state(self, new_state: Any) -> "Generator":
        """Continue from a state that `get_state` gave; returns the generator."""
        state = as_operand(new_state)
        if state.shape != (2,) or state.dtype != dtypes.int64:
            raise ValueError(f"set_state: expected int64 of shape (2,), got {state.dtype} of shape {state.shape}")
        with _lock:
            writable(self._state, "set_state")[:] = state.numpy()
        return self

    def next_stream(self) -> np.random.Generator:
        """Count one draw, and return NumPy's generator on the bits that belong to it."""
        with _lock:
            state = writable(self._state, "a random draw")
            seed, number = state.tolist()
            state[1] += 1
        return np.random.Generator(np.random.Philox(key=seed % 2**64, counter=number << 128))


default_generator = Generator()


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, and return it."""
    return default_generator.manual_seed(seed)


def seed() -> int:
    """Seed the default generator with a number that the system picks, and return that."""
    return default_generator.seed()


def initial_seed() -> int:
    """The seed of the default generator."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """The state of the default generator, of shape (2,)."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Restore what `get_rng_state` returned."""
    default_generator.set_state(new_state)


def draw(sample: Callable, shape: tuple[int, ...], generator: Generator | None = None, **options: Any) -> Tensor:
    """The tensor `sample(numpy_generator, shape)`. Every random op draws through here."""
    return created(sample((generator or default_generator).next_stream(), shape), **options)


def _real_dtype(dtype: Any, name: str) -> np.dtype:
    dtype = dtypes.as_dtype(dtype)
    if dtype not in (dtypes.float32, dtypes.float64):
        raise TypeError(f"{name} draws float32 or float64, not {dtype}")
    return dtype


def rand(*lengths: Any, size: Sequence[int] | None = None, dtype: Any = None, **options: Any) -> Tensor:
    """Uniform draws from [0, 1), in the given shape. Random factories also take `generator`."""
    dtype = _real_dtype(dtype, "rand")
    return draw(lambda rng, shape: rng.random(shape, dtype), new_shape(lengths, size, "rand"), **options)


def randn(*lengths: Any, size: Sequence[int] | None = None, dtype: Any = None, **options: Any) -> Tensor:
    """Standard normal draws, in the given shape."""
    dtype = _real_dtype(dtype, "randn")
    return draw(lambda rng, shape: rng.standard_normal(shape, dtype), new_shape(lengths, size, "randn"), **options)


def rand_like(input: Tensor, *, dtype: Any = None, **options: Any) -> Tensor:
    """`rand` in the shape and dtype of `input`."""
    return rand(input.shape, dtype=input.dtype if dtype is None else dtype, **options)


def randn_like(input: Tensor, *, dtype: Any = None, **options: Any) -> Tensor:
    """`randn` in the shape and dtype of `input`."""
    return randn(input.shape, dtype=input.dtype if dtype is None else dtype, **options)


def randint(low: int = 0, high: Any = None, size: Any = None, *, dtype: Any = dtypes.int64, **options: Any) -> Tensor:
    """Whole numbers from [low, high), of shape `size`; `randint(high, size)` starts from 0."""
    if size is None or high is None:
        low, high, size = 0, low, high if size is None else size
    if low >= high:
        raise ValueError(f"randint: there is no whole number in [{low}, {high})")
    shape, dtype = new_shape((), size, "randint"), dtypes.as_dtype(dtype)
    return draw(lambda rng, shape: rng.integers(low, high, shape).astype(dtype, copy=False), shape, **options)


def randperm(n: int, *, dtype: Any = dtypes.int64, **options: Any) -> Tensor:
    """0, ..., n - 1 in a random order."""
    shape, dtype = new_shape((n,), None, "randperm"), dtypes.as_dtype(dtype)
    return draw(
        lambda rng, shape: rng.permuted(np.broadcast_to(np.arange(n), shape), axis=-1).astype(dtype), shape, **options
    )


@method
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with uniform draws from [a, b), and return the tensor."""
    if a > b:
        raise ValueError(f"uniform_: the lower bound {a} exceeds the upper bound {b}")
    dtype = _real_dtype(tensor.dtype, "uniform_")
    return tensor.copy_(draw(lambda rng, shape: rng.random(shape, dtype) * (b - a) + a, tensor.shape, generator))


@method
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with normal draws, and return the tensor."""
    if std < 0:
        raise ValueError(f"normal_: std cannot be negative, got {std}")
    dtype = _real_dtype(tensor.dtype, "normal_")
    return tensor.copy_(
        draw(lambda rng, shape: rng.standard_normal(shape, dtype) * std + mean, tensor.shape, generator)
    )


def _probabilities(p: Any, name: str) -> Tensor:
    p = (p if isinstance(p, Tensor) else as_operand(np.asarray(p, float))).detach()
    _require((p >= 0) & (p <= 1), p, f"{name}: probabilities must lie in [0, 1]")
    return p


def _require(holds: Tensor, values: Tensor, message: str) -> None:
    """Raise unless `holds` is true everywhere: under vmap, in every sample."""
    flags = holds._innermost().numpy()
    if not flags.all():
        found = values._innermost().numpy()
        raise ValueError(f"{message}, got {found[~flags].flat[0] if found.shape == flags.shape else found}")


def _coin_flips(p: Tensor, shape: tuple[int, ...], generator: Generator | None) -> Tensor:
    # In float64, or events rarer than 2⁻²⁴ would come too often.
    return rand(shape, dtype=dtypes.float64, generator=generator) < p


@op
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """1 with the probability in each element of `input` (or with `p`), else 0; in its shape and dtype."""
    return _coin_flips(_probabilities(input if p is None else p, "bernoulli"), input.shape, generator).to(input.dtype)


@method
def bernoulli_(tensor: Tensor, p: Any = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with 1 with probability `p`, a number or a tensor, and else with 0; return the tensor."""
    return tensor.copy_(_coin_flips(_probabilities(p, "bernoulli_"), tensor.shape, generator))


@op
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices (num_samples,) or (N, num_samples), drawn in proportion to the weights (C,) or (N, C)."""
    if input.ndim not in (1, 2) or num_samples < 1:
        raise ValueError(f"multinomial: cannot draw {num_samples} samples from weights of shape {input.shape}")
    weights = input.detach().double()
    _require((weights >= 0) & (weights < math.inf), weights, "multinomial: weights must be finite and not negative")
    choices, needed = (weights > 0).sum(-1), 1 if replacement else num_samples
    _require(choices >= needed, choices, f"multinomial: each row needs at least {needed} weights above 0")
    if needed > 1:
        # A race: each index arrives after an exponential wait, at the rate of its weight.
        waits = draw(lambda rng, shape: rng.standard_exponential(shape), weights.shape, generator)
        return (weights.log() - waits.log()).nan_to_num(-math.inf, neginf=-math.inf).topk(num_samples).indices
    totals = weights.cumsum(-1)
    uniform = rand(*weights.shape[:-1], num_samples, dtype=dtypes.float64, generator=generator)
    return searchsorted(totals / totals[..., -1:], uniform, right=True)

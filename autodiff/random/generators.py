"""Counter-based randomness: draw number k of seed s is Philox's stream with key s from counter k · 2¹²⁸ on.

A program that says `import torch` draws from PyTorch's generator instead, which is in `twister.py`.
"""

import contextlib
import operator
import secrets
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.conventions import pytorch
from autodiff.core import Operand, Tensor, as_operand, mode, wrap, writable
from autodiff.devices import CPU, Device, resolved
from autodiff.errors import InputError
from autodiff.kernels import fork_safe_lock
from autodiff.ops.overriding import overridable
from autodiff.random.twister import DEFAULT_SEED, STATE, Twister

__all__ = ["Generator", "default_generator", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]
_lock = fork_safe_lock()
_EMPTY_BUFFERS = {"bit_generator": "Philox", "buffer": (0,) * 4, "buffer_pos": 4, "has_uint32": 0, "uinteger": 0}


class _NoSeed(np.random.bit_generator.ISeedSequence):
    """Without a seed sequence, Philox would gather entropy, which takes longer than a small draw."""

    def generate_state(self, n_words: int, dtype: Any = np.uint64) -> np.ndarray:
        return np.zeros(n_words, dtype)


class _Spare(threading.local):
    """Moving a stream costs less than making one, so each thread keeps one."""

    def __init__(self) -> None:
        self.stream = _new_stream()


def _new_stream() -> np.random.Generator:
    no_seed: Any = _NoSeed()
    return np.random.Generator(np.random.Philox(no_seed))


def _moved(stream: np.random.Generator, seed: int, number: int, lane: int) -> np.random.Generator:
    """`stream`, at the start of the bits that belong to one draw."""
    position = {"counter": (0, 0, number, 0), "key": (seed, lane)}
    stream.bit_generator.state = {**_EMPTY_BUFFERS, "state": position}
    return stream


class Generator:
    """A stream of draws. Its whole state is one int64 tensor: the seed, and the number of draws so far.

    Under the alias, or once it is given a state of PyTorch's, it draws PyTorch's numbers and has PyTorch's state.
    """

    # Processes that train together share one state, and draw other numbers from it in a lane each.
    lane = 0
    device = CPU
    _twister: Twister | None = None

    def __init__(self, device: Device = None) -> None:
        self.device = resolved(device)
        self._state = wrap(np.zeros(2, np.int64))
        self.manual_seed(DEFAULT_SEED if pytorch.mersenne_twister else secrets.randbits(63))

    def manual_seed(self, seed: int) -> "Generator":
        """Start again from `seed`, taken modulo 2⁶⁴; returns the generator."""
        seed = int(seed) if isinstance(seed, float) and seed % 1 == 0 else operator.index(seed)
        if not pytorch.mersenne_twister:
            return self._move(seed, 0, None)
        twister = self._twister or Twister()
        twister.restart(seed)
        return self._move(seed, 0, twister)

    def seed(self) -> int:
        """Start again from a seed that the system picks, and return it."""
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def initial_seed(self) -> int:
        """The seed."""
        return int(self._state._values("initial_seed")[0]) % 2**64

    def get_state(self) -> Tensor:
        """A copy of the state: int64 of shape (2,), or PyTorch's bytes."""
        if self._twister:
            return wrap(self._twister.to_bytes(self.initial_seed()))
        return wrap(self._state._values("get_state").copy())

    def set_state(self, new_state: Operand) -> "Generator":
        """Continue from a state that `get_state` gave, here or in PyTorch; returns the generator."""
        state = as_operand(new_state)
        values = kernels.to_host(state._values("set_state"))
        if state.dtype == dtypes.uint8 and state.shape == (STATE.itemsize,):
            twister = self._twister or Twister()
            return self._move(twister.load_bytes(values.tobytes()), 0, twister)
        if state.shape != (2,) or state.dtype != dtypes.int64:
            raise InputError(
                f"set_state: expected int64 of shape (2,), or the {STATE.itemsize} bytes of PyTorch's generator on the "
                f"CPU, got {state.dtype} of shape {state.shape}"
            )
        return self._move(int(values[0]), int(values[1]), None)

    def _move(self, seed: int, number: int, twister: Twister | None) -> "Generator":
        with _lock:
            writable(self._state, "set_state")[:] = (seed + 2**63) % 2**64 - 2**63, number
            self._twister = twister
        return self

    def _next_draw(self) -> tuple[int, int]:
        """Count one draw, and return the seed and the draw's number."""
        with _lock:
            state = writable(self._state, "a random draw")
            seed, number = state.tolist()
            state[1] = number + 1
        return seed % 2**64, number

    def next_stream(self, lane: int | None = None) -> Any:
        """Count one draw, and return NumPy's generator on the bits that belong to it, or else the `Twister`."""
        return self._twister or _moved(_new_stream(), *self._next_draw(), self.lane if lane is None else lane)

    def borrow_stream(self) -> Any:
        """A quicker `next_stream`, which lasts only until this thread's next draw."""
        return self._twister or _moved(spare.stream, *self._next_draw(), self.lane)

    def for_permutation(self) -> "Generator":
        """What the next `randperm` draws from, where this stands in for the default generator."""
        return self


default_generator = Generator()
spare = _Spare()


def current_generator() -> Generator:
    """The default generator, or what stands in for it on this thread."""
    return mode.generator or default_generator


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, and return it."""
    return current_generator().manual_seed(seed)


def seed() -> int:
    """Seed the default generator with a number that the system picks, and return that."""
    return current_generator().seed()


def initial_seed() -> int:
    """The seed of the default generator."""
    return current_generator().initial_seed()


def get_rng_state() -> Tensor:
    """The state of the default generator, as `Generator.get_state` gives it."""
    return current_generator().get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Restore what `get_rng_state` returned."""
    current_generator().set_state(new_state)


@contextlib.contextmanager
def fork_rng(devices: Any = None, enabled: bool = True, **options: Any) -> Iterator[None]:
    """A block that leaves the default generator as it found it. All `devices` share that one."""
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)


overridable(globals())

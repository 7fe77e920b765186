"""Random generators of whichever library, by name, and their states."""

import contextlib
import ctypes
import pickle
import random
import struct
from collections.abc import Iterable, Iterator
from typing import Any, get_args

import numpy as np

from autodiff.random import Generator

from ..checksums import checksum

AnyGenerator = Generator | np.random.Generator | np.random.RandomState | random.Random
KINDS = get_args(AnyGenerator)
# The functions of these two modules are the methods of one generator each.
GLOBAL: dict[str, Any] = {"numpy": np.random.rand.__self__, "python": random.random.__self__}  # type: ignore[attr-defined]
# NumPy's Mersenne Twister is 624 words and a position.
_TWISTER_BYTES = 625 * 4


def among(values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Of named values, the generators that have a state."""
    return {name: own for name, own in values if issubclass(type(own), KINDS) and type(own) is not random.SystemRandom}


def distinct(generators: dict[str, Any]) -> dict[str, Any]:
    """Each generator under its first name alone."""
    names = {id(generator): name for name, generator in reversed(generators.items())}
    return {name: generator for name, generator in generators.items() if names[id(generator)] == name}


def get_state(generator: AnyGenerator) -> Any:
    """A generator's state, in a form that `ad.save` takes."""
    if isinstance(generator, Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        version, words, spare = generator.getstate()
        return version, np.frombuffer(struct.pack(f"={len(words)}I", *words), np.uint32), spare
    return generator.get_state(legacy=False)


def set_state(generator: AnyGenerator, state: Any) -> None:
    """Continue from what `get_state` gave."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        version, words, spare = state
        generator.setstate((version, tuple(words.tolist()), spare))
    else:
        generator.set_state(state)


def get_states(generators: dict[str, Any]) -> dict[str, Any]:
    """The state of each, by name."""
    return {name: get_state(generator) for name, generator in generators.items()}


def set_states(generators: dict[str, Any], states: dict[str, Any]) -> None:
    """Set those that have a state."""
    for name, generator in generators.items():
        if name in states:
            set_state(generator, states[name])


@contextlib.contextmanager
def swapped(generators: dict[str, Any], states: dict[str, Any]) -> Iterator[None]:
    """The generators have these `states` within the block, which updates them. Afterwards they are as they were."""
    outer = get_states(generators)
    try:
        set_states(generators, states)
        yield
        states.update(get_states(generators))
    finally:
        set_states(generators, outer)


def follow(generators: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """Go along with copies that have moved between two sets of states; but not where the original has drawn too."""
    for name, generator in generators.items():
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):  # the copy is of another kind by now
            if checksum(get_state(generator)) == checksum(before[name]):
                set_state(generator, after[name])


def _like(state: Any) -> Any:
    """A generator of the kind that has such a state."""
    if not isinstance(state, dict):
        return random.Random() if isinstance(state, tuple) else Generator()
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    return (np.random.RandomState if "gauss" in state else np.random.Generator)(kinds[state["bit_generator"]]())


def supply_missing(holders: dict[str, Any], states: dict[str, Any]) -> None:
    """Give objects, by path, the generators that their saved copies had made on first use."""
    for name, state in states.items():
        where, _, attribute = name.rpartition(".")
        if attribute.isidentifier() and where in holders and getattr(holders[where], attribute, None) is None:
            setattr(holders[where], attribute, _like(state))


def reseed(generator: AnyGenerator, *entropy: int) -> None:
    """Start a generator anew, from whole numbers."""
    sequence = np.random.SeedSequence(entropy)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(sequence).state
    elif isinstance(generator, Generator):
        generator.manual_seed(sequence.generate_state(1, np.uint64).item())
    elif isinstance(generator, random.Random):
        generator.seed(sequence.generate_state(4).tobytes())
    else:
        generator.seed(sequence.generate_state(4))


def signature(generator: Any, quick: bool = False) -> bytes:
    """Bytes that change with every draw. `quick` ones may miss a normal draw that NumPy had in reserve."""
    if quick and generator is GLOBAL["numpy"] and type(bits := generator._bit_generator) is np.random.MT19937:
        return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)  # `get_state` takes 40 µs
    if isinstance(generator, random.Random):
        _, words, spare = generator.getstate()
        return struct.pack("=3I?", words[0], words[1], words[-1], spare is None)  # the last word is the position
    return pickle.dumps(get_state(generator))


def signatures(generators: dict[str, Any], quick: bool = True) -> dict[str, bytes]:
    """The signature of each, by name."""
    return {name: signature(generator, quick) for name, generator in generators.items()}

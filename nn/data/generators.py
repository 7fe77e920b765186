"""The random generators that a sampler or a data set may draw from, of whichever library, and their states.

The modules `np.random` and `random` stand for their global generators, whose methods they have.
"""

import contextlib
import ctypes
import pickle
import random
import struct
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from autodiff.random import Generator
from autodiff.transforms.trees import leaves
from nn.data.dataset import Dataset
from nn.data.samplers import Sampler

GLOBAL = {"np.random": np.random, "random": random}
_KINDS = (Generator, np.random.Generator, np.random.RandomState, random.Random)
# NumPy's Mersenne Twister is 624 words and a position.
_TWISTER_BYTES = 625 * 4


def _is_part(value: Any) -> bool:
    is_transform = callable(value) and not isinstance(value, type | types.FunctionType | types.MethodType)
    return isinstance(value, Dataset | Sampler) or is_transform


def parts(path: str, holder: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """An object and the data sets, samplers and transforms in it, each with its dotted path."""
    if id(holder) in seen or not hasattr(holder, "__dict__"):
        return
    seen.add(id(holder))
    yield path, holder
    for name, value in list(vars(holder).items()):
        if _is_part(value):
            yield from parts(f"{path}.{name}", value, seen)
        elif isinstance(value, list | tuple) and value and _is_part(value[0]):
            for number, member in enumerate(value):
                yield from parts(f"{path}.{name}.{number}", member, seen)


def held_by(path: str, holder: Any) -> dict[str, Any]:
    """The generators among the attributes of an object and of its parts."""
    return {
        f"{where}.{name}": value
        for where, part in parts(path, holder, set())
        for name, value in vars(part).items()
        if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)
    }


def distinct(generators: dict[str, Any]) -> dict[str, Any]:
    """Each generator under its first name alone."""
    names = {id(generator): name for name, generator in reversed(generators.items())}
    return {name: generator for name, generator in generators.items() if names[id(generator)] == name}


def get_state(generator: Any) -> Any:
    """A generator's state, in a form that `ad.save` takes."""
    if isinstance(generator, Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        version, words, spare = generator.getstate()
        return version, np.frombuffer(struct.pack(f"={len(words)}I", *words), np.uint32), spare
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    """Continue from what `get_state` gave."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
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


def follow(generators: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """Take the state of each copy that has drawn between two sets of states."""
    for name, generator in generators.items():
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):  # the copy is of another kind by now
            if not all(map(np.array_equal, leaves(before[name]), leaves(after[name]))):
                set_state(generator, after[name])


def _like(state: Any) -> Any:
    """A generator of the kind that has such a state."""
    if not isinstance(state, dict):
        return random.Random() if isinstance(state, tuple) else Generator()
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    return (np.random.RandomState if "gauss" in state else np.random.Generator)(kinds[state["bit_generator"]]())


def supply_missing(path: str, holder: Any, states: dict[str, Any]) -> None:
    """Give an object the generators that its saved copy had made on first use."""
    holders = dict(parts(path, holder, set()))
    for name, state in states.items():
        where, _, attribute = name.rpartition(".")
        if where in holders and getattr(holders[where], attribute, None) is None:
            vars(holders[where])[attribute] = _like(state)


def reseed(generator: Any, *entropy: int) -> None:
    """Start a generator anew, from whole numbers."""
    sequence = np.random.SeedSequence(entropy)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(sequence).state
    elif isinstance(generator, Generator):
        generator.manual_seed(sequence.generate_state(1, np.uint64).item())
    elif hasattr(generator, "setstate"):
        generator.seed(sequence.generate_state(4).tobytes())
    else:
        generator.seed(sequence.generate_state(4))


def signature(generator: Any, quick: bool = False) -> bytes:
    """Bytes that change with every draw. `quick` ones may miss a normal draw that NumPy had in reserve."""
    if quick and generator is np.random and type(bits := np.random.get_bit_generator()) is np.random.MT19937:
        return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)  # `get_state` takes 40 µs
    if hasattr(generator, "getstate"):
        _, words, spare = generator.getstate()
        return struct.pack("=3I?", words[0], words[1], words[-1], spare is None)  # the last word is the position
    return pickle.dumps(get_state(generator))


def signatures(generators: dict[str, Any]) -> dict[str, bytes]:
    """The quick signature of each, by name."""
    return {name: signature(generator, quick=True) for name, generator in generators.items()}

"""The table of ops. Each module here has `CASES`, and tests/engine/test_ops.py runs every check on every case."""

import importlib
import pkgutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


def normal(*shape):
    return lambda rng: rng.standard_normal(shape)


def uniform(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def positive(*shape):
    return uniform(0.5, 2, *shape)


def integers(count, *shape):
    return lambda rng: rng.integers(count, size=shape)


def flags(*shape):
    return lambda rng: rng.random(shape) < 0.5


@dataclass
class Case:
    """`call(lib, *tensors)` runs with `lib` as autodiff, and as torch for an oracle.

    An input is a shape (of normal values) or a function of a NumPy generator. Keep inputs to a few dozen elements.
    """

    name: str
    call: Callable
    inputs: list
    # The value from NumPy arrays: an oracle that needs no PyTorch. Required if PyTorch lacks the op or differs.
    numpy: Callable | None = None
    torch: bool = True
    # Whether the first axis of every input may be cut to length 0.
    empty: bool = False
    # False if the shape of the result depends on the values.
    vmap: bool = True
    # False if Python reads values on the way, so that `compile` cannot replay it.
    replays: bool = True

    def arrays(self, dtype=np.float64, sample=0):
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), sample])
        drawn = [np.asarray((normal(*spec) if isinstance(spec, tuple) else spec)(rng)) for spec in self.inputs]
        # Values that float32 holds exactly, so that both precisions start from the same numbers.
        kinds = {"f": (np.float32, dtype), "c": (np.complex64, np.result_type(dtype, np.complex64))}
        return [
            x.astype(kinds[x.dtype.kind][0]).astype(kinds[x.dtype.kind][1]) if x.dtype.kind in kinds else x
            for x in drawn
        ]


def unary(name, numpy, values=None):
    """The case of an elementwise function of one tensor."""
    return Case(name, lambda lib, x: getattr(lib, name)(x), [values or (2, 3)], numpy, empty=True)


def all_cases():
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [case for module in modules for case in module.CASES]

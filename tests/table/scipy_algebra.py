"""The primitives of `ad.scipy.linalg` and `ad.scipy.signal`, against SciPy."""

import numpy as np
import scipy.linalg
import scipy.signal

from tests.table import Case, normal
from tests.table.linalg import complex_normal, dominant


def case(module, name, inputs, *leading, label="", **options):
    def call(lib, *xs):
        return getattr(getattr(lib.scipy, module), name)(*leading, *xs, **options)

    def expected(*xs):
        return getattr(getattr(scipy, module), name)(*leading, *xs, **options)

    return Case(f"scipy.{module}.{name}{label}", call, inputs, expected, torch=False)


def band(rng):
    return rng.standard_normal((4, 4)) / 3 + np.array([[0], [2], [0], [0]])


CASES = [
    case("linalg", "solve_banded", [band, (4, 2)], (2, 1)),
    case("linalg", "solve_sylvester", [dominant(normal, 3, 3), dominant(normal, 2, 2), (3, 2)]),
    case("linalg", "sqrtm", [dominant(complex_normal, 3, 3)]),
    case("linalg", "logm", [dominant(normal, 2, 2)]),
    case("signal", "convolve", [(3, 4), (2, 2)], label=" same", mode="same"),
    case("signal", "convolve", [complex_normal(3), (5,)], label=" valid", mode="valid"),
]

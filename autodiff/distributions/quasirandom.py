"""Points that fill a cube more evenly than random ones do."""

import warnings
from typing import Self

from scipy.stats import qmc

from autodiff import dtypes
from autodiff.core import Tensor
from autodiff.dtypes import DType
from autodiff.ops.declare import store
from autodiff.ops.tensors.creation import tensor
from autodiff.random import randint


class SobolEngine:
    """Sobol's sequence in [0, 1)^dimension. With `scramble` it is randomised, by `seed` or the default generator."""

    MAXBIT, MAXDIM = 30, qmc.Sobol.MAXDIM

    def __init__(self, dimension: int, scramble: bool = False, seed: int | None = None) -> None:
        if not 1 <= dimension <= self.MAXDIM:
            raise ValueError(f"SobolEngine: the dimension must lie in [1, {self.MAXDIM}], got {dimension}")
        self.dimension, self.scramble, self.seed = dimension, scramble, seed
        seed = randint(2**62, ()).item() if scramble and seed is None else seed
        self._sequence = qmc.Sobol(dimension, scramble=scramble, bits=self.MAXBIT, seed=seed)

    @property
    def num_generated(self) -> int:
        """How many points have been drawn or skipped."""
        return self._sequence.num_generated

    def draw(self, n: int = 1, out: Tensor | None = None, dtype: DType = None) -> Tensor:
        """The next n points, (n, dimension)."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # SciPy prefers powers of 2
            points = tensor(self._sequence.random(n), dtypes.as_dtype(dtype))
        return points if out is None else store(out, points, "draw")

    def draw_base2(self, m: int, out: Tensor | None = None, dtype: DType = None) -> Tensor:
        """The next 2^m points, which must bring the total to a power of 2, where the sequence is balanced."""
        if (total := self.num_generated + 2**m) & (total - 1):
            raise ValueError(f"draw_base2: that would make {total} points, which is no power of 2; use draw")
        return self.draw(2**m, out, dtype)

    def reset(self) -> Self:
        """Go back to the first point."""
        self._sequence.reset()
        return self

    def fast_forward(self, n: int) -> Self:
        """Skip n points."""
        if n:
            self._sequence.fast_forward(n)
        return self

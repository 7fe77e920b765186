"""What every family shares: freezing its parameters, and leaving to SciPy the methods that have no derivative."""

import functools
from typing import Any

import scipy.stats

from autodiff.core import Tensor


class Family:
    """A family of distributions. Call it with parameters for a frozen one, whose methods do not take them again."""

    def __init__(self, name: str, parameters: str) -> None:
        self.name, self._parameters = name, parameters.split()

    @property
    def _theirs(self) -> Any:
        return getattr(scipy.stats, self.name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._theirs, name)

    def _named(self, args: tuple, kwds: dict[str, Any]) -> dict[str, Any]:
        """The given parameters, by name."""
        named = dict(zip(self._parameters, args, strict=False), **kwds)
        if len(named) != len(args) + len(kwds) or not named.keys() <= {*self._parameters}:
            got = f"{len(args)} by position and {[*kwds]} by name"
            raise TypeError(f"{self.name} takes the parameters {', '.join(self._parameters)}; got {got}")
        return named

    def __call__(self, *args: Any, **kwds: Any) -> "Frozen":
        return Frozen(self, self._named(args, kwds))

    def __repr__(self) -> str:
        return f"<autodiff.scipy.stats.{self.name}({', '.join(self._parameters)})>"


class Frozen:
    """A distribution with fixed parameters. It has the methods of its family, and of SciPy's frozen distribution."""

    def __init__(self, dist: Family, kwds: dict[str, Any]) -> None:
        self.dist, self.kwds = dist, kwds

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'Frozen' object has no attribute {name!r}")
        if hasattr(type(self.dist), name):
            return functools.partial(getattr(self.dist, name), **{k: v for k, v in self.kwds.items() if k != "seed"})
        return self.kwds[name] if isinstance(self.kwds.get(name), Tensor) else getattr(self._theirs, name)

    @functools.cached_property
    def _theirs(self) -> Any:
        """It is kept, since its generator has a state."""
        return self.dist._theirs(**self.kwds)

"""SciPy's functions under SciPy's names and arguments, differentiable to any order. Submodules load on first use."""

from typing import TYPE_CHECKING

from autodiff.lazy import lazy_names

if TYPE_CHECKING:
    from autodiff.scipy import integrate, linalg, optimize, signal, sparse, special, stats

_LAZY = {
    name: f"autodiff.scipy.{name}"
    for name in ("integrate", "linalg", "optimize", "signal", "sparse", "special", "stats")
}
__getattr__, __dir__ = lazy_names(globals(), _LAZY)

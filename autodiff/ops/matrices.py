"""The names that PyTorch keeps outside `linalg` for its functions. The package loads on the first call."""

import importlib
from collections import namedtuple
from collections.abc import Callable
from typing import Any

from autodiff.core.tensor import Tensor
from autodiff.ops.declare import method, op

__all__ = [
    "cholesky", "cholesky_inverse", "cholesky_solve", "det", "inverse", "logdet", "matrix_exp", "matrix_power",
    "pinverse", "slogdet", "svd",
]  # fmt: skip

SVD = namedtuple("SVD", "U S V")


def _linalg(module: str) -> Any:
    return importlib.import_module(f"autodiff.linalg.{module}")


def _alias(name: str, module: str, target: str | None = None) -> Callable[..., Any]:
    def call(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(_linalg(module), target or name)(input, *args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"See `autodiff.linalg.{module}.{target or name}`."
    return method(call)


inverse = _alias("inverse", "systems", "inv")
cholesky_solve = _alias("cholesky_solve", "systems")
cholesky_inverse = _alias("cholesky_inverse", "systems")
det = _alias("det", "determinants")
logdet = _alias("logdet", "determinants")
slogdet = _alias("slogdet", "determinants")
matrix_exp = _alias("matrix_exp", "functions")
matrix_power = _alias("matrix_power", "functions")
pinverse = _alias("pinverse", "rank", "pinv")


@op
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """`linalg.cholesky` of each matrix (..., n, n)."""
    return _linalg("factors").cholesky(input, upper=upper)


@op
def svd(input: Tensor, some: bool = True) -> SVD:
    """`linalg.svd` in its older form: V in place of Vh, and reduced factors unless `some` is false."""
    u, values, vh = _linalg("spectra").svd(input, full_matrices=not some)
    return SVD(u, values, vh.conj().mT)

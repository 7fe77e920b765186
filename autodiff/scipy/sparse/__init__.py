"""Sparse systems of equations. The matrices are SciPy's own, or the tensors of `autodiff.sparse`."""

from autodiff.scipy.sparse import linalg

__all__ = ["linalg"]

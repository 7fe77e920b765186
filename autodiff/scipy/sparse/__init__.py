"""Sparse systems of equations. The matrices are SciPy's own, or the tensors of `autodiff.sparse`."""

import scipy.sparse

from autodiff.scipy.calls import rest_of
from autodiff.scipy.sparse import linalg

__all__ = ["linalg"]
__getattr__ = rest_of(scipy.sparse)

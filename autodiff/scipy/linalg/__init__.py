"""`scipy.linalg` on tensors of matrices (..., m, n). Any name that is not defined here is SciPy's own.

The `overwrite_*` options never overwrite a tensor, and `check_finite` has no effect on one.
"""

import scipy.linalg as _original

from autodiff.scipy.calls import rest_of as _rest_of
from autodiff.scipy.linalg.equations import *
from autodiff.scipy.linalg.factors import *
from autodiff.scipy.linalg.functions import *
from autodiff.scipy.linalg.structured import *
from autodiff.scipy.linalg.systems import *

__getattr__ = _rest_of(_original)

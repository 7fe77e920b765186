"""Linear algebra on batches of real or complex matrices (..., m, n), differentiable to any order."""

from autodiff.linalg.common import LinAlgError
from autodiff.linalg.determinants import *
from autodiff.linalg.factorizations import *
from autodiff.linalg.functions import *
from autodiff.linalg.norms import *
from autodiff.linalg.packed import householder_product, ldl_factor, ldl_factor_ex, ldl_solve
from autodiff.linalg.predicates import *
from autodiff.linalg.rank import *
from autodiff.linalg.spectra import *
from autodiff.linalg.statuses import *
from autodiff.linalg.systems import *
from autodiff.ops import overriding as _overriding
from autodiff.ops.product.products import matmul
from autodiff.ops.reduce.statistics import vector_norm

_overriding.overridable(globals())

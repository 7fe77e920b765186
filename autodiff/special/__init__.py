"""Special functions, under the names that `scipy.special` and `torch.special` give them."""

from autodiff.ops import overriding as _overriding
from autodiff.ops.neural.softmax import log_softmax, softmax
from autodiff.ops.pointwise.incomplete import *
from autodiff.ops.pointwise.rounding import round
from autodiff.ops.pointwise.special_functions import *
from autodiff.ops.pointwise.special_functions import digamma, entr, erfcx, lgamma, log_ndtr, mvlgamma, ndtr, ndtri
from autodiff.ops.pointwise.transcendental import erf, erfc, exp2, expm1, log1p, logit, sigmoid, xlog1py, xlogy
from autodiff.ops.reduce.reductions import logsumexp
from autodiff.special.bessel import *
from autodiff.special.polynomials import *

expit, gammaln, multigammaln, psi = sigmoid, lgamma, mvlgamma, digamma

_overriding.overridable(globals())

"""Special functions, under the names that `scipy.special` and `torch.special` give them."""

# ruff: noqa: F401
from autodiff.ops.reductions import logsumexp
from autodiff.ops.rounding import round
from autodiff.ops.softmax import log_softmax, softmax
from autodiff.ops.special_functions import (
    digamma,
    entr,
    erfcx,
    erfinv,
    gammainc,
    gammaincc,
    i0,
    i0e,
    i1,
    i1e,
    lgamma,
    log_ndtr,
    mvlgamma,
    ndtr,
    ndtri,
    polygamma,
    sinc,
)
from autodiff.ops.transcendental import erf, erfc, exp2, expm1, log1p, logit, sigmoid, xlog1py, xlogy

expit, gammaln, multigammaln, psi = sigmoid, lgamma, mvlgamma, digamma

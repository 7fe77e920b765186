"""Every public op under one name. Importing this attaches all their methods to Tensor."""

# ruff: noqa: F401, F403
from autodiff.ops import overriding as _overriding
from autodiff.ops.index.gathering import *
from autodiff.ops.index.positions import *
from autodiff.ops.index.replacing import *
from autodiff.ops.index.scattering import *
from autodiff.ops.index.searching import *
from autodiff.ops.neural.softmax import *
from autodiff.ops.pointwise.arithmetic import *
from autodiff.ops.pointwise.complex_numbers import *
from autodiff.ops.pointwise.conditional import *
from autodiff.ops.pointwise.incomplete import igamma, igammac
from autodiff.ops.pointwise.logic import *
from autodiff.ops.pointwise.rounding import *
from autodiff.ops.pointwise.special_functions import digamma, erfinv, i0, lgamma, mvlgamma, polygamma, sinc
from autodiff.ops.pointwise.transcendental import *
from autodiff.ops.product.contractions import *
from autodiff.ops.product.distances import *
from autodiff.ops.product.grouped import *
from autodiff.ops.product.products import *
from autodiff.ops.reduce.binning import *
from autodiff.ops.reduce.reductions import *
from autodiff.ops.reduce.scans import *
from autodiff.ops.reduce.slopes import *
from autodiff.ops.reduce.sorting import *
from autodiff.ops.reduce.statistics import corrcoef, cov, dist, renorm, std, std_mean, var, var_mean
from autodiff.ops.shape import sharing as _sharing
from autodiff.ops.shape.broadcasting import *
from autodiff.ops.shape.diagonals import *
from autodiff.ops.shape.joining import *
from autodiff.ops.shape.rearranging import *
from autodiff.ops.shape.storages import *
from autodiff.ops.shape.stride_tricks import *
from autodiff.ops.shape.views import *
from autodiff.ops.spellings import *
from autodiff.ops.tensors import values as _values
from autodiff.ops.tensors.conversion import *  # type: ignore[assignment]  # mypy cannot see that `mode` stays out
from autodiff.ops.tensors.creation import *
from autodiff.ops.tensors.detaching import *
from autodiff.ops.tensors.dlpack import *
from autodiff.ops.tensors.printing import *
from autodiff.ops.tensors.properties import *

_overriding.overridable(globals())

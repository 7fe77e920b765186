"""`numpy.linalg`, whose functions also take lists of tracked values."""

import typing as _typing

import numpy as _numpy

from autodiff.numpy.names import member as _member

if _typing.TYPE_CHECKING:
    from numpy.linalg import *  # noqa: F403
else:
    globals().update({name: _member(_numpy.linalg, name) for name in _numpy.linalg.__all__})

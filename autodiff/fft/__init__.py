"""Discrete Fourier transforms, in the precision of their input.

Each takes the lengths of the signal (`n`, or `s` for several axes), to which the input is cut or padded with zeros;
the axes `dim`; and `norm`, which says which direction divides by the length: "backward" (the default), "forward", or
"ortho" for its square root in both.
"""

from autodiff.fft.fourier import *
from autodiff.ops import overriding as _overriding

_overriding.overridable(globals())

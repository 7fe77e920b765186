"""Explicit vectors and pointers, emitted as LLVM instructions.

Kernels take what they call from here. Code that emits instructions of its own also imports `codegen` and `target`.
"""

from autodiff.kernels.cpu.simd import special_math
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of, call, keep_rolled, null
from autodiff.kernels.cpu.simd.vector_math import cos, exp, largest, log, maximum, sigmoid, sin, sqrt, tanh, where
from autodiff.kernels.cpu.simd.vectors import *

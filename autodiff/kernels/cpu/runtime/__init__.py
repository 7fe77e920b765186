"""Compiling kernels, planning their launches, and running them on the thread pool."""

from autodiff.kernels.cpu.runtime.jit import helper, kernel, routine, share
from autodiff.kernels.cpu.runtime.plans import Plan, planner
from autodiff.kernels.strided import Buffer

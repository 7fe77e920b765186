"""Planning the launches of kernels, and running them on the thread pool."""

from autodiff.kernels import cores
from autodiff.kernels.cpu.jit import helper, kernel, routine
from autodiff.kernels.cpu.runtime.planners import planner
from autodiff.kernels.cpu.runtime.plans import Plan
from autodiff.kernels.cpu.runtime.shares import share
from autodiff.kernels.strided import Buffer

for _listener in cores.on_first_kernel:
    _listener()

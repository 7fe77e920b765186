"""From Python to machine code: Numba makes LLVM's instructions, LLVM makes an object file, and a cache keeps it."""

from autodiff.kernels.cpu.jit.entries import current_cache, helper, kernel, launcher, routine

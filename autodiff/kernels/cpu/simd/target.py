"""The CPU that kernels are compiled for."""

import llvmlite.binding
from numba.core import config

# Numba compiles for the host unless NUMBA_CPU_FEATURES names another target.
FEATURES = llvmlite.binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
TRIPLE = llvmlite.binding.get_process_triple()
_ENABLED = set(FEATURES.split(","))
HAS_MASK_REGISTERS = "+avx512f" in _ENABLED
VECTOR_BYTES = 64 if HAS_MASK_REGISTERS else 32 if "+avx2" in _ENABLED else 16
REGISTERS = 32 if HAS_MASK_REGISTERS or TRIPLE.startswith(("aarch64", "arm64")) else 16

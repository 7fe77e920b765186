"""Prints, as JSON, the assembly of the tile and of the vector functions for an ARM CPU. It runs on any host.

From the project's root: python -m tests.kernels.neon aarch64-unknown-linux-gnu neoverse-n1
"""

import inspect
import json
import sys

import llvmlite.binding as llvm
import numpy as np

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
# The record of the target is made on import, so this comes first.
llvm.get_process_triple, llvm.get_host_cpu_name = lambda: sys.argv[1], lambda: sys.argv[2]
llvm.get_host_cpu_features = llvm.FeatureMap

from autodiff.kernels.cpu.gemm.tile import product_routine  # noqa: E402
from autodiff.kernels.cpu.jit import back_end, cache  # noqa: E402
from autodiff.kernels.cpu.loops.elementwise import add_formula  # noqa: E402
from autodiff.kernels.cpu.runtime import Plan  # noqa: E402
from autodiff.kernels.cpu.simd.vector_math import ATOMS, CONVERSIONS, SINGLE_PRECISION_ONLY  # noqa: E402
from autodiff.kernels.formula import Formula  # noqa: E402

# Nothing is stored or loaded: a kernel's "address" is its assembly.
cache.Cache.read = cache.Cache.write = cache.Cache.announce = lambda *_: None
back_end._machine().set_asm_verbosity(True)
back_end.object_code = back_end._machine().emit_assembly
back_end.load = lambda assembly, symbol: assembly


def loop(name, dtype):
    plan, arity = Plan(0), len(inspect.signature(ATOMS[name]).parameters)
    *inputs, output = (plan.scratch((1001,), dtype) for _ in range(arity + 1))
    add_formula(plan, Formula(lambda *xs: xs[0].apply(name, None, xs), arity), dtype, inputs, [output])
    return plan.words[0]


found = {}
for dtype in map(np.dtype, ("float32", "float64")):
    found[f"strides {dtype}"] = product_routine(dtype)
    found[f"tables {dtype}"] = product_routine(dtype, tables=True)
    found[f"depthwise {dtype}"] = product_routine(dtype, tables=True, channelwise=(1, 1))
    for name in ATOMS.keys() - CONVERSIONS.keys() - (SINGLE_PRECISION_ONLY if dtype == "float64" else set()):
        found[f"{name} {dtype}"] = loop(name, dtype)
print(json.dumps(found))

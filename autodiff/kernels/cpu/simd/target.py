"""The CPU that kernels are compiled for, as one record. It imports no Numba, so that a warm start need not."""

import os
import re
from dataclasses import dataclass

import llvmlite.binding as llvm

from autodiff.kernels.cpu.simd.caches import cache_sizes

# The registers that LLVM chooses for this sum are the widest that the target has for integers and floats alike.
# The instruction that would round a float to bfloat16 comes with the one that multiplies pairs of bfloat16.
_PROBES = """
define <16 x i32> @sum(<16 x i32> %x, <16 x i32> %y) {
  %sum = add <16 x i32> %x, %y
  ret <16 x i32> %sum
}
define bfloat @round(float %x) {
  %rounded = fptrunc float %x to bfloat
  ret bfloat %rounded
}
define half @halve(float %x) {
  %rounded = fptrunc float %x to half
  ret half %rounded
}
"""
_X86_REGISTER_BYTES = {"xmm": 16, "ymm": 32, "zmm": 64}


@dataclass(frozen=True)
class Target:
    """What native code and its blocks depend on.

    `triple`, `cpu` and `features` are LLVM's, and decide the vectors and so the code. The cache sizes are one core's
    share. They reach kernels only as arguments, so code that was compiled on one machine serves others of its kind.
    `has_bfloat16` stands for AVX-512 BF16, or ARM's BF16, and `has_float16` for conversions to and from float16.
    """

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    has_mask_registers: bool
    has_bfloat16: bool
    has_float16: bool
    l1_bytes: int
    l2_bytes: int

    @property
    def has_masked_moves(self) -> bool:
        """Whether one instruction loads or stores part of a vector. NEON and SSE have none."""
        return self.vector_bytes > 16

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


def _probed(triple: str, cpu: str, features: str) -> str:
    """Only LLVM knows what a CPU's name and each feature imply, and what goes when a feature is switched off."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=0)
    return machine.emit_assembly(llvm.parse_assembly(_PROBES))


def describe(triple: str, cpu: str, features: str) -> Target:
    """The record for LLVM's names of a CPU, with this machine's caches."""
    is_x86 = triple.startswith("x86_64")
    # This one extension rounds to bfloat16, and multiplies none.
    assembly = _probed(triple, cpu, f"{features},-avxneconvert" if is_x86 else features)
    width = max(_X86_REGISTER_BYTES[name] for name in re.findall(r"paddd.*([xyz]mm)", assembly)) if is_x86 else 16
    registers = 32 if width == 64 or not is_x86 else 16
    has_bfloat16 = re.search("vcvtneps2bf16|bfcvt", assembly) is not None
    has_float16 = re.search(r"vcvtps2ph|vcvtss2sh|fcvt\s+h", assembly) is not None
    return Target(triple, cpu, features, width, registers, width == 64, has_bfloat16, has_float16, *cache_sizes())


def chosen_target() -> Target:
    """The host, except where NUMBA_CPU_NAME, NUMBA_CPU_FEATURES or NUMBA_ENABLE_AVX say otherwise."""
    name, host = os.environ.get("NUMBA_CPU_NAME"), llvm.get_host_cpu_features()
    if "NUMBA_CPU_FEATURES" in os.environ:
        features = os.environ["NUMBA_CPU_FEATURES"]
    elif name and name.lower() == "generic":
        features = ""
    elif "avx" in host and os.environ.get("NUMBA_ENABLE_AVX", "").strip() == "0":
        # LLVM reads from left to right, so this also switches off all that needs AVX, such as FMA and AVX-512.
        features = host.flatten() + ",-avx"
    else:
        features = host.flatten()
    return describe(llvm.get_process_triple(), llvm.get_host_cpu_name() if name is None else name, features)


TARGET = chosen_target()

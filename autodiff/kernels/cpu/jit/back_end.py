"""LLVM, as the back end: it optimises a kernel, makes an object file of it, and loads that into the process."""

import ctypes
import functools
import sys

import llvmlite.binding as llvm

from autodiff.kernels.cpu.simd.target import TARGET

# A kernel this long was unrolled by its emitters. LLVM's lightest passes compile it sooner, and it runs as fast.
_UNROLLED_LINES = 3000


def _new_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    relocation = "static" if TARGET.is_x86 else "default"
    return llvm.Target.from_triple(TARGET.triple).create_target_machine(
        TARGET.cpu, TARGET.features, 3, relocation, jit=True
    )


_machine = functools.cache(_new_machine)


def optimised(entry: str, *callees: str) -> llvm.ModuleRef:
    """One module from the text of an entry point and of each function that it calls, which it inlines."""
    module = llvm.parse_assembly(entry)
    for source in callees:
        module.link_in(llvm.parse_assembly(source))
    module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
    for function in module.functions:
        if not function.is_declaration and not function.name.startswith("tapegrad"):
            function.linkage = "internal"
    module.verify()
    unrolled = sum(source.count("\n") for source in (entry, *callees)) > _UNROLLED_LINES
    options = llvm.create_pipeline_tuning_options(speed_level=1 if unrolled else 3)
    options.loop_unrolling = not unrolled
    passes = llvm.create_pass_builder(_machine(), options)
    passes.getModulePassManager().run(module, passes)
    return module


def object_code(module: llvm.ModuleRef) -> bytes:
    """The object file of a module."""
    return _machine().emit_object(module)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    if sys.platform == "win32":
        # LLVM would search every loaded DLL, and may find these in the old msvcrt.dll, which is not what NumPy calls.
        for name in ("sin", "sinf", "cos", "cosf", "fmod", "fmodf", "fma", "fmaf"):
            llvm.add_symbol(name, ctypes.cast(ctypes.CDLL("ucrtbase")[name], ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())


def load(code: bytes, symbol: str) -> int:
    """The address of a function in an object file, which stays loaded for good."""
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return _engine().get_function_address(symbol)

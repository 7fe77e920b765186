"""NVIDIA's own compiler, from its wheel. It needs no GPU."""

import ctypes
import functools
import importlib.metadata

# The H100 and H200, and what CuPy adds to every kernel's options.
_OPTIONS = ("-arch=sm_90", "-ftz=true")


@functools.cache
def _library():
    files = importlib.metadata.files("nvidia-cuda-nvrtc")
    return ctypes.CDLL(next(file for file in files if file.name.startswith("libnvrtc.so")).locate())


def check(source, options):
    """Compile CUDA source to machine code, or raise with the compiler's log."""
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    flags = [option.encode() for option in (*options, *_OPTIONS)]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise RuntimeError(f"NVRTC refuses a kernel:\n{log.value.decode()}\n{source}")

"""tapegrad's engine: tensors, a tape, and gradients of any order. Import it as `ad`, or in place of `torch`."""

from math import e, inf, nan, pi

from autodiff import (
    amp,
    autograd,
    backends,
    cpu,
    cuda,
    errors,
    inspection,
    linalg,
    marks,
    overrides,
    pickling,
    serialization,
    signal,
    sparse,
    special,
)
from autodiff.amp import GradScaler
from autodiff.amp.regions import *
from autodiff.autograd.finite_differences import *
from autodiff.backends import (
    are_deterministic_algorithms_enabled,
    get_deterministic_debug_mode,
    get_float32_matmul_precision,
    get_num_interop_threads,
    is_deterministic_algorithms_warn_only_enabled,
    set_deterministic_debug_mode,
    set_float32_matmul_precision,
    set_flush_denormal,
    set_num_interop_threads,
    use_deterministic_algorithms,
)
from autodiff.compat.alias import as_torch
from autodiff.compat.typed_tensors import *
from autodiff.compiler.compiled import compile
from autodiff.core import Tensor
from autodiff.devices import *
from autodiff.dtypes import *
from autodiff.errors import OutOfMemoryError
from autodiff.grad_mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from autodiff.kernels import get_num_threads
from autodiff.kernels.cores import set_num_threads
from autodiff.lazy import lazy_names
from autodiff.linalg.partial import lobpcg, pca_lowrank, svd_lowrank
from autodiff.linalg.tensor_methods import *
from autodiff.ops.assertions import *
from autodiff.ops.lists import *
from autodiff.ops.namespace import *
from autodiff.ops.product.grouped import _grouped_mm
from autodiff.random import *
from autodiff.serialization import load, save
from autodiff.signal import istft, stft
from autodiff.signal.windows import bartlett_window, blackman_window, hamming_window, hann_window, kaiser_window
from autodiff.sparse.construction import *
from autodiff.sparse.products import dsmm, spmm
from autodiff.transforms.batching import *
from autodiff.transforms.checkpoint import *
from autodiff.transforms.control import *
from autodiff.transforms.custom import *
from autodiff.transforms.forward import *
from autodiff.transforms.implicit_function import *
from autodiff.transforms.jacobians import *
from autodiff.transforms.modules import *
from autodiff.transforms.reverse import *

# isort: split
from autodiff.compat import alias as _alias
from autodiff.compat import autograd as _autograd
from autodiff.compat import einops_backend as _einops_backend
from autodiff.compat import layers as _layers
from autodiff.compat import paths as _paths
from autodiff.graph import deferral as _deferral
from autodiff.numpy import methods as _methods
from autodiff.numpy import protocols as _protocols

marks.library(__file__, trusted=True)

newaxis = None
__version__ = "0.2.0"

# Modules that load on first access, so that `import autodiff as torch` reaches them.
_LAZY = {name: f"autodiff.{name}" for name in ("distributions", "fft", "func", "nn", "optim", "testing", "utils")}
_LAZY |= {name: f"autodiff.{name}" for name in ("library", "scipy")}
_LAZY |= {name: f"autodiff.inspection.{file}:{name}" for name, file in inspection.FILES.items()}
_LAZY["quasirandom"] = "autodiff.distributions.quasirandom"
_LAZY |= _layers.HOMES
_LAZY |= {name: f"autodiff.{name}" for name in ("hub", "onnx")}
_LAZY |= {name: f"autodiff.{name}" for name in ("distributed", "multiprocessing", "profiler")}
__getattr__, __dir__ = lazy_names(globals(), _LAZY)

_alias.start_if_inherited()

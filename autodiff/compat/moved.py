"""Where to find what version 0.1 kept in modules that have since moved, so that its pickles still open."""

import functools
import importlib
from collections.abc import Mapping
from types import ModuleType

# A package of that version, some of its modules, and a module that has their names now. `{}` is the old module's name.
_MOVES = [
    ("autodiff.core", "elementwise modes primitive", "autodiff"),
    ("autodiff.transforms", "gradcheck", "autodiff"),
    ("autodiff.autograd", "variable", "autodiff.autograd"),
    ("autodiff", "numpy_api", "autodiff.numpy"),
    ("autodiff.numpy_api", "tensor", "autodiff.ops.tensors.numpy_tensor"),
    ("autodiff.ops", "conversion", "autodiff.pickling"),
    ("autodiff.ops", "sorting", "autodiff.ops.reduce.sorting"),
    ("autodiff.ops", "matrices", "autodiff.linalg.tensor_methods"),
    ("autodiff.ops", "aliases arithmetic complex_numbers contractions conversion creation diagonals", "autodiff"),
    ("autodiff.ops", "distances exchange gathering joining logic products rearranging reductions rounding", "autodiff"),
    ("autodiff.ops", "scans scattering searching selection softmax sorting special_functions statistics", "autodiff"),
    ("autodiff.ops", "transcendental typed_tensors views", "autodiff"),
    ("autodiff.ops", "statistics", "autodiff.linalg"),
    ("autodiff.ops", "padding", "nn.functional"),
    ("autodiff.linalg", "factors", "autodiff.linalg.factorizations"),
    ("autodiff.linalg", "determinants systems", "autodiff"),
    ("autodiff.linalg", "classes guards", "autodiff.linalg"),
    ("autodiff.distributions", "continuous", "autodiff.distributions"),
    ("nn", "checkpoints containers evaluation training", "nn"),
    ("nn", "hooks state", "nn.module.{}"),
    ("nn", "summaries", "nn.inspection.summary"),
    ("nn.blocks", "shortcuts", "nn"),
    ("nn.functional", "linear pooling_variants probabilities rearranging sampling sequences", "nn.functional"),
    ("nn.layers", "convolution_variants linear pooling_variants recurrent_variants sequences", "nn"),
    ("nn.layers", "stacked_rbms threshold undirected", "nn"),
    ("nn.utils", "gradients", "nn.utils"),
    ("nn.data", "images loader", "nn.data"),
    ("nn.data.datasets", "masks", "nn.data.datasets"),
    ("nn.data.transforms", "resampling", "nn.data.transforms"),
    ("nn.models.classification", "common", "nn.models.classification.parts"),
    ("nn.models.classification", "mixed", "nn.models.classification.inception_plans"),
    ("nn.models.classification", "hmax lenet neocognitron", "nn.models.classification.early.{}"),
    ("nn.models.classification", "condensenet efficientnet mnasnet", "nn.models.classification.mobile.{}"),
    ("nn.models.classification", "mobilenet shufflenet squeezenet", "nn.models.classification.mobile.{}"),
    ("nn.models.classification", "msranet", "nn.models"),
    ("nn.models.segmentation", "pspnet", "nn.models"),
    ("nn.models.instances", "merging", "nn.models.detection.heads"),
    ("nn.models.generative", "sequences", "nn.models.generative.language"),
    ("optim.lr_scheduler", "factors", "optim.lr_scheduler"),
]
HOMES: dict[str, list[str]] = {}
for _package, _modules, _home in _MOVES:
    for _module in _modules.split():
        HOMES.setdefault(f"{_package}.{_module}", []).append(_home.format(_module))


def _find(module: str, name: str) -> object:
    for home in () if name.startswith("__") else HOMES[module]:
        names = vars(importlib.import_module(home if home.startswith("autodiff") else f"autodiff.{home}"))
        if name in names:
            return names[name]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def forward_old_names(modules: Mapping[str, ModuleType]) -> None:
    """Let those of these modules that are in the table find the names that they have lost."""
    for module in HOMES.keys() & modules.keys():
        vars(modules[module])["__getattr__"] = functools.partial(_find, module)

"""Stand-ins for torchvision: for its compiled operators, and for the whole package where it is not installed."""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from autodiff import library, marks

# For each path below `torchvision`, the modules of `nn` that answer for it.
_HOMES = {
    "": "",
    "datasets": "data.datasets",
    "datasets.folder": "data.datasets",
    "datasets.vision": "data.datasets",
    "io": "data.io",
    "models": "models.builders",
    "models.feature_extraction": "models.feature_extraction",
    "ops": "ops",
    "ops.boxes": "ops",
    "ops.misc": "ops",
    "transforms": "data.transforms",
    "transforms.functional": "data.transforms.functional",
    "transforms.transforms": "data.transforms",
    "transforms.v2": "data.transforms.v2",
    "utils": "data.grids",
}
_HOMES |= {f"models.{family}": "models.builders models blocks" for family in ("densenet", "resnet", "vgg")}
# Our names that mean something else in torchvision, or whose arguments differ.
_UNLIKE = {"CocoDetection", "VGG", "FeaturePyramidNetwork", "MultiScaleRoIAlign"}
_ADVICE = "tapegrad stands in for only a part of torchvision, and runs the whole: pip install --no-deps torchvision"


def _attribute(path: str, name: str) -> Any:
    if f"{path}.{name}".lstrip(".") in _HOMES:
        return importlib.import_module(f"torchvision.{path}.{name}".replace("..", "."))
    homes = [importlib.import_module(f"autodiff.nn.{home}") for home in _HOMES[path].split()]
    if name == "__all__":
        public = [own for own in dir(homes[0]) if own[0] != "_" and own not in _UNLIKE] if homes else []
        return [own for own in public if callable(getattr(homes[0], own))]
    if name in ("ResNet", "DenseNet") and path == "models":
        return _attribute("models.resnet", name)
    for home in homes if name[0] != "_" and name not in _UNLIKE else ():
        if callable(found := getattr(home, name, None)):
            return found
    raise AttributeError(f"{f'torchvision.{path}'.rstrip('.')} has no {name!r} here: {_ADVICE}")


class _StandIn:
    """It comes last in `sys.meta_path`. Libraries that only probe for torchvision, or that require it, find none."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        package, _, below = name.partition(".")
        if package != "torchvision" or not (self._serves_already() if below else self._is_asked_by_program()):
            return None
        if below not in _HOMES:
            raise ModuleNotFoundError(f"{name} is missing: {_ADVICE}")  # with a `name`, `from` would hide this
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def _serves_already(self) -> bool:
        return getattr(sys.modules["torchvision"], "__loader__", None) is self

    def _is_asked_by_program(self) -> bool:
        frame: Any = sys._getframe(2)
        while frame.f_back is not None and marks.is_standard_library(frame.f_code.co_filename):
            if frame.f_code.co_name == "find_spec":
                return False
            frame = frame.f_back
        return not marks.is_third_party(frame.f_code.co_filename)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.partition(".")[2]
        vars(module).update(__getattr__=functools.partial(_attribute, path), __version__="0.29.1+tapegrad")
        # Programs choose a model or a data set by its key in `vars`.
        vars(module).update({name: _attribute(path, name) for name in _attribute(path, "__all__")})


class _Untraced(_StandIn):
    """It comes first, and replaces the one module of an installed torchvision that needs `torch.fx`."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "torchvision.models.feature_extraction" else None  # type: ignore[arg-type]


def install() -> None:
    """Make `import torchvision` work without PyTorch, whether torchvision is installed or not."""
    library.substitutes["torchvision"] = f"{__name__}.operators"
    sys.meta_path[:] = [_Untraced(), *sys.meta_path, _StandIn()]

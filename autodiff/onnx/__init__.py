"""Writing a model as an ONNX file, which other runtimes can run without Python. `export` needs the `onnx` extra."""

import collections
import contextlib
import enum
import importlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

from autodiff.lazy import lazy_names, optional_module
from autodiff.onnx.axes import Dim, inputs_of, parameter_names
from autodiff.onnx.lines import ExportError
from autodiff.onnx.status import is_in_onnx_export

if TYPE_CHECKING:
    from autodiff.onnx.files import ONNXProgram

__all__ = ["Dim", "ExportError", "OperatorExportTypes", "TrainingMode", "export", "is_in_onnx_export"]

OnnxExporterError = ExportError
# These choose among PyTorch's exporters and their reports, and change nothing that the file computes.
_WITHOUT_EFFECT = {
    "dynamo", "fallback", "optimize", "do_constant_folding", "report", "profile", "dump_exported_program",
    "artifacts_dir", "autograd_inlining", "custom_opsets",
}  # fmt: skip
_UNSUPPORTED = {"custom_translation_table", "export_modules_as_functions"}


class TrainingMode(enum.Enum):
    """The mode in which `export` runs a module: for evaluation, as it is, or for training."""

    EVAL, PRESERVE, TRAINING = range(3)


class OperatorExportTypes(enum.Enum):
    """The operators that a file may hold, which here are always ONNX's own."""

    ONNX = 0


def _restore(container: Any, items: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(items)


@contextlib.contextmanager
def _in_mode(model: Any, training: TrainingMode) -> Iterator[None]:
    """Afterwards, each module has its attributes back, since the trace and the check may have left theirs there."""
    owner = getattr(model, "__self__", model)
    parts = [*owner.modules()] if hasattr(owner, "modules") else []
    with contextlib.ExitStack() as undoing:
        for part in parts:
            for container in vars(part), *vars(part).values():
                if type(container) in (dict, collections.OrderedDict, list, set):
                    undoing.callback(_restore, container, container.copy())
        if parts and training is not TrainingMode.PRESERVE:
            owner.train(training is TrainingMode.TRAINING)
        yield


def _arguments(model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple, dict]:
    """As in PyTorch, a dict at the end of `args` holds keywords, if its keys are the names of parameters."""
    args = args if isinstance(args, tuple) else (args,)
    if kwargs is None and args and isinstance(args[-1], Mapping):
        later = [*inspect.signature(getattr(model, "forward", model)).parameters][len(args) - 1 :]
        if all(key in later for key in args[-1]):
            return args[:-1], dict(args[-1])
    return args, dict(kwargs or {})


def export(
    model: Callable[..., Any],
    args: Any = (),
    f: str | os.PathLike | IO[bytes] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    dynamic_shapes: Mapping[str, Any] | Sequence[Any] | None = None,
    external_data: bool | None = None,
    verify: bool | None = None,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = False,
    training: TrainingMode = TrainingMode.EVAL,
    operator_export_type: OperatorExportTypes = OperatorExportTypes.ONNX,
    verbose: bool | None = None,
    **options: Any,
) -> "ONNXProgram":
    """Trace `model(*args, **kwargs)` as an ONNX graph, and write it to `f`, a path or a binary file, if that is given.

    Each tensor among the arguments becomes an input, and each in the result an output. Other arguments are fixed.

    dynamic_axes: by the name of an input or an output, its axes of any length: {position: name}, or their positions.
    dynamic_shapes: the same for each argument, in order or by its name, where an axis may be a `Dim`.
    external_data: whether the weights go to a second file, `f`.data. By default they do from 2 GiB.
    verify: whether to compare ONNX Runtime's results with the model's, for the example and for other lengths, and to
        raise `ExportError` and write nothing if they differ. By default that is done if the runtime is installed.
    export_params, keep_initializers_as_inputs: False for the first, or True for the second, makes the weights inputs.
    """
    if unknown := options.keys() - _WITHOUT_EFFECT - _UNSUPPORTED:
        raise TypeError(f"onnx.export got an unexpected keyword argument {min(unknown)!r}")
    if asked := [name for name in _UNSUPPORTED if options.get(name)]:
        raise NotImplementedError(f"onnx.export has no {asked[0]}: it writes every op in ONNX's own operators")
    if not isinstance(training, TrainingMode) or operator_export_type is not OperatorExportTypes.ONNX:
        raise TypeError("onnx.export: training is a TrainingMode, and operator_export_type is OperatorExportTypes.ONNX")
    if not (f is None or isinstance(f, str | os.PathLike) or hasattr(f, "write")):
        raise TypeError(f"onnx.export: f is a path or a binary file, not a {type(f).__name__}")
    for names in (input_names, output_names):
        if isinstance(names, str) or not all(isinstance(name, str) and name for name in names or ()):
            raise TypeError(f"onnx.export: input_names and output_names are lists of names, unlike {names!r}")
    optional_module("onnx", "onnx", "onnx.export needs the onnx package")
    exporting = importlib.import_module("autodiff.onnx.exporting")

    args, kwargs = _arguments(model, args, kwargs)
    named = dict(zip(parameter_names(model, len(args)), args, strict=True)) | kwargs
    inputs = inputs_of(named, input_names or (), dynamic_axes or {}, dynamic_shapes)
    request = exporting.Request(
        model,
        (args, kwargs),
        inputs,
        output_names or (),
        dynamic_axes or {},
        20 if opset_version is None else opset_version,
        lists_weights=bool(keep_initializers_as_inputs) or not export_params,
        holds_weights=export_params,
    )
    with _in_mode(model, training):
        program = exporting.exported(request, verify)
    if verbose:
        print(program)
    if f is not None:
        program.save(f, external_data=external_data)
    return program


__getattr__, __dir__ = lazy_names(globals(), {"ONNXProgram": "autodiff.onnx.files:ONNXProgram"})

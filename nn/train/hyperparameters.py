"""What a run began with, as a flat dict of texts that can be compared and shown, such as {"optimizer.lr": "0.1"}.

A user's own function has no entry: nothing tells a harmless edit of its code from a new loss.
"""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from autodiff import Tensor, dtypes, optim, serialization

from .. import blocks, classic, functional, layers
from ..module import Module
from ..parameter import Parameter
from .evaluation import count_items, split_batch

Settings = dict[str, str]
# Options that change no number, and the one that holds an optimizer's tensors.
_NO_SETTINGS = {"capturable", "device", "foreach", "fused", "inplace", "param_names", "params", "verbose"}
# What a scheduler may write to an optimizer's groups.
_SCHEDULED = {"lr", "momentum", "betas"}


def _text(value: Any) -> str:
    """The same for equal values, and in every process."""
    if isinstance(value, Tensor | np.ndarray):
        array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        is_short = array.size <= 8 or array.dtype not in dtypes.REAL
        return _text(array.tolist()) if is_short else f"<{array.size} values, {serialization.checksum(array):08x}>"
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{_text(key)}: {_text(item)}' for key, item in value.items()))}}}"
    return str(value) if isinstance(value, bool | str | None) else "<object>"


def _options(prefix: str, options: Mapping[Any, Any]) -> Settings:
    return {f"{prefix}.{key}": _text(value) for key, value in options.items() if key not in _NO_SETTINGS}


def _is_from(package: ModuleType, kind: object) -> bool:
    return vars(package).get(getattr(kind, "__name__", "")) is kind


@functools.cache
def _library_layers() -> set[type]:
    """The classes of modules that `nn` exports."""
    files = [file for package in (blocks, classic, layers) for file in vars(package).values() if inspect.ismodule(file)]
    return {Module, *(getattr(file, name) for file in files for name in getattr(file, "__all__", ()))}


def _argument_names(kind: type) -> frozenset[str]:
    """Those of its bases too, since a constructor may pass on `**options`."""
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    return frozenset(
        name for own in constructors if inspect.isfunction(own) for name in inspect.signature(own).parameters
    )


def _arguments(prefix: str, module: Module, tensors: bool) -> Settings:
    """The attributes that are named after an argument of the constructor, and that are not trained."""
    members = vars(module) | dict(module.named_buffers(recurse=False))
    arguments = {name: members[name] for name in sorted(_argument_names(type(module)) & members.keys())}
    left_out = Parameter if tensors else Tensor
    return _options(prefix, {name: value for name, value in arguments.items() if not isinstance(value, left_out)})


def of_model(model: Module) -> Settings:
    """Which parameters are frozen, and the options of the library's layers."""
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    settings = {"frozen parameters": _text(frozen)}
    for name, module in model.named_modules(prefix="model"):
        if type(module) in _library_layers():
            if not hasattr(module, "running_mean"):  # which may be synchronized on another number of ranks
                settings[name] = type(module).__name__
            settings |= _arguments(name, module, tensors=False)
    return settings


def of_loss(loss: Callable | None) -> Settings:
    """The name and the options of a module, of a function of `nn.functional`, or of a partial of one."""
    if loss is None:
        return {"loss": "the model's own"}
    if isinstance(loss, Module):
        settings: Settings = {}
        for name, module in loss.named_modules(prefix="loss"):
            settings |= {name: type(module).__name__} | _arguments(name, module, tensors=True)
        return settings
    function, keywords = (loss.func, loss.keywords) if isinstance(loss, functools.partial) else (loss, {})
    if not _is_from(functional, function):
        return {}
    arguments = inspect.signature(function).parameters.values()
    defaults = {argument.name: argument.default for argument in arguments if argument.default is not argument.empty}
    return {"loss": function.__name__} | _options("loss", defaults | keywords)


def of_loader(loader: Iterable) -> Settings:
    """The size of its batches, where it shows."""
    if type(loader) in (list, tuple):
        size = max((count_items(split_batch(batch)[1], own_losses=True) for batch in loader), default=None)
    else:
        size = getattr(getattr(loader, "batch_sampler", None) or loader, "batch_size", None)
    return {} if size is None else {"batch_size": _text(size)}


def _of_groups(groups: list[dict[str, Any]]) -> Settings:
    settings: Settings = {}
    for number, group in enumerate(groups):
        settings |= _options("optimizer" if number == 0 else f"optimizer.param_groups[{number}]", group)
    return settings


def of_optimizer(optimizer: optim.Optimizer, scheduler: Any) -> Settings:
    """Their classes, and the options and counters that they have at this moment."""
    settings = {"optimizer": type(optimizer).__name__} | _of_groups(optimizer.param_groups)
    settings["scheduler"] = "None" if scheduler is None else type(scheduler).__name__
    state = scheduler.state_dict() if hasattr(scheduler, "state_dict") else None
    return settings | (_options("scheduler", state) if isinstance(state, Mapping) else {})


def of_options(options: dict[str, Any]) -> Settings:
    """The arguments of `fit`."""
    return {name: _text(value) for name, value in options.items()}


def of_version_1(run: dict[str, Any], optimizer: optim.Optimizer, scheduler: Any) -> Settings:
    """As much as a file that has only the latest state shows of the first."""
    settings: Settings = {}
    if _is_from(optim, type(optimizer)):
        groups = run["optimizer"][0]["state"]["param_groups"]
        changing = _SCHEDULED if "scheduler" in run else set()
        settings |= _of_groups([{key: group[key] for key in group if key not in changing} for group in groups])
    if "scheduler" not in run:
        return settings | {"scheduler": "None"}
    identity, state = run["scheduler"][0]["identity"], run["scheduler"][0]["state"]
    if _is_from(optim.lr_scheduler, type(scheduler)):
        constant = _argument_names(type(scheduler)) - {"last_epoch"}
        settings |= _options("scheduler", {key: state[key] for key in state if key in constant})
    return settings | {"scheduler": identity["class"]}


def differing(first: Settings, second: Settings) -> list[str]:
    """The names that both have, with other values."""
    return [name for name, value in first.items() if second.get(name, value) != value]

"""Named operators, as in `torch.library`: a function is registered once, and then called as `ops.NAMESPACE.name`.

    @ad.library.custom_op("mine::sine", mutates_args=())
    def sine(x: ad.Tensor) -> ad.Tensor:
        return ad.from_numpy(np.sin(x.numpy()))

    sine.register_autograd(lambda ctx, g: g * ctx.saved_tensors[0].cos(), setup_context=keep_input)

An operator with a gradient runs as an `autograd.Function`, so forward mode and `vmap` follow as they do there.
"""

import ast
import contextlib
import enum
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Any

from autodiff.amp.regions import autocast
from autodiff.autograd.function import Function
from autodiff.core import Tensor, mode, using
from autodiff.ops import namespace as built_in
from autodiff.trees import leaves, map_leaves, refill

__all__ = [
    "Library", "Operator", "custom_op", "define", "impl", "ops", "register_autocast", "register_autograd",
    "register_fake", "register_kernel", "register_vmap",
]  # fmt: skip
DeviceTypes = str | Sequence[str] | None
# The keys of kernels for every device. The tape follows the ops of the first, and does not look into the second.
_TRANSPARENT, _OPAQUE = "compositeimplicitautograd", "compositeexplicitautograd"
_KEYS = {"": _TRANSPARENT, "default": _OPAQUE, "compositeexplicitautogradnonfunctional": _OPAQUE}
# By "namespace::name", or "namespace::name.overload".
_operators: dict[str, "Operator"] = {}
# For a package whose compiled library cannot be loaded, the module that defines its operators instead.
substitutes: dict[str, str] = {}


class DispatchKey(enum.Flag):
    """The kernels that an operator's own kernel can switch off, before it calls the operator again."""

    AutocastCPU, AutocastCUDA, AutocastXPU = 1, 2, 4


DispatchKeySet = DispatchKey


def _ExcludeDispatchKeyGuard(keys: DispatchKey) -> Any:
    return autocast("cpu", enabled=False) if DispatchKey.AutocastCPU in keys else contextlib.nullcontext()


class Operator:
    """A named function of tensors, with a kernel for each device, and perhaps a gradient."""

    def __init__(self, name: str, signature: inspect.Signature) -> None:
        if not re.fullmatch(r"\w+::\w+(\.\w+)?", name):
            raise ValueError(f"an operator's name has the form 'namespace::name', got {name!r}")
        self._qualname, self._signature = name, signature
        self.__name__ = name.partition("::")[2]
        # By PyTorch's dispatch key in lower case, such as "cpu", "meta" or "autograd".
        self.kernels: dict[str, Callable] = {}
        self._backward: Callable | None = None
        self._setup_context: Callable | None = None
        _operators[name] = self

    def __repr__(self) -> str:
        return f"<operator {self._qualname}>"

    def __reduce__(self) -> tuple:
        return _find, (self._qualname,)

    def __getattr__(self, overload: str) -> "Operator":
        if overload == "default":
            return self
        if overload.startswith("_") or (name := f"{self._qualname}.{overload}") not in _operators:
            raise AttributeError(f"the operator has no overload named {overload!r}")
        return _operators[name]

    def register_kernel(self, device_types: DeviceTypes, fn: Callable | None = None, /) -> Any:
        """Run `fn` on these devices, or with None on all others. Without `fn`, this is a decorator."""
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        for key in [device_types] if isinstance(device_types, str) else device_types or [_OPAQUE]:
            self.kernels[_KEYS.get(key.lower(), key.lower())] = fn
        return fn

    def register_fake(self, fn: Callable, /) -> Callable:
        """Run `fn` on meta tensors. It returns empty results of the right shapes."""
        return self.register_kernel("meta", fn)

    def register_autograd(self, backward: Callable, /, *, setup_context: Callable | None = None) -> None:
        """Give the gradient, by two functions like those of an `autograd.Function`."""
        self._backward, self._setup_context = backward, setup_context

    def register_vmap(self, func: Callable | None = None) -> Any:
        """Accept a rule that is never called: `vmap` loops over the samples, which gives the same values."""
        return func or self.register_vmap

    def register_autocast(self, device_type: str, cast_inputs: Any) -> None:
        """Under autocast on this device, cast the float tensors to this dtype, and run with autocast off."""

        def cast(x: Any) -> Any:
            is_eligible = isinstance(x, Tensor) and x.is_floating_point() and x.element_size() < 8
            return x.to(cast_inputs) if is_eligible else x

        def kernel(*args: Any, **kwargs: Any) -> Any:
            with autocast(device_type, enabled=False):
                return self(*map_leaves(cast, args), **kwargs)

        self.register_kernel(f"autocast{device_type}", kernel)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs, kernels = bound.args, bound.kwargs, self.kernels
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        device = next((x.device.type for x in tensors if not x.is_cpu), "cpu")
        if mode.autocast is not None and (kernel := kernels.get(f"autocast{device}")):
            return kernel(*args, **kwargs)
        is_tracked = any((mode.grad and x.requires_grad) or x._trace is not None for x in tensors)
        differentiable = kernels.get(f"autograd{device}") or kernels.get("autograd")
        if (opaque := kernels.get(device) or kernels.get(_OPAQUE)) is None:
            opaque = kernels.get(_TRANSPARENT) or differentiable
            differentiable = differentiable or (opaque if self._backward is None else None)
        if opaque is None:
            raise NotImplementedError(f"{self._qualname} has no kernel for {device}; it has {sorted(kernels)}")
        if is_tracked:
            return differentiable(*args, **kwargs) if differentiable else self._recorded(opaque, args, kwargs)
        with contextlib.nullcontext() if opaque is differentiable else using(grad=False):
            return opaque(*args, **kwargs)

    def _recorded(self, kernel: Callable, args: tuple, kwargs: dict) -> Any:
        """Run a kernel as a `Function`, which takes and gives flat tuples where an operator may have lists."""
        if any(isinstance(x, Tensor) and x.requires_grad for x in leaves(kwargs)):
            raise NotImplementedError(f"{self._qualname}: a keyword-only argument cannot have a gradient")
        # The forms alone, so that the tape holds no tensor that the context does not.
        inputs_form, outputs_form = map_leaves(lambda _: None, args), [None]

        def forward(ctx: Any, *flat: Any) -> tuple:
            inputs = refill(inputs_form, flat)
            output = kernel(*inputs, **kwargs)
            outputs_form[0] = map_leaves(lambda _: None, output)
            if self._setup_context is not None:
                extra = {"keyword_only_inputs": kwargs} if kwargs else {}
                ctx.needs_input_grad = refill(inputs_form, ctx.needs_input_grad)
                self._setup_context(ctx=ctx, inputs=inputs, output=output, **extra)
            return tuple(leaves(output))

        def backward(ctx: Any, *flat: Any) -> tuple:
            if self._backward is None:
                raise RuntimeError(f"{self._qualname} has no gradient: give it one with register_autograd")
            ctx.needs_input_grad, seeds = refill(inputs_form, ctx.needs_input_grad), refill(outputs_form[0], flat)
            found = self._backward(ctx, *seeds) if isinstance(seeds, tuple) else self._backward(ctx, seeds)
            found = found if isinstance(found, tuple) else (found,)
            if len(found) != len(inputs_form):
                raise ValueError(f"{self._qualname}: backward gave {len(found)} gradients, not {len(inputs_form)}")
            return tuple(leaves([form if g is None else g for g, form in zip(found, inputs_form, strict=True)]))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self.__name__, (Function,), methods)
        results = function.apply(*leaves(args))
        return refill(outputs_form[0], results)


def _find(op: str | Operator) -> Operator:
    if isinstance(op, Operator):
        return op
    if (name := op.removesuffix(".default")) not in _operators:
        raise RuntimeError(f"operator {name} does not exist")
    return _operators[name]


def _signature(schema: str) -> inspect.Signature:
    """The parameters of a schema such as "(Tensor(a!) x, int[] size=[1, 1], *, float scale=1.0) -> Tensor"."""
    listed = re.sub(r"(?<=Tensor)\([^)]*\)", "", schema).partition("->")[0].strip()[1:-1]
    parameters, kind = [], inspect.Parameter.POSITIONAL_OR_KEYWORD
    for part in filter(None, map(str.strip, re.split(r",(?![^\[]*\])", listed))):
        if part == "*":
            kind = inspect.Parameter.KEYWORD_ONLY  # type: ignore[assignment]
            continue
        declared, _, default = part.partition("=")
        value = ast.literal_eval(default.strip()) if default else inspect.Parameter.empty
        parameters.append(inspect.Parameter(declared.split()[-1], kind, default=value))
    return inspect.Signature(parameters)


def custom_op(
    name: str,
    fn: Callable | None = None,
    /,
    *,
    mutates_args: Iterable[str] | str,
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Any = None,
) -> Any:
    """Make `fn` the operator "namespace::name". The tape does not look into it. Without `fn`, this is a decorator.

    The tape sees every write for itself, so `mutates_args` is not read.
    """
    if fn is None:
        return functools.partial(custom_op, name, mutates_args=mutates_args, device_types=device_types, schema=schema)
    operator = Operator(name, inspect.signature(fn) if schema is None else _signature(schema))
    operator.register_kernel(device_types, fn)
    operator.__doc__ = fn.__doc__
    return operator


def define(qualname: str, schema: str, *, lib: Any = None, tags: Any = ()) -> None:
    """Declare the operator "namespace::name" by a schema such as "(Tensor x, int n=1) -> Tensor"."""
    if qualname in _operators:
        raise RuntimeError(f"operator {qualname} is already defined")
    Operator(qualname, _signature(schema))


def impl(qualname: Any, types: DeviceTypes, func: Any = None, *, lib: Any = None) -> Any:
    """Give an operator a kernel for these devices or dispatch keys. Without `func`, this is a decorator."""
    if isinstance(qualname, Library):  # The older form: impl(library, name, key).
        return functools.partial(_registered, qualname, types, func or "")
    return _find(qualname).register_kernel(types, func)


def _registered(library: "Library", name: Any, key: str, kernel: Callable) -> Callable:
    library.impl(name, kernel, key)
    return kernel


def register_kernel(op: Any, device_types: DeviceTypes, func: Callable | None = None, /, *, lib: Any = None) -> Any:
    """`Operator.register_kernel`, for an operator or its name."""
    return _find(op).register_kernel(device_types, func)


def register_fake(op: Any, func: Callable | None = None, /, *, lib: Any = None, allow_override: bool = True) -> Any:
    """`Operator.register_fake`, for an operator or its name. Without `func`, this is a decorator."""
    return _find(op).register_kernel("meta", func)


impl_abstract = register_fake


def register_autograd(op: Any, backward: Callable, /, *, setup_context: Any = None, lib: Any = None) -> None:
    """`Operator.register_autograd`, for an operator or its name."""
    _find(op).register_autograd(backward, setup_context=setup_context)


def register_vmap(op: Any, func: Callable | None = None, /, *, lib: Any = None) -> Any:
    """`Operator.register_vmap`, for an operator or its name."""
    return _find(op).register_vmap(func)


def register_autocast(op: Any, device_type: str, cast_inputs: Any, /, *, lib: Any = None) -> None:
    """`Operator.register_autocast`, for an operator or its name."""
    _find(op).register_autocast(device_type, cast_inputs)


class Library:
    """Defines operators in the namespace `ns`, and gives them kernels, by default for `dispatch_key`."""

    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        if kind not in ("DEF", "IMPL", "FRAGMENT"):
            raise ValueError(f"Library: kind is 'DEF', 'IMPL' or 'FRAGMENT', not {kind!r}")
        self.ns, self.kind, self.dispatch_key = ns, kind, dispatch_key

    def define(self, schema: str, alias_analysis: str = "", *, tags: Any = ()) -> str:
        """Declare an operator by a schema such as "double(Tensor x) -> Tensor", and return its name."""
        name, parenthesis, rest = schema.partition("(")
        name = name.strip().removeprefix(f"{self.ns}::")
        define(f"{self.ns}::{name}", parenthesis + rest)
        return name

    def impl(self, op_name: Any, fn: Callable, dispatch_key: str = "", *, allow_override: bool = False) -> None:
        """Give an operator a kernel for a key such as "CPU", "Meta", "Autograd" or "CompositeImplicitAutograd"."""
        if self.ns == "aten":
            raise NotImplementedError("the kernels of built-in ops cannot be replaced: use a TorchFunctionMode")
        is_bare = isinstance(op_name, str) and "::" not in op_name
        _find(f"{self.ns}::{op_name}" if is_bare else op_name).register_kernel(dispatch_key or self.dispatch_key, fn)


class _BuiltIn(functools.partial):
    """One of `ops.aten`. Its function takes the arguments of every overload."""

    def __getattr__(self, overload: str) -> Any:
        if overload.startswith("_"):
            raise AttributeError(overload)
        return self


class _Namespace:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self._name == "aten" and callable(function := getattr(built_in, name, None) or getattr(Tensor, name, None)):
            return _BuiltIn(function)
        qualname = f"{self._name}::{name}"
        overloads = (operator for key, operator in _operators.items() if key.startswith(f"{qualname}."))
        if (found := _operators.get(qualname) or next(overloads, None)) is None:
            return self._lacking(name)
        return found

    def _lacking(self, name: str) -> Any:
        raise AttributeError(f"the namespace {self._name!r} has no operator {name!r}")


class _Namespaces:
    """Every operator, as `ops.NAMESPACE.name`. `ops.aten` holds the built-in functions and methods."""

    def __getattr__(self, name: str) -> _Namespace:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Namespace(name)

    def load_library(self, path: Any) -> None:
        """Define the substitutes of a compiled library's operators. The file, which needs PyTorch, is never loaded."""
        if (package := next((part for part in PurePath(path).parts[-3:-1] if part in substitutes), None)) is None:
            raise OSError(
                f"{path} is compiled for PyTorch, and cannot be loaded: define its ops with custom_op, or install its "
                "package without such files, if that also runs as plain Python"
            )
        importlib.import_module(substitutes[package])


ops = _Namespaces()

"""The base class of layers and models."""

import copy
import functools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import autodiff as ad
from autodiff import Tensor, devices, dtypes
from autodiff.autograd import RemovableHandle
from nn import state
from nn.hooks import Hooks
from nn.members import Holder, Members, distinct, places
from nn.parameter import Buffer, Parameter, arranged


def _no_forward(module: "Module", *args: Any, **kwargs: Any) -> Any:
    """What calling the module computes. Subclasses define it."""
    raise NotImplementedError(f"{type(module).__name__} defines no forward method")


class Module(Holder):
    """Subclass it, assign layers and parameters as attributes, and define `forward`.

    Modules and parameters in plain lists, tuples and dicts count as well.
    """

    training = True
    _hooks: Hooks | None = None

    forward: Callable[..., Any] = _no_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._hooks is None:
            return self.forward(*args, **kwargs)
        return self._hooks.call(self, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | Module | None):
            raise TypeError(
                f"{name} is a parameter, and a plain {type(value).__name__} in its place would not be trained: "
                f"assign nn.Parameter(...), or write into it with {name}.data.copy_(...)"
            )
        if isinstance(value, Buffer):
            self._buffer_names = self._buffer_names | {name: value.persistent}
        elif name in self._buffer_names and isinstance(value, Parameter | Module):
            delattr(self, name)
        elif name in self._buffer_names and not isinstance(value, Tensor | None):
            raise TypeError(f"{name} is a buffer: it holds a tensor or None, not a {type(value).__name__}")
        if isinstance(value, Module | Parameter) and "." in name:
            raise AttributeError(f"{name!r} is a path, not an attribute: assign to the module or list that holds it")
        if isinstance(value, Module) and not isinstance(vars(self).get(name), Module):
            vars(self).pop(name, None)  # a placeholder such as None does not fix a child's position
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name in self._buffer_names:
            self._buffer_names = {other: saved for other, saved in self._buffer_names.items() if other != name}

    def __getstate__(self) -> dict[str, Any]:
        # A weight that a hook computes before each call can be copied without its history.
        hooks = [hook for hook, _ in self._hooks.before.values()] if self._hooks else []
        names = [hook.computes for hook in hooks if hasattr(hook, "computes")]
        return vars(self) | {name: vars(self)[name].detach() for name in names}

    def _register(self, name: str, value: Any, kind: Any) -> None:
        if not isinstance(value, kind | None):
            raise TypeError(f"{name} must be a {kind.__name__} or None, not a {type(value).__name__}")
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise KeyError(f"{name!r} cannot name a member: it must be a string with no dot, and no method's name")
        setattr(self, name, value)

    def add_module(self, name: str, module: "Module | None") -> None:
        """Hold `module` under `name`."""
        self._register(name, module, Module)

    register_module = add_module

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Hold `param` under `name`."""
        self._register(name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Hold state that is not trained, such as running statistics; `state_dict` has it if `persistent`."""
        self._register(name, tensor, Tensor)
        self._buffer_names = self._buffer_names | {name: persistent}

    def named_modules(
        self, memo: None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """This module and all those under it, with their dotted names."""
        found = places(self, prefix and f"{prefix}.")
        return distinct(((place.prefix[:-1], place.module) for place in found), remove_duplicate)

    def modules(self) -> Iterator[Any]:
        """This module and all those under it, each once."""
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Any]]:
        """The modules directly under this one, with their names."""
        return distinct(places(self)[0].children.items())

    def children(self) -> Iterator[Any]:
        """The modules directly under this one."""
        return (module for _, module in self.named_children())

    @property
    def _modules(self) -> Members:
        return Members(self, "children", self.add_module)

    @property
    def _parameters(self) -> Members:
        return Members(self, "parameters", self.register_parameter)

    @property
    def _buffers(self) -> Members:
        return Members(
            self, "buffers", lambda name, tensor: self.register_buffer(name, tensor, self._buffer_names.get(name, True))
        )

    def _named(self, kind: str, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
        found = places(self, prefix and f"{prefix}.")[: None if recurse else 1]
        pairs = ((place.prefix + name, member) for place in found for name, member in getattr(place, kind).items())
        return distinct(pairs, remove_duplicate)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, with their dotted names."""
        return self._named("parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, each once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers, with their dotted names."""
        return self._named("buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, each once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _find(self, named: Callable, target: str) -> Any:
        members = dict(named(remove_duplicate=False))
        if target not in members:
            raise AttributeError(f"{type(self).__name__} has no {target!r} among its {named.__name__[6:]}")
        return members[target]

    def get_submodule(self, target: str) -> Any:
        """The module with a dotted name."""
        return self._find(self.named_modules, target)

    def set_submodule(self, target: str, module: "Module") -> None:
        """Put `module` under a dotted name."""
        parent, _, name = target.rpartition(".")
        self.get_submodule(parent).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter with a dotted name."""
        return self._find(self.named_parameters, target)

    def get_buffer(self, target: str) -> Tensor:
        """The buffer with a dotted name."""
        return self._find(self.named_buffers, target)

    def _descend(self, action: Callable[["Module"], Any]) -> None:
        """Call a method that recurses on each child, so that overrides of it run, but never on an ancestor."""
        vars(self)["_descending"] = True
        try:
            for child in self.children():
                if "_descending" not in vars(child):
                    action(child)
        finally:
            vars(self).pop("_descending", None)

    def apply(self, fn: Callable[[Any], Any]) -> Self:
        """Call `fn` on every module under this one, children first, and then on this one."""
        self._descend(lambda child: child.apply(fn))
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Switch dropout, batch statistics and the like to training (or, if `mode` is false, to evaluation)."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, got {mode!r}")
        self.training = mode
        self._descend(lambda child: child.train(mode))
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget every parameter's gradient."""
        for parameter in self.parameters():
            parameter.grad = None if set_to_none or parameter.grad is None else ad.zeros_like(parameter)

    def to(self, *args: Any, non_blocking: bool = False, **kwargs: Any) -> Self:
        """Move parameters, gradients and buffers in place, and cast the floats. It takes what `Tensor.to` does."""
        dtype, device = devices.parse_to(args, **kwargs)
        if dtype is not None and not dtypes.is_inexact(dtype):
            raise TypeError(f"a module can be cast to float and complex dtypes only, not {dtype}")
        for tensor in (*self.parameters(), *self.buffers()):
            wanted = dtype if dtypes.is_inexact(tensor.dtype) else None
            if wanted is not None and tensor.dtype.kind == "c":  # it stays complex, at the new precision
                wanted = dtypes.promote_types(wanted, ad.complex64)
            if (values := (old := tensor.data).to(device, wanted)) is not old:
                gradient = None if tensor.grad is None else tensor.grad.detach().to(values)
                tensor.data = arranged(values) if isinstance(tensor, Parameter) else values
                tensor.grad = gradient
        return self

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """Read-only copies of the parameters and persistent buffers, by dotted name; with `keep_vars`, themselves."""
        members = state.saved_members(self, prefix)
        return (members if keep_vars else state.frozen_copies(members)) | state.extra_states(self, prefix)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> state.IncompatibleKeys:
        """Copy values in. A wrong shape or, if `strict`, a missing or unknown key raises, and nothing changes.

        With `assign`, the members also take the dtypes of the values.
        """
        pairs, keys = state.checked(self, state_dict, strict)
        for key, holder in state.extra_holders(self).items():
            if key in state_dict:
                holder.set_extra_state(copy.deepcopy(state_dict[key]))
        with ad.no_grad():
            for member, value in pairs:
                if assign:
                    member.data, member.grad = value, None
                else:
                    member.copy_(value)
        return keys

    def _add_hook(self, kind: str, hook: Callable, prepend: bool, with_kwargs: bool) -> RemovableHandle:
        self._hooks = self._hooks or Hooks()
        hooks = getattr(self._hooks, kind)
        earlier = list(hooks) if prepend else []
        handle = RemovableHandle(hooks, (hook, with_kwargs))
        for key in earlier:
            hooks[key] = hooks.pop(key)
        return handle

    def register_forward_pre_hook(
        self, hook: Callable, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`; what it returns replaces the arguments."""
        return self._add_hook("before", hook, prepend, with_kwargs)

    def register_forward_hook(
        self, hook: Callable, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`; what it returns replaces the output."""
        return self._add_hook("after", hook, prepend, with_kwargs)

    def register_full_backward_hook(self, hook: Callable, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, input_gradients, output_gradients)` in backward; what it returns replaces the first."""
        return self._add_hook("backward", hook, prepend, False)

    def extra_repr(self) -> str:
        """The settings that `repr` shows. By default: the constructor's arguments that are kept as attributes."""
        code = getattr(type(self).__init__, "__code__", None)
        names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
        settings = {name: vars(self)[name] for name in names if name in vars(self)}
        if "bias" in settings and isinstance(settings["bias"], Parameter | None):
            settings["bias"] = settings["bias"] is not None
        return ", ".join(f"{name}={value!r}" for name, value in settings.items() if _is_setting(value))

    def __repr__(self) -> str:
        lines = [self.extra_repr()] if self.extra_repr() else []
        shown: dict[int, str] = {}
        self._descend(lambda child: shown.setdefault(id(child), repr(child)))
        lines += [f"({name}): {shown[id(child)]}" for name, child in self._modules.items() if id(child) in shown]
        body = "\n" + textwrap.indent("\n".join(lines), "  ") + "\n" if shown else "".join(lines)
        return f"{type(self).__name__}({body})"

    cpu = functools.partialmethod(to, "cpu")
    cuda = functools.partialmethod(to, "cuda")
    double = functools.partialmethod(to, ad.float64)
    half = functools.partialmethod(to, ad.float16)
    float = functools.partialmethod(to, ad.float32)
    type = functools.partialmethod(to)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return len(value) < 9 and all(map(_is_setting, value))
    return isinstance(value, Real | str)

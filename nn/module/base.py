"""The base class of layers and models."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, Self, TypeVar

import autodiff as ad
from autodiff import Tensor, devices, dtypes, marks
from autodiff.autograd import RemovableHandle
from autodiff.conventions import pytorch

from ..parameter import Buffer, Parameter, arranged, is_lazy
from . import hooks, state, tables, text
from .hooks import add_hook, hooks_of, registered
from .members import (
    Holder,
    Members,
    UnsavedBuffers,
    View,
    distinct,
    for_each_child,
    mark_buffer,
    named_modules,
    named_tensors,
    place_of,
    places,
)

# Not `typing`'s, which jedi also takes as true: it cannot read `_Layer`, but does follow the real call into `forward`.
TYPE_CHECKING = False
_VIEWS = {*tables.TABLES, "_non_persistent_buffers_set"}
_Output = TypeVar("_Output", covariant=True)


class _Layer(Protocol[_Output]):
    @property
    def forward(self) -> Callable[..., _Output]: ...


def _no_forward(module: "Module", *args: Any, **kwargs: Any) -> Any:
    """What calling the module computes. Subclasses define it."""
    raise NotImplementedError(f"{type(module).__name__} defines no forward method")


class Module(Holder):
    """Subclass it, assign layers and parameters as attributes, and define `forward`.

    Modules and parameters in plain lists, tuples and dicts count as well. docs/modules.md lists the methods that a
    subclass may override.
    """

    training = True
    call_super_init = False
    _version = 1
    _compiled_call_impl: Callable | None = None
    T_destination = TypeVar("T_destination", bound=dict[str, Any])

    _parameters = View(Members, "parameters")
    _buffers = View(Members, "buffers")
    _modules = View(Members, "children")
    _non_persistent_buffers_set = View(UnsavedBuffers)

    forward: Callable[..., Any] = _no_forward

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The next class's `__init__` is called only if the class sets `call_super_init`."""
        if pytorch.member_tables:
            tables.start(self)
        if self.call_super_init:
            super().__init__(*args, **kwargs)
        elif args or kwargs:
            raise TypeError(f"{type(self).__name__}: Module.__init__ takes no arguments, unless call_super_init is set")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Only a class that overrides `_call_impl` pays for the extra call.
        if cls._call_impl is not Module._call_impl and cls.__call__ is Module.__call__:
            cls.__call__ = lambda self, *args, **kwargs: self._call_impl(*args, **kwargs)  # type: ignore[method-assign]

    @marks.module_call
    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        if not self._may_have_hooks:
            return self.forward(*args, **kwargs)
        return (self._compiled_call_impl or hooks.call_with_hooks)(self, *args, **kwargs)

    if TYPE_CHECKING:

        def __call__(self: _Layer[_Output], *args: Any, **kwargs: Any) -> _Output: ...
        def __getattr__(self, name: str) -> Any: ...

    else:
        __call__ = _call_impl

    def __setattr__(self, name: str, value: Any) -> None:
        if name in hooks.CALL_HOOKS:
            hooks.expect_hooks(self)
        if "_modules" in self.__dict__:
            if not tables.assign(self, name, value):
                super().__setattr__(name, value)
        elif "." in name and isinstance(value, Module | Parameter):
            raise AttributeError(f"{name!r} is a path, not an attribute: assign to the module or list that holds it")
        elif isinstance(value, Module):
            self._set_member(name, registered("_modules", self, name, value))
        elif name in _VIEWS:
            _refill(getattr(self, name), value)
        elif not isinstance(value, Tensor) or hasattr(type(self), name):
            self._set_member(name, value)
        elif isinstance(value, Parameter):
            self.register_parameter(name, value)
        elif isinstance(value, Buffer):
            self.register_buffer(name, value, value.persistent)
        elif name in self._buffer_names:
            self.register_buffer(name, value, self._buffer_names[name])
        else:
            self._set_member(name, value)

    def _set_member(self, name: str, value: Any) -> None:
        """Where every assignment and registration ends, if members are attributes."""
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
        if isinstance(value, Module) and not isinstance(vars(self).get(name), Module):
            vars(self).pop(name, None)  # a placeholder such as None does not fix a child's position
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if "_modules" not in vars(self) or not tables.remove(self, name):
            super().__delattr__(name)
        if name in self._buffer_names:
            self._buffer_names = {other: saved for other, saved in self._buffer_names.items() if other != name}

    def __dir__(self) -> list[str]:
        names = [*super().__dir__(), *(name for table in tables.TABLES for name in vars(self).get(table, ()))]
        return [name for name in names if not name[:1].isdigit()]

    def __getstate__(self) -> dict[str, Any]:
        # A weight that a hook computes before each call can be copied without its history.
        names = [hook.computes for hook in hooks_of(self, "_forward_pre_hooks") if hasattr(hook, "computes")]
        state = vars(self) | {name: vars(self)[name].detach() for name in names}
        state.pop("_compiled_call_impl", None)
        if "_modules" in state:  # PyTorch cannot call a module that was unpickled without these
            state = {"_forward_hooks": OrderedDict(), "_backward_hooks": OrderedDict()} | state
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(tables.as_attributes(state) if "_modules" in state and not pytorch.member_tables else state)
        if isinstance(state.get("_hooks"), hooks.Hooks):
            vars(self).pop("_hooks").move_to(self)
        hooks.forget_empty_tables(self)

    def _register_member(self, table: str, name: str, value: Any, kind: Any) -> None:
        if not isinstance(value, kind | None):
            raise TypeError(f"{name} must be a {kind.__name__} or None, not a {type(value).__name__}")
        has_tables = "_modules" in vars(self)
        if not isinstance(name, str) or not name or "." in name or _is_taken(self, name, table if has_tables else None):
            raise KeyError(f"{name!r} cannot name a member: it must be a string with no dot, and no method's name")
        if has_tables:
            tables.put(self, table, name, registered(table, self, name, value))
        else:
            self._set_member(name, registered(table, self, name, value))

    def add_module(self, name: str, module: "Module | None") -> None:
        """Hold `module` under `name`."""
        self._register_member("_modules", name, module, Module)

    def register_module(self, name: str, module: "Module | None") -> None:
        """`add_module`."""
        self.add_module(name, module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Hold `param` under `name`."""
        self._register_member("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Hold state that is not trained, such as running statistics; `state_dict` has it if `persistent`."""
        self._register_member("_buffers", name, tensor, Tensor)
        if "_modules" not in vars(self):
            mark_buffer(self, name, persistent)
        elif persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    named_modules = named_modules

    def modules(self, remove_duplicate: bool = True) -> Iterator["Module"]:
        """This module and all those under it, each once."""
        named = self.named_modules() if remove_duplicate else self.named_modules(remove_duplicate=False)
        return (module for _, module in named)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """The modules directly under this one, with their names."""
        if "_modules" in vars(self):
            return distinct(pair for pair in self._modules.items() if pair[1] is not None)
        return distinct(place_of(self).children.items())

    def children(self) -> Iterator["Module"]:
        """The modules directly under this one."""
        return (module for _, module in self.named_children())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, with their dotted names."""
        return named_tensors(self, "parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, each once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers, with their dotted names."""
        return named_tensors(self, "buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, each once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _named_members(
        self, get_members_fn: Callable, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """Like `named_parameters`, for the (name, member) pairs that a function gives of each module."""
        return tables.named_members(self, get_members_fn, prefix, recurse, remove_duplicate)

    def get_submodule(self, target: str) -> "Module":
        """The module with a dotted name."""
        return _find(self, "modules", target)

    def set_submodule(self, target: str, module: "Module", strict: bool = False) -> None:
        """Put `module` under a dotted name, which with `strict` must be that of a module already."""
        if strict:
            self.get_submodule(target)
        parent, _, name = target.rpartition(".")
        self.get_submodule(parent).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter with a dotted name."""
        return _find(self, "parameters", target)

    def get_buffer(self, target: str) -> Tensor:
        """The buffer with a dotted name."""
        return _find(self, "buffers", target)

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Call `fn` on every module under this one, children first, and then on this one."""
        for_each_child(self, lambda child: child.apply(fn))
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Switch dropout, batch statistics and the like to training (or, if `mode` is false, to evaluation)."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, got {mode!r}")
        self.training = mode
        for_each_child(self, lambda child: child.train(mode))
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
        """Drop every parameter's gradient, or fill it with zeros where it lies."""
        ad.optim.optimizer.clear_gradients(self.parameters(), set_to_none)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Pass each tensor through `fn`. Parameters and gradients stay the same objects; buffers are replaced."""
        if recurse:
            for_each_child(self, lambda child: child._apply(fn))
        place = place_of(self)
        for parameter in place.parameters.values():
            _convert_in_place(parameter, fn)
        for name, buffer in place.buffers.items():
            if (buffer.requires_grad and buffer.is_leaf) or is_lazy(buffer):  # an optimizer may hold the first
                _convert_in_place(buffer, fn)
            else:
                vars(self).get("_buffers", vars(self))[name] = fn(buffer)
        return self

    def to_empty(self, *, device: devices.Device, recurse: bool = True) -> Self:
        """Give the parameters and buffers new memory on `device`, with no values: as after building on "meta"."""
        return self._apply(lambda tensor: ad.empty_like(tensor, device=device), recurse=recurse)

    def share_memory(self) -> Self:
        """Move the parameters and buffers to memory that processes share."""
        return self._apply(lambda tensor: tensor.share_memory_())

    def compile(self, **options: Any) -> None:
        """From now on, run this module's calls through `ad.compile` with these options."""
        vars(self)["_compiled_call_impl"] = ad.compile(hooks.call_with_hooks, **options)
        hooks.expect_hooks(self)

    def to(self, *args: Any, non_blocking: bool = False, **kwargs: Any) -> Self:
        """Move parameters, gradients and buffers, and cast the floats. It takes what `Tensor.to` does."""
        dtype, device = devices.parse_to(args, **kwargs)
        if dtype is not None and dtype not in dtypes.INEXACT:
            raise TypeError(f"a module can be cast to float and complex dtypes only, not {dtype}")

        def convert(tensor: Tensor) -> Tensor:
            wanted = dtype if tensor.dtype in dtypes.INEXACT else None
            if wanted is not None and tensor.dtype in dtypes.COMPLEX:  # it stays complex, at the new precision
                wanted = dtypes.promote_types(wanted, ad.complex64)
            return tensor.to(device, wanted)

        # A buffer that several modules hold is converted once, and so stays shared, which it does not in PyTorch.
        found = [] if "_modules" in vars(self) else places(self)
        buffers = {buffer for place in found for buffer in place.buffers.values()}
        convert_once = functools.cache(convert)
        self._apply(lambda x: convert_once(x) if x in buffers and not x.requires_grad else convert(x))
        return self

    def _cast_floats(self, dtype: dtypes.DType) -> Self:
        if "_modules" not in vars(self):
            return Module.to(self, dtype)
        # PyTorch leaves complex members as they are.
        return self._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def cuda(self, device: devices.Device = None) -> Self:
        """`to("cuda")`."""
        return Module.to(self, "cuda" if device is None else device)

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Read-only copies of the parameters and persistent buffers, by dotted name; with `keep_vars`, themselves.

        A parent passes its own dict as `destination`.
        """
        if destination is None:
            return state.saved(self, prefix, keep_vars)
        return state.save_into(self, destination, prefix, keep_vars)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> state.IncompatibleKeys:
        """Copy values in. A wrong shape or, if `strict`, a missing or unknown key raises, and nothing changes.

        With `assign`, the members also take the dtypes of the values.
        """
        return state.load(self, state_dict, strict, assign)

    get_extra_state = set_extra_state = state.no_extra_state
    _save_to_state_dict = state.save_own
    _load_from_state_dict = state.load_own

    def register_state_dict_pre_hook(self, hook: Callable) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before this module's state is gathered."""
        return add_hook(self, "_state_dict_pre_hooks", hook)

    def register_state_dict_post_hook(self, hook: Callable) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)` once it is gathered, to change it in place."""
        return add_hook(self, "_state_dict_hooks", hooks.EditsInPlace(hook))

    def _register_state_dict_hook(self, hook: Callable) -> RemovableHandle:
        return add_hook(self, "_state_dict_hooks", hook)

    def register_load_state_dict_pre_hook(self, hook: Callable) -> RemovableHandle:
        """Call `hook` before this module is loaded, with the module and the arguments of `_load_from_state_dict`."""
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(self, hook: Callable, with_module: bool = False) -> RemovableHandle:
        return add_hook(self, "_load_state_dict_pre_hooks", hooks.TakesModule(hook) if with_module else hook)

    def register_load_state_dict_post_hook(self, hook: Callable) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` once this module and its children are loaded, to edit the keys."""
        return add_hook(self, "_load_state_dict_post_hooks", hook)

    def register_forward_pre_hook(
        self, hook: Callable, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`; what it returns replaces the arguments."""
        return add_hook(self, "_forward_pre_hooks", hook, prepend, with_kwargs=with_kwargs)

    def register_forward_hook(
        self, hook: Callable, *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`; what it returns replaces the output.

        With `always_call` it also runs after an error, when the output may be None.
        """
        return add_hook(self, "_forward_hooks", hook, prepend, with_kwargs=with_kwargs, always_called=always_call)

    def register_full_backward_pre_hook(self, hook: Callable, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, output_gradients)` in backward; what it returns replaces them."""
        return add_hook(self, "_backward_pre_hooks", hook, prepend)

    def register_full_backward_hook(self, hook: Callable, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, input_gradients, output_gradients)` in backward; what it returns replaces the first."""
        return add_hook(self, "_backward_hooks", hook, prepend)

    def register_backward_hook(self, hook: Callable) -> RemovableHandle:
        """`register_full_backward_hook`, under its older name."""
        return self.register_full_backward_hook(hook)

    extra_repr = text.extra_repr

    def _get_name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return text.described(self)

    cpu = functools.partialmethod(to, "cpu")
    double = functools.partialmethod(_cast_floats, ad.float64)
    bfloat16 = functools.partialmethod(_cast_floats, ad.bfloat16)
    half = functools.partialmethod(_cast_floats, ad.float16)
    float = functools.partialmethod(_cast_floats, ad.float32)

    def type(self, dst_type: Any) -> Self:
        """`to(dst_type)`. Under the alias it casts integer buffers too."""
        return self._apply(lambda x: x.type(dst_type)) if pytorch.type_casts_all else Module.to(self, dst_type)


def _is_taken(module: Module, name: str, table: str | None) -> bool:
    """Whether the class has something under a name that would hide a new member. A property may be meant to."""
    if table is None or not hasattr(type(module), name):
        return hasattr(type(module), name)
    return name not in vars(module)[table] and hasattr(module, name)


def _refill(view: Any, contents: Any) -> None:
    """Assign to `_modules` or its kin, where they are views of attributes."""
    contents = dict(contents) if isinstance(view, Members) else set(contents)
    view.clear()
    if isinstance(view, Members):
        view.update(contents)
    else:
        view |= contents


def _find(module: Module, kind: str, target: str) -> Any:
    """A member by its path, even one that an override of `named_modules` or `named_parameters` leaves out."""
    # Attributes are the quick way, and also lead through wrappers that forward them.
    with contextlib.suppress(AttributeError):
        *path, name = target.split(".")
        holder = functools.reduce(getattr, path, module)
        member = getattr(holder, name) if target else module
        if (
            name in holder._buffers
            if kind == "buffers"
            else isinstance(member, Module if kind == "modules" else Parameter)
        ):
            return member
    found = places(module)
    if kind == "modules":
        members = {place.prefix[:-1]: place.module for place in found}
    else:
        members = {place.prefix + name: member for place in found for name, member in getattr(place, kind).items()}
    if target not in members:
        members = dict(getattr(module, f"named_{kind}")(remove_duplicate=False))
    if target not in members:
        raise AttributeError(f"{type(module).__name__} has no {target!r} among its {kind}")
    return members[target]


@ad.no_grad()
def _convert_in_place(leaf: Tensor, fn: Callable[[Tensor], Tensor]) -> None:
    gradient = leaf.grad
    if (values := fn(leaf)) is not leaf:
        leaf.data = arranged(values)
    if gradient is not None:
        if (values := fn(gradient)) is not gradient:
            gradient.detach_().data = values
        leaf.grad = gradient

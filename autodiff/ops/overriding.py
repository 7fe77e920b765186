"""`__torch_function__`: an argument's class, or a mode, takes over a call of a public function or method.

Public functions do not look for one until the first such object or mode is in use. Then each is *armed*: its code moves
to a plain copy, and is replaced by a check of the arguments that ends in that copy. The function remains the same
object, so names that were imported earlier, and tables of functions, still hold.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

from autodiff import marks
from autodiff.blocks import Block
from autodiff.core import Tensor
from autodiff.ops.effects import forbid_replay


class _State(threading.local):
    # Whether classes may take over calls, and whether anything may.
    subclasses = everything = True
    # The `TorchFunctionMode`s of this thread, innermost last.
    modes: tuple = ()


state = _State()


class changed(Block):
    """Set fields of `state` for the length of a block."""

    state: Any = state

    def __init__(self, **values: Any) -> None:
        self.values = values


without_subclasses, without_overrides = changed(subclasses=False), changed(subclasses=False, everything=False)
# Why the functions are armed: the open modes of all threads, and, for good, True once a class has been met.
open_modes: list = []
reasons: list = []
# The plain copy of each armed function.
plain_copies: dict[Callable, FunctionType] = {}
# The classes that are known to take over no call, and to hold nothing that might.
_ordinary: set[type] = {Tensor}
_namespaces: list[Mapping[str, Any]] = [vars(Tensor)]
_lock = threading.RLock()

# These make a plain tensor of any data, so only modes see them.
_CONSTRUCTORS = frozenset(["tensor", "as_tensor", "asarray", "from_dlpack"])
# These compute nothing, or else only call what is overridable.
_IGNORED = frozenset([
    "__array_function__", "__array_ufunc__", "__init__", "__iter__", "__reduce__", "as_subclass", "from_numpy",
    "get_rng_state", "initial_seed", "is_tensor", "is_storage", "manual_seed", "seed", "set_printoptions",
    "set_rng_state", "typename", "handle_torch_function", "has_torch_function", "has_torch_function_unary",
    "has_torch_function_variadic", "__copy__",
])  # fmt: skip
# The properties that make a tensor. The others, such as `shape`, are too hot to check.
_PROPERTIES = "T", "H", "mT", "mH", "real", "imag", "data"
_CHECK = """\
def enclosing():
    {cells} = None
    def overridable(*args, _override, **kwargs):
        nonlocal {cells}
        plain, ordinary, open_modes, dispatch, sequences, type, map = _override
        for x in (*args, *kwargs.values()) if kwargs else args:
            if type(x) not in ordinary and not (type(x) in sequences and ordinary.issuperset(map(type, x))):
                return dispatch(args, kwargs)
        if open_modes:
            return dispatch(args, kwargs)
        return plain(*args, **kwargs) if kwargs else plain(*args)
    return overridable
"""


def disabled(func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
    """As a class's `__torch_function__`, this leaves its objects to be treated as plain tensors."""
    with without_subclasses:
        return func(*args, **kwargs or {})


def overrides(cls: type) -> bool:
    """Whether objects of this class take over calls."""
    return cls is not Tensor and getattr(cls, "__torch_function__", disabled) not in (disabled, None)


def overriders(values: Iterable, found: list | None = None) -> list:
    """One object of each class that overrides, among values and their lists: from the left, but subclasses first."""
    found = [] if found is None else found
    for x in values:
        if (cls := type(x)) in _ordinary:
            continue
        if not (cls is tuple or cls is list) and overrides(cls):
            if cls not in map(type, found):
                found.insert(next((i for i, y in enumerate(found) if issubclass(cls, type(y))), len(found)), x)
        elif isinstance(x, tuple | list):
            if not _ordinary.issuperset(map(type, x)):
                overriders(x, found)
        else:
            _ordinary.add(cls)
    return found


def is_foreign(taker: object) -> bool:
    """Whether an object that overrides is of a user's class. The library's own tell a recording what they read."""
    return not marks.is_library(marks.namespace_of(type(taker)))


def hand_over(func: Callable, takers: Sequence, args: tuple, kwargs: dict) -> Any:
    """Offer a call to the innermost mode, and then to each of the `takers`, until one does not decline."""
    name = getattr(func, "__name__", func)
    if state.modes or any(map(is_foreign, takers)):
        forbid_replay(f"a __torch_function__ takes over {name}")
    types = tuple(map(type, takers))
    if modes := state.modes:
        with changed(modes=modes[:-1]):
            if (result := modes[-1].__torch_function__(func, types, args, kwargs)) is not NotImplemented:
                return result
    for taker in takers:
        if (result := taker.__torch_function__(func, types, args, kwargs)) is not NotImplemented:
            return result
    if str(name).startswith("__") and name not in ("__getitem__", "__setitem__", "__get__") and len(args) == 2:
        return NotImplemented  # so that Python asks the other operand
    raise TypeError(f"no implementation found for {name!r} on types that implement __torch_function__: {list(types)}")


def _dispatch(func: Callable, plain: Callable, args: tuple, kwargs: dict) -> Any:
    is_constructor = plain.__name__ in _CONSTRUCTORS
    takers = overriders((*args, *kwargs.values())) if state.subclasses and not is_constructor else []
    if (takers or state.modes) and state.everything:
        return hand_over(func, takers, args, kwargs)
    return disabled(plain, (), args, kwargs) if is_constructor else plain(*args, **kwargs)


@functools.cache
def _check_code(cells: int) -> CodeType:
    """A function's code can be replaced only by code that closes over as many variables."""
    names = [f"cell{i}" for i in range(cells)]
    source = _CHECK.replace("{cells} =", " = ".join([*names, "_"]) + " =")
    source = source.replace("nonlocal {cells}", f"nonlocal {', '.join(names)}" if cells else "pass")
    line = next(i for i, text in enumerate(inspect.getsourcelines(sys.modules[__name__])[0]) if "_CHECK" in text)
    namespace: dict[str, Any] = {}
    exec(compile("\n" * (line + 1) + source, __file__, "exec"), namespace)
    return namespace["enclosing"]().__code__


def _arm(function: FunctionType, shown_as: Callable) -> None:
    code = function.__code__
    plain = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    plain.__kwdefaults__, plain_copies[function] = function.__kwdefaults__, plain
    vars(function).setdefault("__wrapped__", plain)  # for its signature
    # The check runs among the function's own globals, which may hide built-ins.
    override = plain, _ordinary, open_modes, functools.partial(_dispatch, shown_as, plain), (tuple, list), type, map
    # Another thread may call it at any moment, so the old code keeps its defaults.
    function.__kwdefaults__ = {**(plain.__kwdefaults__ or {}), "_override": override}
    function.__code__ = _check_code(len(code.co_freevars))


def public_functions() -> dict[FunctionType, str]:
    """Every function and method that can be taken over, with its name."""
    return {
        value: name
        for namespace in _namespaces
        for name, value in list(namespace.items())
        if name in namespace.get("__all__", namespace)
        if type(value) is FunctionType and (name[0] != "_" or name.endswith("__")) and name not in _IGNORED
        if not inspect.isgeneratorfunction(value) and marks.is_library(value.__globals__) and name != "__getattr__"
    }


def _arm_all() -> None:
    for function, name in public_functions().items():
        if function not in plain_copies:
            function.__name__ = name if function.__name__ == "<lambda>" else function.__name__
            _arm(function, function)
    for name in _PROPERTIES:
        attribute = vars(Tensor).get(name)
        if attribute is not None and not getattr(attribute.fget, "is_getter", False):
            # It gets a getter of its own, since that of `data` is `detach`, which classes may treat otherwise.
            def getter(tensor: Tensor, get: Any = attribute.fget) -> Any:
                return get(tensor)

            vars(getter)["is_getter"] = True
            attribute.__init__(getter, attribute.fset, None, attribute.__doc__)
        if attribute is not None and attribute.fget not in plain_copies:
            _arm(attribute.fget, attribute.__get__)


def arm(reason: object = True) -> None:
    """Make the public functions look for overrides, for good or until `disarm(reason)`."""
    with _lock:
        if reason is not True or True not in reasons:
            reasons.append(reason)
            _arm_all()


def disarm(reason: object) -> None:
    """Take back one `arm`. With the last, the functions have their own code again."""
    with _lock:
        reasons.remove(reason)
        while plain_copies and not reasons:
            function, plain = plain_copies.popitem()
            function.__code__, function.__kwdefaults__ = plain.__code__, plain.__kwdefaults__
            if vars(function)["__wrapped__"] is plain:
                del vars(function)["__wrapped__"]


def overridable(namespace: Mapping[str, Any]) -> None:
    """Let classes and modes take over the public functions of the module with these globals."""
    with _lock:
        _namespaces.append(namespace)
        if reasons:
            _arm_all()


def has_missed_override(function: Callable, args: Sequence, kwargs: Mapping) -> bool:
    """After an error in `function`: whether to call it again, as an argument is the first of a class that overrides.

    Such a class that is no subclass of Tensor gives no earlier sign of itself.
    """
    if not (state.subclasses and overriders((*args, *kwargs.values()))) or function in plain_copies:
        return False
    frame: Any = sys._getframe(1).f_back
    while frame is not None and marks.trust_in(frame.f_globals.get("__file__")):
        if "has_missed_override" in frame.f_code.co_names:
            return False  # the function further out is the one to hand over
        frame = frame.f_back
    arm()
    return function in plain_copies

"""Running a function in parts: its stretches, and the modules and functions that its other statements call."""

import dis
import functools
import types
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from autodiff import marks
from autodiff.compiler.parts.source import function_like, tree_of
from autodiff.compiler.parts.stretches import HOOK, Cut
from autodiff.compiler.purity import is_trusted

# A function that is defined anew at each call would be recorded anew. Past this many of one code, none is compiled.
_MOST_TWINS = 16
# The lines that stand in the way, for each function from the compiled one down to the obstacle.
Trail = dict[types.CodeType, set[int]]


def as_function(callee: Any) -> tuple[Any, tuple]:
    """The Python function that a call of a function, a method or a module runs, or None; and what it is bound to."""
    function, bound = callee, tuple[Any, ...]()
    if isinstance(callee, types.MethodType):
        function, bound = callee.__func__, (callee.__self__,)
    elif _is_module(callee):
        found = (vars(base)["__call__"] for base in type(callee).__mro__ if "__call__" in vars(base))
        function, bound = next(found, None), (callee,)
    return (function, bound) if isinstance(function, types.FunctionType) else (None, ())


def trail_to(function: types.FunctionType, where: str, argument: str | None) -> Trail:
    """The lines of a function that read one of its arguments; or else the line `where`, if that is its own."""
    code, (file, _, line) = function.__code__, where.rpartition(":")
    lines = {
        step.positions.lineno
        for step in dis.get_instructions(code)
        if step.positions
        and step.positions.lineno
        and (
            ("LOAD" in step.opname and argument in _variables(step)) if argument else str(step.positions.lineno) == line
        )
    }
    return {code: lines} if lines and (argument or file == code.co_filename) else {}


def _variables(step: dis.Instruction) -> tuple:
    is_variable = step.opcode in dis.haslocal or step.opcode in dis.hasfree
    return () if not is_variable else step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _is_module(value: object) -> bool:
    return hasattr(type(value), "named_parameters")


def _is_users(function: types.FunctionType) -> bool:
    namespace = function.__globals__
    is_ours = marks.is_library(namespace) or is_trusted(namespace)
    return not (is_ours or marks.is_standard_library(function.__code__.co_filename))


def _is_one_layer(module: Any) -> bool:
    return marks.is_library(marks.namespace_of(type(module))) and next(iter(module.children()), None) is None


class Parts:
    """Gives what `function` gives. `compile_part` makes a compiled function of each of its parts."""

    def __init__(self, function: types.FunctionType, trail: Trail, compile_part: Callable[[Callable], Any]) -> None:
        self.function, self._compile = function, compile_part
        self._code = code = function.__code__
        # A function that calls itself is cut only once.
        self._trail = {other: lines for other, lines in trail.items() if other is not code}
        # By function, and by the id of the module that is its first argument. None until its second call.
        self._called: dict[tuple[Any, int], Any] = {}
        self._twins: Counter[types.CodeType] = Counter()
        self._functions: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()
        self._stretches: dict[str, Any] = {}
        self._run: Any = None
        if (tree := tree_of(function)) is not None:
            cut = Cut(tree, trail[code], code.co_varnames + code.co_cellvars, stretches=_is_users(function))
            self._stretches = {
                name: compile_part(function_like(function, part)) for name, part in cut.stretches.items()
            }
            hook = weakref.WeakMethod(self._part)
            self._run = function_like(function, tree, **self._stretches, **{HOOK: lambda callee: hook()(callee)})  # type: ignore[misc]

    def __bool__(self) -> bool:
        """Whether the function could be cut."""
        return self._run is not None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, run = self.function, self._run
        if run is None or function.__code__ is not self._code:
            return function(*args, **kwargs)
        run.__defaults__, run.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return run(*args, **kwargs)

    def _part(self, callee: Any) -> Any:
        """What to call in place of `callee`."""
        function, bound = as_function(callee)
        if function is None:
            return callee
        if function not in self._functions:
            code = function.__code__
            is_wanted = code in self._trail or _is_users(function) or id(code) in marks.module_calls
            if not is_wanted or self._twins[code] >= _MOST_TWINS:
                return callee
            self._twins[code] += 1
            self._functions.add(function)
        return functools.partial(self._call, function, *bound)

    def _call(self, function: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        module = args[0] if args and _is_module(args[0]) else None
        key, code = (function, id(module)), function.__code__
        if (part := self._called.get(key)) is None:
            # All modules are called through one function, so its being on the trail says nothing of this one.
            if code in self._trail and id(code) not in marks.module_calls:
                part = Parts(function, self._trail, self._compile)
            elif key in self._called:
                is_small = id(code) in marks.module_calls and _is_one_layer(module)
                part = function if is_small else self._compile(function)
            if module is not None and key not in self._called:
                weakref.finalize(module, _forget, weakref.ref(self), key).atexit = False
            self._called[key] = part
        return (part or function)(*args, **kwargs)

    def explain_parts(self) -> list[str]:
        """A line for each part that is compiled."""
        parts = [*self._stretches.values(), *self._called.values()]
        return [line for part in parts for line in getattr(part, "explain_parts", list)()]


def _forget(reference: "weakref.ref[Parts]", key: tuple) -> None:
    if (parts := reference()) is not None:
        parts._called.pop(key, None)

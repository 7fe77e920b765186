"""Short routes: what the dispatcher does with one op on plain tensors, written out as a function of its own.

Loops over inputs, and calls that pass them on, cost several times as much as a small op's arithmetic. A short route has
neither. It is generated from the op's declaration at its first call, and hands any case but the plain one to the
general route, `Primitive.call`, against which it is tested. `print(inspect.getsource(op.call))` shows one.
"""

import inspect
import linecache
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from types import FunctionType
from typing import Any

from numpy import ndarray

from autodiff import dtypes
from autodiff.core.dispatch import dispatch
from autodiff.core.gradients import fit, fit_all
from autodiff.core.modes import anywhere, mode
from autodiff.core.op import Primitive, Rule, lift
from autodiff.core.storage import link, storage_of
from autodiff.core.tape import OUT, Node, tick
from autodiff.core.tensor import Tensor
from autodiff.kernels import owner, tuning
from autodiff.kernels.quiet import quiet
from autodiff.ops.overriding import plain_copies
from autodiff.ops.routes import records

# An op with any number of inputs has a route for each number up to this.
_MOST_INPUTS = 8
_NAMES = {"__file__": __file__, "__name__": __name__, "INEXACT": dtypes.INEXACT, "new": object.__new__}
_NAMES |= {"anywhere": anywhere, "mode": mode, "quiet": quiet, "records": records, "tick": tick, "tuning": tuning}
_NAMES |= {
    item.__name__: item for item in (Node, Tensor, dispatch, fit, fit_all, lift, link, ndarray, owner, storage_of)
}
# An option of one of these names would hide what a route reads.
_RESERVED = {*_NAMES, "op", "forward", "pull", "storage", "out", "residuals", "params", "result", "node", "base"}

_REPLAY = """\
if records.replay and (result := records.replay(route, ({inputs}), {params})) is not ...:
    return result
"""
_UNWRAP = """\
if isinstance(x{i}, Tensor):
    if (storage := x{i}._storage) is not None and not storage.plain:
        return {leave}
    a{i} = x{i}._array
    p{i} = x{i}._node
"""
_WRAP = """\
result = new(Tensor)
result._array = out
result._storage = result._recipe = result._base = result._trace = None
result._version = 0
if ({tracked}) and mode.grad and {is_inexact}:
    result._node = node = new(Node)
    node.number = tick()
    node.op = op
    node.parents = ({parents})
    node.saved = {saved}
    node.params = {params}
    node.shape = out.shape
    node.dtype = out_dtype
    node.hooks = None
    node.pull = {pull}
else:
    result._node = None
"""


def _not_generated_yet(*args: Any, **kwargs: Any) -> Any:
    return globals()["generate"]()(*args, **kwargs)


def generated(name: str, write: Callable[[], tuple[str, str]], **names: Any) -> Callable:
    """A function that, at its first call, takes the parameters and the body that `write` gives. It can read `names`."""

    def generate() -> Callable:
        parameters, body = write()
        source = f"def route({parameters}):\n{textwrap.indent(body, '    ')}"
        # Its file's folder says whether code is the library's.
        file = str(PurePath(__file__).with_name(f"<{name} {tick()}>"))
        if getattr(names.get("op"), "built_in", True):
            linecache.cache[file] = len(source), None, source.splitlines(True), file
        exec(compile(source, file, "exec"), namespace)
        route: Any = namespace["route"]
        plain = plain_copies.get(function, function)
        plain.__kwdefaults__, plain.__code__ = route.__kwdefaults__, route.__code__
        return plain

    namespace = _NAMES | names | {"generate": generate}
    function = FunctionType(_not_generated_yet.__code__, namespace, name)
    return function


def listed(prefix: str, count: int) -> str:
    """Numbered names, each with a comma. In a route, input `x0` has the array `a0` and the parent node `p0`."""
    return "".join(f"{prefix}{i}, " for i in range(count))


def replaying(inputs: str, params: str = "") -> str:
    """The lines that offer a call to its record."""
    return _REPLAY.format(inputs=inputs, params=f"{{{params}}}" if params else None)


def unwrapping(i: int, leave: str) -> str:
    """The branch of an `if` that takes a plain tensor apart, and for another tensor returns `leave`."""
    return _UNWRAP.format(i=i, leave=leave)


def wrapping(op: Primitive, count: int, **fields: str) -> str:
    """The lines that make `result` of `out`, with a node that saves what `op.keeper` would."""
    values = *(f"a{i}" for i in range(count)), *(("(out,)", "residuals") if op.has_one_output else ("out", "None"))
    saved_for = [op.keeper([j == i for j in range(count)])((*values, None)) for i in range(count)]
    saved = []
    for value, kept in zip(values, zip(*saved_for, strict=True), strict=True):
        readers = " or ".join(f"p{i}" for i in range(count) if kept[i])
        saved.append(value if all(kept) else f"{value} if {readers} else None" if readers else "None")
    tracked = " or ".join(f"p{i} is not None" for i in range(count))
    fields["saved"] = f"({', '.join(saved)})" if op.saves else "()"
    return _WRAP.format(tracked=tracked, parents=listed("p", count), **fields)


def _options(op: Primitive) -> list[str]:
    code = op.forward.__code__
    return list(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])


def _write_call(op: Primitive, count: int) -> tuple[str, str]:
    """`Primitive.call`, for so many inputs."""
    options, inputs, arrays = _options(op), listed("x", count), listed("a", count)
    passed = "".join(f"{name}={name}, " for name in options)
    params = "".join(f"{name!r}: {name}, " for name in options)
    leave = f"dispatch(op, ({inputs}), {{{params}}})"
    body = replaying(inputs, params)
    for i in range(count):
        body += unwrapping(i, leave)
        if i == 0:
            others = " or ".join(f"isinstance(x{j}, Tensor)" for j in range(1, count))
            body += f"elif {others}:\n    a0, p0 = x0, None\n" * bool(others)
            body += f"else:\n    return forward({inputs}{passed})\n"
        else:
            body += f"else:\n    a{i}, p{i} = x{i}, None\n"
    body += f"if anywhere and mode.intercepting:\n    return {leave}\n"
    if op.view:
        body += "if storage is None:\n    storage_of(x0)\n    a0 = x0._array\n"
        body += f"out = forward({arrays}{passed})\n"
    else:
        body += f"out = quiet().run(forward, {arrays}{passed})\n"
    if op.has_one_output:
        body += "out, residuals = out[0], out[1:]\n"
    elif not op.view:
        body += (
            f"if type(out) is tuple:\n    return op.results(({arrays}), ({listed('p', count)}), {{{params}}}, out)\n"
        )
    shapes = "".join(f"{name!r}: a{i}.shape, " for name, i in op.shape_reads)
    body += f"params = {{{params}}}\n" * op.view
    recorded = "params" if op.view and not shapes else f"{{{params}{shapes}}}"
    body += wrapping(op, count, is_inexact="(out_dtype := out.dtype) in INEXACT", params=recorded, pull="pull")
    if op.view:
        body += "if (base := out.base) is a0 or base is a0.base is not None or owner(out) is owner(a0):\n"
        body += "    link(result, x0, op, params)\n"
    keywords = ", ".join(["*", *options]) if options else ""
    return f"{inputs}/, {keywords}", body + f"return result{',' * op.has_one_output}\n"


def _arguments(rule: Rule, count: int, lifted: bool = False) -> str:
    """What a rule reads after `g`: as the node has saved it, or `lifted` to tensors that are joined to the graph."""

    def argument(at: Any) -> str:
        if at == "needs":
            return f"({''.join(f'parents[{i}] is not None, ' for i in range(count))})"
        if type(at) is str:
            return f"node.params[{at!r}]"
        if type(at) is slice:
            return f"[{''.join(f'{argument(i)}, ' for i in range(at.start, count))}]"
        maker = "node" if at == OUT else f"node.parents[{at}]"
        return f"lift(node.saved[{at}], {maker})" if lifted else f"node.saved[{at}]"

    return ", ".join(map(argument, rule.sources))


def pulling(op: Primitive, count: int, on_arrays: Callable[[int], str], fits: str) -> tuple[str, str]:
    """`Primitive.pull` and `fit`, for an op with a rule for each input.

    `on_arrays(i)` names the function that stands for a rule on arrays, or is empty if that gives `g` itself. `fits` is
    the condition under which the gradient `d` of the parent `p` needs no `fit`.
    """

    def gradient(i: int, lifted: bool) -> str:
        if i not in op.rules:
            return f"parents[{i}] and op.rule({i}), "  # which raises
        function = f"op.rules[{i}].function" if lifted else on_arrays(i)
        value = f"{function}(g, {_arguments(op.rules[i], count, lifted)})" if function else "g"
        if fits == "True":
            return f"parents[{i}] and {value}, "
        return f"(p := parents[{i}]) and (d if (d := {value}) is None or {fits} else fit(d, p, node)), "

    tensors, arrays = ("".join(gradient(i, lifted) for i in range(count)) for lifted in (True, False))
    return "node, g, parents, on_tensors", f"if on_tensors:\n    return {tensors}\nreturn {arrays}\n"


def _on_arrays(rule: Any) -> Callable:
    """A rule that calls the functions of primitives, which is all that they would do with arrays."""
    names = {name: x.forward if type(x) is Primitive else x for name, x in rule.__globals__.items()}
    return FunctionType(rule.__code__, names, rule.__name__, rule.__defaults__, rule.__closure__)


def _route(op: Primitive, count: int) -> Callable:
    def write_pull() -> tuple[str, str]:
        pull.__globals__.update({f"rule{i}": _on_arrays(rule.function) for i, rule in op.rules.items()})
        if whole is None:
            return pulling(op, count, "rule{}".format, "d.shape == p.shape and d.dtype is p.dtype")
        pull.__globals__["rule"] = _on_arrays(whole.function)
        on_arrays = f"rule({'(g,)' if op.has_one_output else 'g'}, {_arguments(whole, count)})"
        gradients = f"op.pull(node, g, parents, True) if on_tensors else {on_arrays}"
        return "node, g, parents, on_tensors", f"return fit_all({gradients}, parents, node)\n"

    # The one rule that gives all the gradients on arrays, if there is such.
    whole = op.first_order or (op.joint if op.on_arrays else None)
    is_short = whole or (op.on_arrays and not (op.composite or op.has_one_output))
    pull: Any = generated(op.name, write_pull, op=op) if is_short else None
    return generated(op.name, partial(_write_call, op, count), op=op, forward=op.forward, pull=pull)


def _shorten(op: Primitive) -> None:
    """Give one of the library's primitives a short route, if it is of a kind that has one."""
    forward, flags = op.forward, op.forward.__code__.co_flags
    has_optional = forward.__defaults__ or forward.__kwdefaults__ or flags & inspect.CO_VARKEYWORDS
    if type(op) is not Primitive or op.cpu_only or has_optional or not _RESERVED.isdisjoint(_options(op)):
        return
    if not flags & inspect.CO_VARARGS:
        op.call = _route(op, len(op.inputs))  # type: ignore[method-assign]
        return
    general, routes = op.call, dict[int, Callable]()

    def call(*inputs: Any, **params: Any) -> Any:
        if (count := len(inputs)) not in routes and 0 < count <= _MOST_INPUTS:
            routes[count] = _route(op, count)
        return routes.get(count, general)(*inputs, **params)

    op.call = call  # type: ignore[method-assign]


Primitive.shorten = _shorten  # type: ignore[method-assign, assignment]

"""From a function to its syntax tree, and from a changed tree to a function with the same globals and cells."""

import __future__

import ast
import copy
import functools
import inspect
import linecache
import types
import warnings
import weakref
from collections.abc import Iterator

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# The trees of the functions that `function_like` has made.
_made: weakref.WeakKeyDictionary[types.FunctionType, ast.FunctionDef] = weakref.WeakKeyDictionary()


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _compiled(statements: list[ast.stmt], like: types.CodeType) -> list[types.CodeType]:
    module, flags = ast.Module(statements, []), like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were given when the file was loaded
        return [*_codes_in(compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, True))]


def _first_line(node: ast.AST) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))  # type: ignore[union-attr]


def _is_private(node: ast.AST) -> bool:
    """Whether a node has a name that Python changes inside a class."""
    names = [getattr(node, field, None) for field in ("id", "attr", "arg", "name")]
    return any(isinstance(name, str) and name.startswith("__") and not name.endswith("__") for name in names)


def _reads_frame(node: ast.AST) -> bool:
    """Whether a node may look at the function's variables by their names."""
    is_bare_call = isinstance(node, ast.Call) and not node.args and getattr(node.func, "id", "") in ("vars", "dir")
    return is_bare_call or getattr(node, "id", "") in ("locals", "eval", "exec")


class _ExplicitSuper(ast.NodeTransformer):
    """`super()` takes its object from the frame, which is another in a part of a method."""

    def __init__(self, first: str) -> None:
        self.first = first

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super" and not node.args:
            node.args = [ast.Name("__class__", ast.Load()), ast.Name(self.first, ast.Load())]
        return node if isinstance(node, SCOPES) else self.generic_visit(node)


@functools.lru_cache(maxsize=256)
def _tree_in(source: str, code: types.CodeType) -> ast.FunctionDef | None:
    try:
        statements = ast.parse(source).body
        found = [
            (statement, node)
            for statement in statements
            if _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0)
            for node in ast.walk(statement)
            if isinstance(node, ast.FunctionDef | ast.Lambda) and _first_line(node) == code.co_firstlineno
        ]
        # The file may have been edited since it was loaded. A notebook compiles each statement on its own.
        if len(found) != 1 or not any(code in _compiled(part, code) for part in ([found[0][0]], statements)):
            return None
    except (SyntaxError, ValueError):
        return None
    node = found[0][1]
    if any(_is_private(part) or _reads_frame(part) for part in ast.walk(node)):
        return None
    body: list[ast.stmt]
    body = [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body
    if "__class__" in code.co_freevars and code.co_argcount:
        body = [_ExplicitSuper(code.co_varnames[0]).visit(statement) for statement in body]  # type: ignore[misc]
    given = node.args
    for parameter in filter(None, (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg)):
        parameter.annotation = None
    given.defaults, given.kw_defaults = [], [None] * len(given.kwonlyargs)
    return definition(given, body, node)


def definition(parameters: ast.arguments | list[str], body: list[ast.stmt], at: ast.AST) -> ast.FunctionDef:
    """The tree of a function, placed where the node `at` is."""
    tree = ast.parse(f"def _part({', '.join(parameters) if isinstance(parameters, list) else ''}): pass").body[0]
    assert isinstance(tree, ast.FunctionDef)
    tree.args, tree.body = tree.args if isinstance(parameters, list) else parameters, body
    return ast.copy_location(tree, at)


def tree_of(function: types.FunctionType) -> ast.FunctionDef | None:
    """A function's tree, without defaults or decorators. None unless its source is there and compiles to its code."""
    code = function.__code__
    if code.co_flags & _SUSPENDS:
        return None
    tree = _made.get(function) or _tree_in("".join(linecache.getlines(code.co_filename)), code)
    return copy.deepcopy(tree)


def function_like(original: types.FunctionType, tree: ast.FunctionDef, **helpers: object) -> types.FunctionType:
    """The function of a tree. It has the globals and the cells of `original`, and a cell for each of `helpers`."""
    code = original.__code__
    cells = dict(zip(code.co_freevars, original.__closure__ or (), strict=True))
    cells |= {name: types.CellType(helper) for name, helper in helpers.items()}
    made = _compiled([definition([*cells], [tree], tree)], code)[2]
    made = made.replace(co_name=code.co_name, co_qualname=code.co_qualname)
    function = types.FunctionType(made, original.__globals__, closure=tuple(cells[name] for name in made.co_freevars))
    function.__module__, _made[function] = original.__module__, tree
    return function

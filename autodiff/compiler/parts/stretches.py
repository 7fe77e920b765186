"""Cutting a function's tree at the lines that must run in Python.

Each run of other statements becomes a function of its own, a stretch, which takes the variables that it needs and
returns those that are needed later. In the statements that stay, whatever is called goes through a hook first:

    def step(x):                        def step(x):
        y = encoder(x)                      y, = _stretch0(x)
        if y.isnan().any():                 if _part(_part(y.isnan)().any)():
            y = ad.zeros_like(y)                y, = _stretch1(y)
        return decoder(y) * 2               return _stretch2(y)
"""

import ast
from collections.abc import Collection

from autodiff.compiler.parts import variables
from autodiff.compiler.parts.source import SCOPES, definition
from autodiff.compiler.parts.variables import bound_after, needed_before

HOOK = "_compile_part"
# These bind names in ways of their own, or jump.
_STAYING = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.Import,
    ast.ImportFrom,
    ast.Try,
    ast.TryStar,
    ast.Match,
)
_WORK = (ast.Call, ast.BinOp, ast.AugAssign)


class _ThroughHook(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, SCOPES):
            return node
        self.generic_visit(node)
        if isinstance(node, ast.Call):
            node.func = ast.copy_location(ast.Call(ast.Name(HOOK, ast.Load()), [node.func], []), node.func)
        return node


def _jumps_out(node: ast.AST) -> bool:
    """Whether a node has a `break` or a `continue` of a loop around it."""
    parts = node.orelse if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)
    return isinstance(node, ast.Break | ast.Continue) or any(map(_jumps_out, parts))


def _has(statements: list[ast.stmt], kinds: type | tuple) -> bool:
    return any(isinstance(node, kinds) for statement in statements for node in ast.walk(statement))


def _placed(source: str, at: ast.stmt) -> ast.stmt:
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement


class Cut:
    """Changes `tree` in place, and lists its `stretches` by name. `names` are the function's local variables."""

    def __init__(self, tree: ast.FunctionDef, lines: Collection[int], names: Collection[str], stretches: bool) -> None:
        self._lines, self._names = lines, list(dict.fromkeys(names))
        self.stretches: dict[str, ast.FunctionDef] = {}
        if stretches and variables.can_follow(tree):
            declarations = [node for node in ast.walk(tree) if isinstance(node, ast.Global | ast.Nonlocal)]
            if not declarations or not _has(tree.body, SCOPES):
                self._declarations: list[ast.stmt] = [*declarations]
                parameters = {node.arg for node in ast.walk(tree.args) if isinstance(node, ast.arg)}
                body = [_Undeclared().visit(statement) for statement in tree.body]
                tree.body = self._declarations + self._block(body, parameters, set(), set(), is_last=True)
                return
        tree.body = [_ThroughHook().visit(statement) for statement in tree.body]  # type: ignore[misc]

    def _stays(self, statement: ast.stmt) -> bool:
        has_line = any(statement.lineno <= line <= (statement.end_lineno or 0) for line in self._lines)
        return has_line or _jumps_out(statement) or _has([statement], _STAYING)

    def _block(self, block: list[ast.stmt], bound: set, needed: set, at_jumps: set, is_last: bool = False) -> list:
        """A block's new statements. `bound` holds before it, and `needed` after it; nothing follows if it `is_last`."""
        is_last = is_last or (bool(block) and isinstance(block[-1], ast.Return))
        made, start = [], 0
        while start < len(block):
            stop = next((i for i in range(start, len(block)) if self._stays(block[i])), len(block))
            returns = is_last and stop == len(block)
            if not returns:
                stop = next((i for i in range(start, stop) if _has([block[i]], ast.Return)), stop)
            call = None
            # The longest run whose variables are sure to have values.
            while stop > start and call is None:
                later = needed_before(block[stop:], needed, at_jumps)
                if returns or not _has(block[start:stop], ast.Return):
                    call = self._stretch(block[start:stop], bound, later, returns)
                stop, returns = stop - (call is None), False
            stop = max(stop, start + 1)
            after = bound_after(block[start:stop], bound)
            made.append(
                call or self._kept(block[start], bound, needed_before(block[stop:], needed, at_jumps), at_jumps)
            )
            bound, start = after, stop
        return made

    def _stretch(self, run: list[ast.stmt], bound: set, needed: set, returns: bool) -> ast.stmt | None:
        """The statement that calls a run as a stretch; None if it has no work, or may use a variable with no value."""
        changed = set() if returns else variables.assigned(*run) & needed
        outputs = "".join(f"{name}, " for name in self._names if name in changed)
        wanted = needed_before(run, changed, set())
        inputs = [name for name in self._names if name in wanted]
        if not (bound.issuperset(inputs) and _has(run, _WORK)):
            return None
        name, ending = f"_compile_stretch{len(self.stretches)}", [_placed(f"return ({outputs})", run[-1])]
        self.stretches[name] = definition(inputs, self._declarations + run + ([] if returns else ending), run[0])
        call = f"{name}({', '.join(inputs)})"
        return _placed(f"return {call}" if returns else f"({outputs}) = {call}", run[0])

    def _kept(self, statement: ast.stmt, bound: set, needed: set, at_jumps: set) -> ast.stmt:
        """A statement that stays in Python, with stretches in its blocks."""
        if isinstance(statement, ast.For | ast.While):
            again = needed_before([statement], needed, at_jumps)
            starts = {"body": (variables.bound_in_loop(statement, bound), again, again)}
        elif isinstance(statement, ast.If):
            starts = dict.fromkeys(["body", "orelse"], (bound, needed, at_jumps))
        else:
            # An error in a stretch loses its assignments, which a handler might go on to read.
            starts = {"body": (bound, needed, at_jumps)} if variables.only_sets_modes(statement) else {}
        blocks = {field: self._block(getattr(statement, field), *start) for field, start in starts.items()}
        vars(statement).update({field: [] for field in blocks})
        _ThroughHook().visit(statement)
        vars(statement).update(blocks)
        return statement


class _Undeclared(ast.NodeTransformer):
    """Takes out `global` and `nonlocal`, which go to the start of every part."""

    def visit(self, node: ast.AST) -> ast.stmt:
        is_declaration = isinstance(node, ast.Global | ast.Nonlocal)
        return ast.copy_location(ast.Pass(), node) if is_declaration else self.generic_visit(node)  # type: ignore[return-value]

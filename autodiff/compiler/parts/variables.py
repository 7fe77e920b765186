"""Which variables statements need, and which they are sure to assign. In doubt, one is needed and not assigned."""

import ast
import re
from collections.abc import Iterable, Sequence

from autodiff.compiler.parts.source import SCOPES

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Functions that use up a generator at once.
_CONSUMERS = {"sum", "any", "all", "max", "min", "tuple", "list", "set", "dict", "sorted", "join"}
_MODES = re.compile(r"([\w.]+\.)?(no_grad|enable_grad|set_grad_enabled|inference_mode|autocast)\(.*\)")


def _names(nodes: Iterable[ast.AST], context: type = ast.expr_context) -> set[str]:
    return {x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, context)}


def assigned(*nodes: ast.AST) -> set[str]:
    """The names that may be assigned anywhere in these nodes."""
    return _names(nodes, ast.Store)


def loaded(*nodes: ast.AST) -> set[str]:
    """The names that may be read anywhere in these nodes, apart from the variables of comprehensions."""
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
        inside = loaded(*ast.iter_child_nodes(node))
        if isinstance(node, _COMPREHENSIONS):
            inside = inside - _targets(*(part.target for part in node.generators)) | loaded(node.generators[0].iter)
        found |= inside
    return found


def _targets(*nodes: ast.AST | None) -> set[str]:
    """The names that an assignment to these targets binds."""
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            found.add(node.id)
        elif isinstance(node, ast.Tuple | ast.List | ast.Starred):
            found |= _targets(*ast.iter_child_nodes(node))
    return found


def only_sets_modes(statement: ast.AST) -> bool:
    """Whether a statement is a `with` that is known to let every exception through."""
    return isinstance(statement, ast.With) and all(
        _MODES.fullmatch(ast.unparse(item.context_expr)) and not item.optional_vars for item in statement.items
    )


def _binds(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Assign):
        return _targets(*statement.targets)
    if isinstance(statement, ast.AugAssign | ast.AnnAssign) and statement.value:
        return _targets(statement.target)
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    return {statement.name} if isinstance(statement, ast.FunctionDef) else set()


def bound_after(statements: Sequence[ast.stmt], bound: set[str]) -> set[str]:
    """The variables that surely have values after these statements, given those that do before them."""
    for statement in statements:
        if isinstance(statement, ast.If):
            branches = [x for x in (statement.body, statement.orelse) if not leaves_block(x)] or [statement.body]
            bound = set.intersection(*(bound_after(branch, bound) for branch in branches))
        elif only_sets_modes(statement):
            bound = bound_after(statement.body, bound)  # type: ignore[attr-defined]
        elif isinstance(statement, ast.For | ast.While | ast.With | ast.Try):
            bound = bound - {x.name for x in ast.walk(statement) if isinstance(x, ast.ExceptHandler)}
        else:
            bound = bound | _binds(statement)
    return bound


def bound_in_loop(loop: ast.For | ast.While, bound: set[str]) -> set[str]:
    """The same at the start of a loop's body."""
    return bound_after([loop], bound) | _targets(getattr(loop, "target", None))


def leaves_block(statements: Sequence[ast.stmt]) -> bool:
    """Whether these statements never run to their end."""
    return bool(statements) and isinstance(statements[-1], ast.Return | ast.Raise | ast.Break | ast.Continue)


def needed_before(statements: Sequence[ast.stmt], needed: set[str], at_jumps: set[str]) -> set[str]:
    """The variables whose values may be read from here on, given those after the statements and after a `break`."""
    for statement in reversed(statements):
        if isinstance(statement, ast.If):
            branches = (needed_before(branch, needed, at_jumps) for branch in (statement.body, statement.orelse))
            needed = loaded(statement.test).union(*branches)
        elif isinstance(statement, ast.For):
            inside = needed_before(statement.body, set(), set()) - _targets(statement.target)
            needed = needed | inside | loaded(statement.iter, statement.target, *statement.orelse) | at_jumps
        elif only_sets_modes(statement):
            needed = loaded(*statement.items) | needed_before(statement.body, needed, at_jumps)  # type: ignore[attr-defined]
        else:
            may_jump = any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement))
            needed = needed - _binds(statement) | loaded(statement) | (at_jumps if may_jump else set())
    return needed


def can_follow(function: ast.FunctionDef) -> bool:
    """Whether a function's variables are used only as its statements show, so that copies of them may be passed on."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    names = [getattr(call.func, "id", None) or getattr(call.func, "attr", None) for call in calls]
    if any(isinstance(node, ast.Delete | ast.NamedExpr) for node in nodes):
        return False
    # A closure sees later assignments to a variable, which it would not to a copy.
    used_up = {x for call, name in zip(calls, names, strict=True) if name in _CONSUMERS for x in call.args}
    closures = [x for x in nodes if isinstance(x, SCOPES) or (isinstance(x, ast.GeneratorExp) and x not in used_up)]
    rebound = assigned(function).union(*(_binds(node) for node in nodes if isinstance(node, ast.stmt)))
    return _names(closures).isdisjoint(rebound)

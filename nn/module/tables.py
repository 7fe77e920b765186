"""Members kept as PyTorch keeps them: in the dicts `_parameters`, `_buffers` and `_modules`, and not as attributes.

A module has this layout if it was made under `import torch`, since libraries edit, copy and replace those dicts, and
keep a module out of a model by writing to `__dict__`. The price is a call of `__getattr__` for each read of a member.
"""

from collections.abc import Callable, Iterator
from typing import Any

from autodiff import Tensor

from ..parameter import Buffer, Parameter
from .hooks import Hooked, registered

TABLES = "_parameters", "_buffers", "_modules"


def start(module: Hooked) -> None:
    """Give a module its tables, and move into them the members that it was given before this."""
    attributes = vars(module)
    persistent = attributes.pop("_buffer_names", {})
    buffers = {name: attributes.pop(name) for name in persistent}
    parameters, children = (
        {name: attributes.pop(name) for name, value in [*attributes.items()] if isinstance(value, kind)}
        for kind in (Parameter, Hooked)
    )
    unsaved = {name for name in persistent if not persistent[name]}
    attributes.update(
        training=True, _parameters=parameters, _buffers=buffers, _non_persistent_buffers_set=unsaved, _modules=children
    )


_NO_TORCHSCRIPT = " (jit.script and jit.trace give a plain module in tapegrad: save its state_dict() with torch.save)"


def look_up(module: Hooked, name: str) -> Any:
    """`Module.__getattr__`, where modules have tables."""
    attributes = module.__dict__
    if "_modules" in attributes:
        if name in (members := attributes["_parameters"]) or name in (members := attributes["_buffers"]):
            return members[name]
        if name in (members := attributes["_modules"]):
            return members[name]
    advice = _NO_TORCHSCRIPT if name in ("save", "save_to_buffer", "_save_for_lite_interpreter") else ""
    raise AttributeError(f"'{type(module).__name__}' object has no attribute '{name}'{advice}")


def remove(module: Hooked, name: str, but: str = "") -> bool:
    """Take a name out of the tables, `but` for one of them. Returns whether any had it."""
    attributes = vars(module)
    holding = [attributes[table] for table in TABLES if table != but and name in attributes[table]]
    for members in holding:
        del members[name]
        attributes["_non_persistent_buffers_set"].discard(name)
    return bool(holding)


def put(module: Hooked, table: str, name: str, member: Any) -> None:
    """Hold a member in one table, and nowhere else."""
    remove(module, name, but=table)
    vars(module).pop(name, None)
    vars(module)[table][name] = member


def assign(module: Any, name: str, value: Any) -> bool:
    """Make an assignment, and return True, if it concerns a member."""
    attributes = module.__dict__
    if isinstance(value, Parameter) or (name in attributes["_parameters"] and not isinstance(value, Hooked)):
        if not isinstance(value, Parameter | None):
            raise TypeError(
                f"{name} is a parameter, and a plain {type(value).__name__} in its place would not be trained: "
                f"assign nn.Parameter(...), or write into it with {name}.data.copy_(...)"
            )
        module.register_parameter(name, value)
    elif isinstance(value, Hooked) or name in attributes["_modules"]:
        if not isinstance(value, Hooked | None):
            raise TypeError(f"{name} is a child: it holds a Module or None, not a {type(value).__name__}")
        put(module, "_modules", name, registered("_modules", module, name, value))
    elif isinstance(value, Buffer):
        module.register_buffer(name, value, value.persistent)
    elif name in attributes["_buffers"]:
        if not isinstance(value, Tensor | None):
            raise TypeError(f"{name} is a buffer: it holds a tensor or None, not a {type(value).__name__}")
        module.register_buffer(name, value, name not in attributes["_non_persistent_buffers_set"])
    else:
        return False
    return True


def named_modules(module: Any, memo: set | None, prefix: str, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
    """It goes only as far as it is read: libraries ask for the first parameter at every step, and edit as they go."""
    memo = set() if memo is None else memo
    if module in memo:
        return
    if remove_duplicate:
        memo.add(module)
    yield prefix, module
    start = f"{prefix}." if prefix else ""
    for name, child in module._modules.items():
        if child is not None:
            yield from child.named_modules(memo, start + name, remove_duplicate)


def named_members(
    module: Any, pairs_of: Callable, prefix: str, recurse: bool, remove_duplicate: bool
) -> Iterator[tuple[str, Any]]:
    """The (name, member) `pairs_of` a module, or of all those that `named_modules` gives, with dotted names."""
    seen = set()
    for path, holder in (
        module.named_modules(prefix=prefix, remove_duplicate=remove_duplicate) if recurse else [(prefix, module)]
    ):
        for name, tensor in pairs_of(holder):
            if tensor is not None and id(tensor) not in seen:
                if remove_duplicate:
                    seen.add(id(tensor))
                yield f"{path}.{name}" if path else name, tensor


def as_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """The pickled state of a module with tables, for a program in which members are attributes."""
    state = dict(state)
    unsaved = state.pop("_non_persistent_buffers_set", ())
    members = {name: member for table in TABLES for name, member in state[table].items()}
    buffer_names = {name: name not in unsaved for name in state["_buffers"]}
    others = {name: value for name, value in state.items() if name not in TABLES}
    return others | members | {"_buffer_names": buffer_names, "_numbered": None}

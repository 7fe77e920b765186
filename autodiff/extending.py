"""What modules and optimizers have in common in how users extend them."""

from typing import Any

from autodiff.autograd import RemovableHandle


def register(
    hooks: dict, hook: Any, prepend: bool = False, extras: list[dict] | None = None, kind: type = RemovableHandle
) -> RemovableHandle:
    """Add a hook to a table: last or, with `prepend`, first. Its handle is of this `kind`, and also clears `extras`."""
    earlier = list(hooks) if prepend else []
    handle = kind(hooks, hook, extra_dict=extras)
    for key in earlier:
        hooks[key] = hooks.pop(key)
    return handle


def refuse_overrides(instance: Any, caller: str, *names: str) -> None:
    """Raise if an object has one of `names`: methods that PyTorch's `caller` runs, and that ours has no use for."""
    for name in names:
        if hasattr(instance, name):
            raise NotImplementedError(
                f"{type(instance).__name__} defines {name}, which tapegrad's {caller} would never call: "
                f"do that work in an override of {caller}, under another name"
            )

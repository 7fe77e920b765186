"""The alias: `import torch` gives this library, in this process and in the interpreters that it starts."""

import os
import sys
from types import ModuleType

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


def as_torch(*, quiet: bool = False) -> ModuleType:
    """From now on, `import torch` gives this library, with PyTorch's meaning wherever ours differs. Returns `torch`.

    Call it before anything imports PyTorch, such as in a notebook's first cell. It holds for the whole process and for
    the Python processes that it starts, and cannot be undone. It says so in one line on stderr, unless `quiet`.
    """
    from autodiff import library
    from autodiff.compat import meanings, vision
    from autodiff.compat.alias import dtype_objects, importing
    from autodiff.distributed.postponing import postpone_mpi

    if importing.is_installed():
        return sys.modules["torch"]
    if sys.modules.get("torch") is not None:
        raise RuntimeError(
            "as_torch: PyTorch is already imported, and the two cannot share a process. Call ad.as_torch() before the "
            "first import of torch or of a library that uses it; in a notebook, restart the kernel first"
        )
    dtype_objects.install(vars(sys.modules["autodiff"]))
    torch = importing.install()
    meanings.adopt()
    vision.install()
    postpone_mpi()
    _pass_to_children()
    if not quiet and sys.stderr is not None:
        version = sys.modules["autodiff"].__version__
        print(f"tapegrad {version} is standing in for torch {torch.__version__.partition('+')[0]}", file=sys.stderr)
    return torch


def _pass_to_children() -> None:
    """A new interpreter imports startup/sitecustomize.py if it is on its path. `spawn` passes the variable on too."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != _STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *paths])


def start_if_inherited() -> None:
    """Start the alias in a child of an aliased process, whose objects may arrive before anything imports `torch`."""
    waiting = [finder for finder in sys.meta_path if getattr(finder, "starts_the_alias", False)]
    if waiting:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in waiting]
        as_torch(quiet=True)

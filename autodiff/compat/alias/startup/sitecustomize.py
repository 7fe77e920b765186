"""Python runs this as it starts in a child of an aliased process, which may be any tool, in any environment.

So it imports nothing of ours until the child asks for `torch`, or loads `autodiff` to unpickle something.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
# Where the parent's tapegrad is, for a child that would not find that checkout.
_ROOT = os.path.abspath(os.path.join(_HERE, *[os.pardir] * 4))


class _OnDemand:
    """A finder that gets the alias started. `autodiff` sees it in `sys.meta_path` when it loads, and does the rest."""

    starts_the_alias = True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return torch.__spec__ if name == "torch" and (torch := self._torch()) else None

    def find_distributions(self, context: Any = None) -> Any:
        if getattr(context, "name", None) != "torch" or not self._torch():
            return ()
        return sys.meta_path[0].find_distributions(context)  # type: ignore[attr-defined]

    def _torch(self) -> Any:
        """The alias, or None in an environment that has no tapegrad, and so keeps any PyTorch of its own."""
        if importlib.util.find_spec("autodiff") is None:
            if os.path.basename(_ROOT) in ("site-packages", "dist-packages") or not importlib.util.find_spec("numba"):
                return None
            sys.path.append(_ROOT)
        return importlib.import_module("autodiff").as_torch(quiet=True)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _OnDemand())
    # This file hides any other of its name, such as Debian's, which must still run.
    _others = [path for path in sys.path if os.path.abspath(path) != _HERE]
    if (_hidden := importlib.machinery.PathFinder.find_spec(__name__, _others)) and _hidden.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(_hidden)
        _hidden.loader.exec_module(sys.modules[__name__])

"""PyTorch's inner import paths, such as `distributions.normal`."""

import sys


def inner_paths(package: str, names: str) -> None:
    """Make each of the space-separated `names` a submodule of `package` that is the package itself."""
    module = sys.modules[package]
    for name in names.split():
        sys.modules[f"{package}.{name}"] = module
        setattr(module, name, module)

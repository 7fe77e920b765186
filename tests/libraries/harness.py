"""Runs one function on the real PyTorch and then under the alias, and compares what the two return.

def predictions(name):                          # at the top level of the test's file
    import timm                                 # torch and the libraries are imported inside
    model = same_weights(timm.create_model(name).eval())
    return {"logits": model(randn(2, 3, 64, 64))}

def test_resnet():
    compare(predictions, "resnet18", needs="timm")
"""

import importlib.util
import os
from collections import OrderedDict
from collections.abc import Mapping

import numpy as np
import pytest

from tests import interpreters

# What `shared` has made in the real interpreter, or has yet to hand out in the aliased one.
_shared = []
_state = {"replaying": False, "rng": None}


def plain(value):
    """Nested results with arrays for tensors, dicts for mappings and lists for sequences. bfloat16 becomes float32."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return np.array((value.float() if "bfloat16" in str(value.dtype) else value).numpy())
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def shared(make):
    """`plain(make())` as the real PyTorch computes it. The aliased run gets those values, in the order of the calls."""
    if _state["replaying"]:
        return _shared.pop(0)
    _shared.append(plain(make()))
    return _shared[-1]


def same_weights(model):
    """The model, with the `state_dict` that it has on the real PyTorch. The keys must agree."""
    import torch

    weights = shared(model.state_dict)
    if _state["replaying"]:
        state = OrderedDict({k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in weights.items()})
        state._metadata = model.state_dict()._metadata  # the versions, which some modules require
        model.load_state_dict(state)
    return model


def randn(*shape):
    """Float32 normal draws, which are the same in both runs."""
    import torch

    return torch.from_numpy(_state["rng"].standard_normal(shape, dtype=np.float32))


def randint(high, *shape):
    """Int64 draws below `high`, which are the same in both runs."""
    import torch

    return torch.from_numpy(_state["rng"].integers(high, size=shape))


def _run(function, args, given):
    import torch

    _shared[:] = given or []
    _state.update(replaying=given is not None, rng=np.random.default_rng(0))
    torch.manual_seed(0)
    return plain(function(*args)), list(_shared)


def difference(ours, theirs, tolerance, where="result"):
    """The largest difference, as a share of each array's largest value. Integers and other values must be equal."""
    if isinstance(theirs, dict | list):
        keys = list(theirs) if isinstance(theirs, dict) else range(len(theirs))
        assert type(ours) is type(theirs) and len(ours) == len(theirs), f"{where}: {ours} is not like {theirs}"
        return max((difference(ours[key], theirs[key], tolerance, f"{where}[{key!r}]") for key in keys), default=0.0)
    if not isinstance(theirs, np.ndarray | np.floating | float):
        assert ours == theirs, f"{where}: {ours!r} is not {theirs!r}"
        return 0.0
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{where}: {ours!r} is not like {theirs!r}"
    finite = np.isfinite(theirs) if np.issubdtype(theirs.dtype, np.inexact) else np.zeros(theirs.shape, bool)
    np.testing.assert_array_equal(ours[~finite], theirs[~finite], err_msg=where)
    if not finite.any():
        return 0.0
    found = float(np.abs(ours[finite] - theirs[finite]).max()) / (float(np.abs(theirs[finite]).max()) or 1.0)
    assert found <= tolerance, f"{where} differs by {found:.2g} of its largest value, and may by {tolerance:.2g}"
    return found


def require(names):
    """Skip unless these packages are installed, without importing them here. In CI, they must be."""
    if missing := [name for name in names.split() if importlib.util.find_spec(name) is None]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}: make libraries")


def compare(function, *args, needs="", tolerance=1e-4):
    """Check that `function(*args)` gives the same on both. Returns the largest difference, which `-rP` also shows."""
    require(f"torch {needs}")
    theirs, given = interpreters.real.call(_run, function, args, None)
    ours, _ = interpreters.aliased.call(_run, function, args, given)
    found = difference(ours, theirs, tolerance)
    print(f"{function.__name__}{args}: largest difference {found:.1e}")
    return found

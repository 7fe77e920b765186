"""What to write instead, when other code converts a tracked tensor to plain values. The stack says which code it is."""

import dis
import importlib
import inspect
import os
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from autodiff import marks
from autodiff.core.levels import levels
from autodiff.core.modes import mode

_CONVERTERS = ("matplotlib", "numpy", "pandas", "scipy", "seaborn", "sklearn")
_PLOTTERS = ("matplotlib", "seaborn")
_BRACKETING = [f"scipy.optimize.{name}" for name in ("bisect", "brenth", "brentq", "ridder")]
_LEAVE = "leave the tape on purpose with .detach()"
# Its `refusal` is the latest conversion that this thread was refused: where the user's code stood, and the message.
_latest = threading.local()


def _module_of(frame: FrameType) -> list[str]:
    return frame.f_globals.get("__name__", "").split(".")


def _frames() -> tuple[list[FrameType], FrameType | None]:
    """The frames of the packages that the user's code has called, outermost first; and the frame of that code."""
    entered: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if _module_of(frame)[0] in _CONVERTERS:
            entered.insert(0, frame)
        elif not marks.is_library(frame.f_globals) and not marks.is_standard_library(frame.f_code.co_filename):
            break
        frame = frame.f_back
    return entered, frame


def _public_home(module: str) -> str:
    """The module through which users reach a private one: `scipy.stats` for `scipy.stats._distn_infrastructure`."""
    return module.partition("._")[0]


def _public_name(frame: FrameType) -> str | None:
    """The name under which a package offers the function that runs in `frame`, or the one that this wraps."""
    module, name, local = frame.f_globals["__name__"], frame.f_code.co_name, frame.f_locals
    if (owner := local.get("self")) is not None:
        # A distribution of SciPy's is an object of the class NAME_gen, and a frozen one keeps that in `dist`.
        kind = type(getattr(owner, "dist", owner)).__name__.removesuffix("_gen").removesuffix("_frozen")
        return f"{_public_home(module)}.{kind}" + ("" if name.startswith("__") else f".{name}")
    wrapped = [(value.__module__ or "", value.__name__) for value in local.values() if inspect.isfunction(value)]
    for place, each in [(module, name), *wrapped]:
        home = _public_home(place)
        if home.startswith(_CONVERTERS) and each[0] != "_" and each in getattr(sys.modules.get(home), "__dict__", ()):
            return f"{home}.{each}"
    return None


def _is_ours_too(name: str) -> bool:
    """Whether `autodiff.scipy` has the function that SciPy calls `name`."""
    try:
        found: Any = importlib.import_module("autodiff.scipy")
        for part in name.split(".")[1:]:
            found = getattr(found, part)
    except (AttributeError, ImportError):
        return False
    return marks.is_library(marks.namespace_of(found))


def replacement_of(name: str) -> str:
    """The advice for a call of another package's function, given its whole name."""
    package = name.partition(".")[0]
    if package in _PLOTTERS:
        return "a picture needs only the values, so pass x.detach()"
    if package == "scipy" and _is_ours_too(name):
        return f"call ad.{name} instead"
    if name.startswith("scipy.sparse.") and not name.startswith("scipy.sparse.linalg"):
        return "convert the matrix with ad.sparse.from_scipy, or make one of tracked values with ad.sparse_coo_tensor"
    if name.startswith("scipy.optimize."):
        return f"call optim.minimize or ad.scipy.optimize.root, give the solution to ad.implicit, or {_LEAVE}"
    advice = f"write it in other functions, give it a rule with ad.primitive, or {_LEAVE}"
    if package == "scipy" and not os.environ.get("SCIPY_ARRAY_API"):
        return f"{advice}. Many of SciPy's functions differentiate if SCIPY_ARRAY_API=1 is set before it is imported"
    return advice


def package_call() -> str | None:
    """The name of the function, of SciPy or its like, that the user's code is calling now; or None."""
    entered = _frames()[0]
    return next(filter(None, map(_public_name, entered)), _module_of(entered[0])[0]) if entered else None


def _way_out(asker: str, to_array: bool) -> tuple[str, str]:
    """For a conversion that is under way, to an array or else to a number: the user's call, and its replacement."""
    name, frame = package_call(), _frames()[1]
    if name is not None and not name.startswith("numpy"):
        return name, replacement_of(name)
    if frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("STORE_SUBSCR", "STORE_SLICE"):
        return "writing y[i] = x into a NumPy array", "make y with np.zeros_like(x) or np.zeros(shape, like=x)"
    if to_array or name is not None:
        advice = "use ad.numpy's array, asarray, full, r_ or c_, which take tracked values and lists of them"
        return name or asker, f"{advice}; or {_LEAVE}"
    return asker, "use NumPy's functions, such as np.exp for math.exp; or leave the tape on purpose with .item()"


def lost_gradient(asker: str, to_array: bool) -> str:
    """The message for such a conversion of a tracked tensor."""
    call, replacement = _way_out(asker, to_array)
    message, frame = f"{call} would drop the gradient of a tensor: {replacement}", _frames()[1]
    _latest.refusal = frame and ((id(frame), frame.f_lasti), message)
    if call in _BRACKETING and asker != "isnan" and not levels() and not mode.differentiating:
        # For a bound, their C code raises "Unable to parse arguments" instead, and no transform is there to undo that.
        warnings.warn(message, stacklevel=2)
    return message


def unmasked(function: Callable, *args: Any) -> Any:
    """`function(*args)`. Where NumPy or SciPy replaces the error of a conversion by its own, ours comes back."""
    _latest.refusal = None
    try:
        return function(*args)
    except Exception as error:
        place, message = _latest.refusal or (None, "")
        entry = error.__traceback__
        while entry is not None and (id(entry.tb_frame), entry.tb_lasti) != place:
            entry = entry.tb_next
        if entry is None or message in str(error):
            raise
        raise TypeError(message).with_traceback(error.__traceback__) from None

"""Which line of the model is running, for messages, and whether that line only checks its input."""

import ast
import functools
import linecache
import sys
from pathlib import PurePath
from types import FrameType
from typing import Any

from autodiff import marks
from autodiff.ops import overriding

_HERE = PurePath(__file__).parent


class ExportError(RuntimeError):
    """The model cannot be written as an ONNX graph that computes the same."""


def call_model(model: Any, args: tuple, kwargs: dict) -> Any:
    """Call the model. The frames inside this one are the model's."""
    return model(*args, **kwargs)


@functools.cache
def _lies_in(file: str, folder: PurePath) -> bool:
    return PurePath(file).is_relative_to(folder)


def _is_the_models(file: str) -> bool:
    return not (_lies_in(file, _HERE) or file == overriding.__file__ or marks.is_standard_library(file))


def model_frames() -> list[FrameType]:
    """The model's running frames, innermost first, without the exporter's own and those that only pass a call on."""
    frames, frame = [], sys._getframe(1)
    while frame.f_back is not None and frame.f_code is not call_model.__code__:
        if _is_the_models(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def users_line() -> str:
    """The innermost line of the user's code, or in one of the library's models, the innermost above the ops."""
    places = [(frame.f_code.co_filename, frame.f_lineno) for frame in model_frames()]
    above_ops = [place for place in places if not _lies_in(place[0], _HERE.parent)]
    own = [place for place in above_ops if marks.trust_in(place[0]) is None]
    for file, number in own or above_ops or places:
        text = linecache.getline(file, number).strip()
        return f"{file}:{number}" + (f" (`{text}`)" if text else "")
    return "the model's result"


@functools.lru_cache(maxsize=256)
def _lines_of_checks(file: str) -> frozenset[int]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the file has changed since it was imported
        return frozenset()
    tests = [
        node.test
        for node in ast.walk(tree)
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise))
    ]
    return frozenset(line for test in tests for line in range(test.lineno, (test.end_lineno or test.lineno) + 1))


def is_check(frame: FrameType) -> bool:
    """Whether a frame is testing the condition of an `assert`, or of an `if` that ends in `raise`."""
    return frame.f_lineno in _lines_of_checks(frame.f_code.co_filename)

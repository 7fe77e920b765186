"""The commands `tapegrad` and `python -m autodiff`."""

import builtins
import os
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from autodiff.compat.alias import as_torch

USAGE = """\
usage: tapegrad [-q] [PYTHON'S OPTIONS] (SCRIPT | -m MODULE | -c CODE | - | COMMAND) [ARGUMENT ...]

Run a Python program, as `python` would, in which `import torch` gives tapegrad.
A COMMAND, such as torchrun, accelerate or bash, passes that on to each Python that it starts.
`python -m autodiff` is the same command.

  -q, --quiet    leave out the line that says so
  -V, --version  print tapegrad's version
  -h, --help     print this text"""
# Those of Python's options that take no value, or have it attached. -E, -I and -S would keep the alias from children.
_PYTHON_OPTION = re.compile(r"-([bBdOPsuv]+|[WX].+)")


def main() -> None:
    """Run the program that `sys.argv` names."""
    arguments = sys.argv[1:]
    quiet = arguments[:1] in (["-q"], ["--quiet"])
    first, *rest = arguments[quiet:] or [""]
    if first in ("-h", "--help", "-V", "--version"):
        print(USAGE if first in ("-h", "--help") else f"tapegrad {sys.modules['autodiff'].__version__}")
        return
    options, program = _split_options([first, *rest])
    if options:
        _become([sys.executable, *options, "-m", "autodiff", *arguments[:quiet], *program])
    if not first or (first.startswith("-") and first != "-" and not (first in ("-m", "-c") and rest)):
        _fail(f"expected a script, -m MODULE or -c CODE{f', got {first!r}' if first else ''}\n{USAGE}")
    if first == "torchrun":  # the command comes with PyTorch, which need not be installed
        first, rest = "-m", ["torch.distributed.run", *rest]
    is_command = not first.startswith("-") and not os.path.exists(first)
    if is_command and not shutil.which(first):
        _fail(f"can't open file {first!r}: no such file or command")
    as_torch(quiet=quiet)
    if is_command:
        _become([first, *rest])
    # As under `python`, the program owns `__main__` until the process ends, so pickles and spawned workers find it.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    try:
        _run(first, rest, vars(module))
    except Exception as error:
        _report(error)
        sys.exit(1)


def _split_options(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The leading arguments that are options of Python itself, and the others."""
    count = 0
    while count < len(arguments) and (arguments[count] in ("-W", "-X") or _PYTHON_OPTION.fullmatch(arguments[count])):
        count += 2 if arguments[count] in ("-W", "-X") else 1
    return arguments[:count], arguments[count:]


def _become(command: list[str]) -> NoReturn:
    """Run a command in place of this process, or as its child on Windows, which cannot do that."""
    if sys.platform != "win32":
        os.execvp(command[0], command)
    sys.exit(subprocess.call(command))


def _run(first: str, rest: list[str], namespace: dict) -> None:
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` itself calls
    if first == "-m":
        _begin(os.getcwd(), ["-m", *rest[1:]])
        run_module(rest[0])
    elif first == "-":
        _begin("", ["-", *rest])
        exec(compile(sys.stdin.buffer.read(), "<stdin>", "exec"), namespace)
    elif first == "-c":
        _begin("", ["-c", *rest[1:]])
        exec(compile(rest[0], "<string>", "exec"), namespace)
    elif pkgutil.get_importer(first) is not None:  # a folder or an archive with a `__main__.py`
        _begin(os.path.abspath(first), [first, *rest], always=True)
        run_module("__main__", alter_argv=False)
    else:
        _begin(os.path.dirname(os.path.realpath(first)), [first, *rest])
        file = os.path.abspath(first)
        loader = SourceFileLoader("__main__", file)
        namespace.update(__file__=file, __loader__=loader, __cached__=None)
        exec(loader.source_to_code(loader.get_data(file), file), namespace)


def _begin(folder: str, arguments: list[str], always: bool = False) -> None:
    """Give the program the arguments and the first place to import from that `python` would."""
    sys.argv[:] = arguments
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _report(error: Exception) -> None:
    """Print an error of the program, without the frames of this file."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def _fail(message: str) -> None:
    print(f"tapegrad: {message}", file=sys.stderr)
    sys.exit(2)

"""Two more Python processes, in which tests run functions: one has the alias, and the other has the real PyTorch.

Each starts at its first call and serves the whole run, so a function must put back any global setting that it changes.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import traceback
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


class Interpreter:
    def __init__(self, kind):
        self.kind, self.process = kind, None
        atexit.register(self.stop)

    def call(self, function, /, *args, **kwargs):
        """The result of a function from the top level of a module. All that crosses over is pickled."""
        request = pickle.dumps((function, args, kwargs))
        if self.process is None:
            command = [sys.executable, "-m", "tests.interpreters", self.kind]
            self.process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            outcome, value = pickle.load(self.process.stdout)
        except BaseException:
            self.process.kill()
            self.stop()
            raise
        if outcome == "skipped":
            pytest.skip(value)
        if outcome == "failed":
            pytest.fail(f"in the {self.kind} interpreter:\n{value}", pytrace=False)
        return pickle.loads(value)

    def stop(self):
        if self.process is not None:
            with contextlib.suppress(OSError), self.process:
                self.process = None


aliased, real = Interpreter("aliased"), Interpreter("real")


def serve(kind):
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if kind == "aliased":
        import autodiff

        autodiff.as_torch(quiet=True)
    else:  # torchvision's compiled ops need another build of PyTorch
        sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")
    while requests.peek(1):
        try:
            function, args, kwargs = pickle.loads(pickle.load(requests))
            reply = "passed", pickle.dumps(function(*args, **kwargs))
        except pytest.skip.Exception as skipped:
            reply = "skipped", str(skipped)
        except (Exception, SystemExit, pytest.fail.Exception):
            reply = "failed", traceback.format_exc()
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1])

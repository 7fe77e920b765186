"""Scripts that use the kernels in a fresh process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from autodiff import kernels

PREAMBLE = """
import atexit, os, signal, sys, threading, time
import numpy as np
from autodiff import kernels
from autodiff.kernels import cores

initial_threads = cores.get_num_threads()
cores.set_num_threads(2)
x = np.arange(400_000, dtype=np.float32).reshape(500, 800)

def work(shift=0):
    assert (kernels.contiguous((x + shift).T) == x.T + shift).all()

def workers():
    return sum(thread.name.startswith("tapegrad") for thread in threading.enumerate())
"""


def run(script, cache, **variables):
    """What a script that succeeds prints: its output, and the lines of its error stream."""
    environment = {**os.environ, "TAPEGRAD_CACHE": str(cache), **variables}
    command, root = [sys.executable, "-c", PREAMBLE + textwrap.dedent(script)], Path(kernels.__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr.splitlines()

"""The compiler's cache and the thread pool, mostly from fresh processes."""

import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels import cores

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
COUNT_COMPILER_PASSES = """
from numba.core import event
with event.install_recorder("numba:run_pass") as passes:
    work()
print(len(passes.buffer))
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@pytest.fixture(autouse=True)
def guarded():
    """These tests are of the real allocator and the real division of work."""
    threads = cores.get_num_threads()
    yield
    cores.set_num_threads(threads)


def run(script, cache, **variables):
    """What a script that succeeds prints: its output, and the lines of its error stream."""
    environment = {**os.environ, "TAPEGRAD_CACHE": str(cache), **variables}
    command, root = [sys.executable, "-c", PREAMBLE + textwrap.dedent(script)], Path(kernels.__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr.splitlines()


@pytest.fixture(scope="module")
def first_runs(tmp_path_factory):
    """A cache folder, and what two processes printed that filled it at the same time."""
    folder = tmp_path_factory.mktemp("cache")
    with ThreadPoolExecutor(2) as threads:
        return folder, list(threads.map(run, [COUNT_COMPILER_PASSES] * 2, [folder] * 2))


@pytest.fixture
def cache(first_runs, tmp_path):
    return shutil.copytree(first_runs[0], tmp_path / "cache")


def test_first_runs_print_one_line_and_a_later_one_compiles_nothing(first_runs):
    folder, printed = first_runs
    assert any(int(passes) and errors for passes, errors in printed)
    assert all(len(errors) <= 1 and all(str(folder) in line for line in errors) for _, errors in printed)
    assert run(COUNT_COMPILER_PASSES, folder) == ("0", [])


def test_files_that_were_cut_short_are_made_again(cache):
    for pattern in ("*drive*.py", "*serve*.nbi", "*close*.nbc"):
        (path,) = cache.rglob(pattern)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert len(run("work()", cache)[1]) == 1
    assert run(COUNT_COMPILER_PASSES, cache) == ("0", [])


def test_an_unwritable_folder_gives_way_to_a_temporary_one(tmp_path):
    # Permissions would not stop an administrator; a file in the way does.
    (tmp_path / "file").touch()
    _, errors = run("cores.set_num_threads(1); work()", tmp_path / "file" / "cache", TMPDIR=str(tmp_path))
    assert len(errors) == 1 and str(tmp_path / "tapegrad-") in errors[0]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_threads_that_all_make_the_first_call_share_one_pool(cache):
    script = """
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(60)))
    print(workers())
    """
    assert run(script, cache) == ("1", [])


def test_concurrent_callers_get_the_same_bits(rng):
    cores.set_num_threads(3)
    pairs = [rng.standard_normal((2, size, size), np.float32) for size in (20, 90, 150, 201)]
    wanted = [kernels.matmul(a, b.T) for a, b in pairs]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda pair: kernels.matmul(pair[0], pair[1].T), pairs * 100))
    assert all(np.array_equal(got, want) for got, want in zip(results, wanted * 100, strict=True))


@posix_only
def test_children_forked_beside_a_busy_thread_work(cache):
    script = """
    def forever():
        while True:
            work(1)

    threading.Thread(target=forever, daemon=True).start()
    for pause in (0.05, 0.1, 0.02, 0.02):  # The first forks come while the thread imports Numba.
        time.sleep(pause)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            work(2)
            sys.exit(workers() != 1)
        assert os.waitpid(child, 0)[1] == 0
        work(3)
    """
    assert run(script, cache, PYTHONWARNINGS="ignore::DeprecationWarning") == ("", [])


@posix_only
def test_ctrl_c_during_imports_compilation_and_kernels(tmp_path):
    script = """
    interrupts = 0
    for delay in np.linspace(0.05, 0.001, 40):
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            while True:
                work(delay.item())
        except KeyboardInterrupt:
            interrupts += 1
    work()
    print(interrupts, workers(), signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    output, errors = run(
        f"signal.signal(signal.SIGINT, signal.default_int_handler)\n{textwrap.dedent(script)}", tmp_path
    )
    assert output == "40 1 True" and len(errors) == 1


def test_kernels_still_work_while_the_interpreter_exits(cache):
    script = """
    @atexit.register
    def after_the_pool_has_stopped():
        cores.set_num_threads(4)
        work(5)
        print(workers())

    work()
    time.sleep(0.05)
    """
    assert run(script, cache) == ("0", [])


def test_kernels_work_where_no_thread_can_start(monkeypatch, rng):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("threading.Thread.start", refuse)
    cores.set_num_threads(cores.MOST_THREADS)
    x = rng.standard_normal((2100, 2100), np.float32)
    assert np.array_equal(kernels.contiguous(x.T), x.T)


def test_the_thread_count_follows_the_environment_and_the_setter(cache):
    script = """
    counts = [initial_threads]
    for count in (1, np.int64(4), 2):
        cores.set_num_threads(count)
        work(int(count))
        counts += cores.get_num_threads(), workers()
    print(*counts)
    """
    assert run(script, cache, OMP_NUM_THREADS="1") == ("1 1 0 4 3 2 3", [])


@pytest.mark.parametrize("count", [0, -1, 2.0, "2", None, True, cores.MOST_THREADS + 1])
def test_a_bad_thread_count_changes_nothing(count):
    before = cores.get_num_threads()
    with pytest.raises(ValueError, match=f"set_num_threads.*{count}"):
        cores.set_num_threads(count)
    assert cores.get_num_threads() == before

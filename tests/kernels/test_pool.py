"""The thread pool, mostly from fresh processes."""

import os
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels import cores
from tests.kernels import probes
from tests.kernels.processes import run

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@pytest.fixture(autouse=True)
def guarded():
    """These tests are of the real allocator and the real division of work."""
    threads = cores.get_num_threads()
    yield
    cores.set_num_threads(threads)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """A folder that holds the kernels of `work`, and that of templates, which callers need if several plan at once."""
    folder = tmp_path_factory.mktemp("cache")
    run("work(); [kernels.contiguous(x[n:].T) for n in range(9)]", folder)
    return folder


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


@pytest.mark.parametrize("threads", [2, 3, 7, 22])
def test_each_part_runs_once_and_after_the_launch_before(threads, rng):
    assert probes.check(threads, rng.integers(1, 3 * threads, 100).tolist(), seconds=0.05) <= threads


@pytest.mark.parametrize("spins", [0, 20])
def test_no_wake_up_is_lost(cache, spins):
    """Threads sleep at nearly every turn. Where all parts wait for each other, one that sleeps on hangs the launch."""
    script = f"""
    kernels.tuning.SPINS = kernels.tuning.IDLE_SPINS = {spins}
    from tests.kernels.probes import check

    if hasattr(signal, "setitimer"):  # Signals must not end a sleep early.
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)
    rng = np.random.default_rng(0)
    # Runs of serial launches leave gaps of many lengths, so that some launches come just as the worker gives up.
    check(2, [parts for gap in range(40) for parts in [2] + [1] * gap], waiting=(0, 2), seconds=0.3)
    for threads in (2, 7, 23):
        launches = [threads, *rng.integers(1, threads + 1, 50).tolist()]
        print(check(threads, launches, waiting=(0, threads), seconds=0.05))
        check(threads, rng.integers(1, 3 * threads, 50).tolist(), seconds=0.05)
    """
    assert run(script, cache)[0].split() == ["2", "7", "23"]


def test_others_take_the_share_of_a_thread_that_is_held_up(cache):
    script = """
    from tests.kernels.probes import check

    print(*(check(2, [16] * 3, waiting=(part, part + 1)) for part in (0, 8)))
    """
    assert run(script, cache)[0] == "2 2"


def test_the_caller_finishes_alone_if_no_worker_comes(cache):
    script = """
    from tests.kernels.probes import check

    threading.Thread.run = lambda thread: None
    print(check(64, [64, 200, 5, 64]))
    """
    assert run(script, cache)[0] == "1"


@pytest.mark.parametrize("ending", ["time.sleep(0.1)", "threading.Thread(target=forever, daemon=True).start()"])
def test_many_workers_end_with_the_interpreter_asleep_or_at_work(cache, ending):
    script = f"""
    from tests.kernels.probes import check

    def forever():
        check(64, [64] * 20, seconds=1000)

    atexit.register(lambda: print(workers()))
    print(check(64, [64], waiting=(0, 64)))
    {ending}
    time.sleep(0.02)
    """
    assert run(script, cache)[0].split() == ["64", "0"]


@posix_only
def test_children_forked_beside_a_busy_thread_work(cache):
    script = """
    def forever():
        while True:
            work(1)

    threading.Thread(target=forever, daemon=True).start()
    for pause in (0.05, 0.1, 0.02, 0.02):  # The first forks come while the thread loads its kernels.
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
    assert run(script, cache, OMP_NUM_THREADS="1 ,2") == ("1 1 0 4 3 2 3", [])


@pytest.mark.parametrize("count", [0, -1, 2.0, "2", None, True, cores.MOST_THREADS + 1])
def test_a_bad_thread_count_changes_nothing(count):
    before = cores.get_num_threads()
    with pytest.raises(ValueError, match=f"set_num_threads.*{count}"):
        cores.set_num_threads(count)
    assert cores.get_num_threads() == before

"""The cache of compiled kernels: what it keeps, when it compiles again, and what it survives."""

import errno
import io
import os
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from autodiff.kernels.cpu.jit import cache as cache_module
from autodiff.kernels.cpu.jit.cache import Cache
from autodiff.kernels.cpu.jit.fingerprints import fingerprint
from tests.kernels.processes import run

SUM = """
import hashlib
import autodiff as ad
work()
print(hashlib.sha256((ad.tensor(x) * 1e-5).exp().sum(0).numpy().tobytes()).hexdigest(), "numba" in sys.modules)
"""


@pytest.fixture(scope="module")
def first_runs(tmp_path_factory):
    """Two processes that fill one cache at the same time: its folder, and what each printed."""
    folder = tmp_path_factory.mktemp("cache")
    with ThreadPoolExecutor(2) as threads:
        return folder, list(threads.map(run, [SUM] * 2, [folder] * 2))


@pytest.fixture
def filled(first_runs, tmp_path):
    """A copy of that cache, and the hash of the result."""
    folder, ((output, _), _) = first_runs
    return shutil.copytree(folder, tmp_path / "cache"), output.split()[0]


def stored(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def test_first_runs_print_one_line_at_most_and_leave_no_drafts(first_runs):
    folder, results = first_runs
    (inner,) = folder.iterdir()
    line = f"tapegrad: compiling kernels for this CPU; later runs load them from {inner}"
    assert sorted(errors for _, errors in results) in ([[], [line]], [[line], [line]])
    assert {path.suffix for path in stored(folder)} == {".o"}


def test_a_later_run_gives_the_same_bits_without_numba(filled):
    folder, bits = filled
    before = stored(folder)
    assert run(SUM, folder) == (f"{bits} False", [])
    assert stored(folder) == before


def test_damaged_files_are_made_again(filled):
    folder, bits = filled
    paths = list(stored(folder))
    other = paths[-1].read_bytes()
    damages = [lambda code: b"", lambda code: code[:-1], lambda code: code[:99] + b"\xff" + code[100:], lambda _: other]
    assert len(paths) > len(damages)
    for path, damage in zip(paths, damages, strict=False):
        path.write_bytes(damage(path.read_bytes()))
    assert run(SUM, folder)[0] == f"{bits} True"
    assert run(SUM, folder) == (f"{bits} False", [])


def test_kernels_compile_from_a_zip_archive_while_another_thread_imports_numba(tmp_path):
    root = Path(cache_module.__file__).parents[4]
    with zipfile.ZipFile(tmp_path / "tapegrad.zip", "w") as archive:
        for path in (root / "autodiff").rglob("*.py"):
            archive.write(path, path.relative_to(root))
    script = """if True:
        import sys, concurrent.futures, importlib
        sys.path.insert(0, "tapegrad.zip")
        import autodiff as ad
        from autodiff.kernels.cpu import jit
        assert "tapegrad.zip" in jit.__file__
        importing = concurrent.futures.ThreadPoolExecutor().submit(importlib.import_module, "numba")
        assert ad.ones(10_000).sum().item() == 10_000 and importing.result().njit
    """
    environment = os.environ | {"TAPEGRAD_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.large
def test_precompile_fails_if_it_cannot_store(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {"TAPEGRAD_CACHE": str(tmp_path / "file")}
    command = [sys.executable, "-m", "autodiff.nn.precompile"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "cannot keep kernels" in done.stderr


@pytest.mark.large
def test_a_model_of_other_sizes_compiles_nothing_after_precompile(tmp_path):
    run("import runpy; runpy.run_module('autodiff.nn.precompile', run_name='__main__')", tmp_path)
    script = """
    import autodiff as ad, nn, optim
    layers = nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 40, 3), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(40 * 15 * 15, 7))
    nn.functional.cross_entropy(model(ad.randn(20, 3, 34, 34)), ad.randint(7, (20,))).backward()
    optim.Adam(model.parameters()).step()
    """
    assert run(script, tmp_path) == ("", [])


def test_a_folder_that_cannot_be_made_costs_only_the_compilation(tmp_path):
    (tmp_path / "file").touch()
    output, errors = run("work(); print('done')", tmp_path / "file" / "cache")
    assert output == "done" and len(errors) == 2 and "TAPEGRAD_CACHE can name another folder" in errors[1]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_full_disk_leaves_no_part_of_a_file(tmp_path):
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)); work(); print('done')"
    output, errors = run(script, tmp_path)
    assert output == "done" and "cannot keep kernels" in errors[1] and not stored(tmp_path)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TAPEGRAD_CACHE", str(tmp_path))
    monkeypatch.setattr(cache_module, "_said", set())
    return Cache("a" * 64)


def aged(path, days):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.utime(path, (time.time() - days * 24 * 3600,) * 2)
    return path


def test_a_read_only_cache_is_used_in_silence(cache, monkeypatch, capsys):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    cache.write("tapegrad_old", b"code")
    path = aged(cache.folder / "tapegrad_old.o", 400)
    # Permissions would not stop root, as whom containers often run.
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(Path, "unlink", refuse)
    monkeypatch.setattr(cache_module, "_KEPT_FILES", 0)
    cache.prune()
    assert cache.read("tapegrad_old") == b"code" and path.exists() and not capsys.readouterr().err


@pytest.mark.parametrize("error", [PermissionError, FileNotFoundError])
def test_a_folder_that_cannot_be_listed_and_a_closed_stream_stop_nothing(cache, monkeypatch, error):
    def refuse(*args):
        raise error

    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(Path, "glob", refuse)
    monkeypatch.setattr(sys, "stderr", closed)
    cache.announce()
    cache.write("tapegrad_new", b"code")
    assert cache.read("tapegrad_new") == b"code" and not cache.has_lost_code


@pytest.mark.skipif(os.name != "posix", reason="Windows finds the home in other variables")
def test_a_tilde_means_the_home_and_never_names_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TAPEGRAD_CACHE", "~/kernels")
    assert Cache("a" * 64).folder.parent == tmp_path / "home" / "kernels"
    monkeypatch.setattr(os.path, "expanduser", os.fspath)  # as for a user with no home
    homeless = Cache("a" * 64)
    homeless.write("tapegrad_new", b"code")
    assert homeless.has_lost_code and not list(tmp_path.iterdir())


def test_the_files_of_an_old_image_outlast_a_compilation(cache):
    path = aged(cache.folder / "tapegrad_not_read_yet.o", 400)
    cache.announce()
    assert path.exists()


def test_pruning_takes_only_our_files_that_no_run_has_read_for_a_month(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "_KEPT_FILES", 1)
    cache.write("tapegrad_used", b"code")
    kept = [aged(cache.folder / "tapegrad_used.o", 40), aged(tmp_path / ("b" * 16) / "tapegrad_recent.o", 29)]
    kept += [aged(tmp_path / name, 400) for name in ("c" * 16 + "/notes.txt", "tapegrad_x.o", "mine/tapegrad_x.o")]
    aged(cache.folder / "tapegrad_unused.o", 31)
    for name in ("tapegrad_sum_0.py", "__pycache__/tapegrad_sum_0.entry-3.py311.nbi"):  # as version 0.1 wrote them
        aged(tmp_path / ("d" * 16) / name, 31)
    assert cache.read("tapegrad_used") == b"code"
    cache.prune()
    assert list(stored(tmp_path)) == sorted(kept) and not (tmp_path / ("d" * 16)).exists()


SOURCE = '''
from typing import NamedTuple
from autodiff.kernels.cpu.jit import helper, kernel
from autodiff.kernels.cpu.simd.emitters import emitter

STEP, UNUSED = 4, 5

class Span(NamedTuple):
    start: int
    stop: int

@emitter
def doubled(builder, x):
    return x + x

def shifting(shift):
    return helper(lambda x: x + shift)

shifted = shifting(7)

@helper
def inner(x, scale=3):
    """Scale a number."""
    return doubled(x) * scale + STEP  # and step

@kernel
def edited(part, parts, out):
    out[part] = shifted(inner(Span(part, parts).start))

@kernel
def bystander(part, parts, out):
    out[part] = parts
'''


def fingerprints(source):
    exec(source, namespace := {"__name__": "kernels_of_a_user"})
    return fingerprint(namespace["edited"]), fingerprint(namespace["bystander"])


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("* scale + STEP", "* scale - STEP", True),
        ("= 4, 5", "= 8, 5", True),
        ("= 4, 5", "= 4.0, 5", True),
        ("x + x", "x * x", True),
        ("shifting(7)", "shifting(8)", True),
        ("scale=3", "scale=2", True),
        ("start: int\n    stop: int", "stop: int\n    start: int", True),
        ("= 4, 5", "= 4, 6", False),
        ("# and step", "", False),
        ("Scale a number.", "Multiply.", False),
        ("STEP, UNUSED", "\n\ndef unrelated(): pass\nSTEP, UNUSED", False),
    ],
)
def test_an_edit_recompiles_only_the_kernels_that_it_changes(old, new, matters):
    assert SOURCE.count(old) == 1
    (edited, bystander), after = fingerprints(SOURCE), fingerprints(SOURCE.replace(old, new))
    assert (after[0] != edited, after[1] != bystander) == (matters, False)


def test_a_value_whose_changes_would_go_unnoticed_is_refused():
    with pytest.raises(TypeError, match="whose changes the cache could not notice"):
        fingerprints(SOURCE.replace("= 4, 5", "= object(), 5"))

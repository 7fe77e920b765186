"""Whose code something is depends on the library's marks, whatever its module is called."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import autodiff as ad
from autodiff import marks
from autodiff.core.op import OPS

NAMES = ["optim", "optim.fused", "nn.functional", "autodiff.mine"]


def module_named(name, source):
    namespace = {"__name__": name, "__file__": f"/project/{name.replace('.', '/')}.py", "ad": ad}
    exec(source, namespace)
    return namespace


@pytest.mark.parametrize("name", NAMES)
def test_compile_watches_a_users_module_with_one_of_our_names(name):
    mine = module_named(name, "scale = 2.0\ndef scaled(x): return x * scale")
    compiled = ad.compile(mine["scaled"], fullgraph=True)
    assert [compiled(ad.ones(1)).item() for _ in range(3)] == [2, 2, 2]
    mine["scale"] = 3.0
    assert compiled(ad.ones(1)).item() == 3


def test_a_module_whose_name_starts_as_numpys_does_is_not_numpys():
    helpers = module_named("numpy_helpers", "def doubled(x): return x * 2")
    doubled = helpers["doubled"]
    compiled = ad.compile(lambda x: doubled(x), fullgraph=True)
    assert [compiled(ad.ones(1)).item() for _ in range(3)] == [2, 2, 2]


@pytest.mark.parametrize("name", NAMES)
def test_an_op_in_such_a_module_is_not_built_in(name):
    before = dict(OPS)
    mine = module_named(name, "@ad.elementwise(x=lambda g: 3 * g)\ndef exp(x): return 3 * x")
    assert mine["exp"](ad.ones(1)).item() == 3
    assert before == OPS


def test_a_wrapper_does_not_inherit_the_mark_of_a_transform():
    gradient = ad.grad(ad.sin)
    assert marks.is_transform(gradient)
    assert not marks.is_transform(functools.wraps(gradient)(lambda x: gradient(x)))


def test_the_library_is_no_third_party_where_it_is_installed(tmp_path):
    for folder in (tmp_path / "site-packages", tmp_path / "dist-packages"):
        assert marks.is_third_party(str(folder / "ours" / "layers.py"))
        marks.library(str(folder / "ours" / "__init__.py"), trusted=False)
        assert not marks.is_third_party(str(folder / "ours" / "layers.py"))
        assert marks.is_third_party(str(folder / "scipy" / "special.py"))
    # On Windows, `site` lists the prefix too, and `python -m venv .` makes that the user's own folder.
    assert not marks.is_third_party(str(Path(sys.prefix, "train.py")))


def test_the_standard_library_is_neither_its_neighbours_nor_its_namesakes():
    folder = Path(dataclasses.__file__).parent
    assert all(map(marks.is_standard_library, [json.dumps.__code__.co_filename, json.__file__, "<frozen os>"]))
    others = [folder / "site-packages" / "json.py", f"{folder}-project/json.py", "/project/json.py", "<stdin>"]
    assert not any(marks.is_standard_library(str(file)) for file in others)


COPYING = """
import copy, types, autodiff as ad
assert "standard" in copy.__file__
settings = types.SimpleNamespace(scale=2)
ad.compile(lambda x: x * 2)(ad.ones(1))  # what this imports adds to the tables that `copy` reads
ad.compile(lambda x: x * copy.copy(settings).scale, fullgraph=True)(ad.ones(1))
"""


@pytest.mark.skipif(os.name != "posix", reason="needs a symbolic link")
def test_compile_finds_the_standard_library_where_imports_find_it(tmp_path):
    """As under Homebrew, whose `sysconfig` names the same folder through a link."""
    (tmp_path / "standard").symlink_to(Path(dataclasses.__file__).parent)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "standard")}
    subprocess.run([sys.executable, "-c", COPYING], cwd=Path(ad.__file__).parents[1], env=environment, check=True)


# The write moves x to a copy, since `exp` has yet to read it. A new process has not loaded the kernel for that.
_FIRST_COPY = """
import autodiff as ad
x = ad.randn(512, 256)
ad.compile(lambda x: ((x * 2).exp(), x.add_(1)), fullgraph=True)(x)
"""


def test_loading_a_kernel_during_a_recording_is_no_obstacle():
    subprocess.run([sys.executable, "-c", _FIRST_COPY], check=True)

"""Whose code something is depends on the library's marks, whatever its module is called."""

import functools
from pathlib import Path

import pytest

import autodiff as ad
import nn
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


def test_the_library_is_no_third_party_where_it_is_installed(monkeypatch):
    root = Path(ad.__file__).parents[1]
    monkeypatch.setattr(marks, "_INSTALLED", (str(root),))
    assert marks.is_third_party(str(root / "scipy" / "special.py"))
    assert not marks.is_third_party(nn.__file__) and not marks.is_third_party("/project/optim.py")

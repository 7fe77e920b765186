"""However a function comes by an outside value, its compiled form gives what it gives.

Each idiom is an expression for a number in the module of `world.py`. The tests change one such number at a time.
"""

import sys
import types

import numpy as np
import pytest

import autodiff as ad
from autodiff.compiler.compiled import EagerWarning
from tests.compiler.idioms import IDIOMS
from tests.compiler.world import WORLD


@pytest.fixture
def world(monkeypatch):
    """The globals of a new module that holds outside state of many kinds."""
    monkeypatch.setenv("TAPEGRAD_TEST_SCALE", "2")
    monkeypatch.setitem(sys.modules, "settings", None)
    monkeypatch.setitem(sys.modules, "world", module := types.ModuleType("world"))
    monkeypatch.setattr(ad.Tensor, "halved", None, raising=False)
    exec(compile(WORLD, "world.py", "exec"), vars(module))
    return vars(module)


def idioms(group):
    return [(change, read) for change, groups in IDIOMS.items() for read in groups[group]]


def distinct_results(world, change, function, compiled):
    """How many results there are in three states. In each, two calls of the compiled function must give the same."""
    seen = set()
    for world["new"] in (None, 3.0, 5.0):
        if world["new"]:
            exec(change, world)
        for _ in range(2):
            want = function(ad.ones((), dtype=ad.float64)).item()
            np.testing.assert_allclose(compiled(ad.ones((), dtype=ad.float64)).item(), want, rtol=1e-6)
            seen.add(want)
    return len(seen)


@pytest.mark.parametrize("change, read", idioms(0))
def test_a_replay_follows(change, read, world):
    function = eval(f"lambda x: x * ({read})", world)
    assert distinct_results(world, change, function, ad.compile(function, fullgraph=True)) == 3


@pytest.mark.parametrize("change, read", idioms(1))
def test_what_cannot_be_watched_runs_eagerly(change, read, world):
    function = eval(f"lambda x: x * ({read})", world)
    with pytest.warns(EagerWarning):
        assert distinct_results(world, change, function, ad.compile(function)) == 3


@pytest.mark.parametrize(
    "name, expression", [("__add__", "x + 1"), ("__rmul__", "2 * x"), ("__neg__", "-x"), ("__getitem__", "x[0] * 2")]
)
def test_a_replaced_operator_is_followed(name, expression, monkeypatch):
    function, x = eval(f"lambda x: {expression}"), ad.ones(1)
    compiled = ad.compile(function, fullgraph=True)
    before = compiled(x).item()
    monkeypatch.setattr(ad.Tensor, name, lambda x, *other: x.mul(7))
    assert compiled(x).item() == function(x).item() != before


# Ways to run a function that reads, given what compiles it.
SETTINGS = {
    "layer": "wrap(in_a_layer(read))",
    "transform": "wrap(in_a_transform(read))",
    "body": "wrap(in_a_body(read))",
    "hook": "wrap(slope_of(in_a_hook(read)))",
    "rule": "wrap(slope_of(in_a_rule(read)))",
    "later rule": "slope_of(wrap(in_a_rule(read)))",
}


def random_cases(count, seed, marks=()):
    rng, every = np.random.default_rng(seed), idioms(0) + idioms(1)
    picks = zip(rng.integers(len(every), size=(count, 2)), rng.choice(list(SETTINGS), count), strict=True)
    return [pytest.param(every[i], every[j], setting, marks=marks) for (i, j), setting in picks]


@pytest.mark.filterwarnings("ignore::autodiff.compiler.compiled.EagerWarning")
@pytest.mark.parametrize("first, second, setting", random_cases(20, 0) + random_cases(600, 1, pytest.mark.large))
def test_two_idioms_in_any_setting(first, second, setting, world):
    world["read"] = eval(f"lambda: ({first[1]}) + 0 * ({second[1]})", world)
    function, compiled = (eval(SETTINGS[setting], world, {"wrap": wrap}) for wrap in (lambda f: f, ad.compile))
    distinct_results(world, first[0], function, compiled)

"""A compiled function follows every change to the Python state that it reads, or says why it cannot."""

import contextlib
import contextvars
import dataclasses
import functools
import gc
import math
import random
import time
import types

import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff.compiler import compiled as compiler
from autodiff.compiler.compiled import EagerWarning

SCALE = 2.0
X = np.arange(3, dtype=np.float32)


@dataclasses.dataclass
class Settings:
    scale: float = 2.0
    shared = 2.0

    @property
    def doubled(self):
        return self.scale * 2

    def times(self, x):
        return (x * self.scale).sum()


class Slotted:
    __slots__ = ("scale",)


def global_value(patch):
    return lambda x: x * SCALE, lambda: patch.setitem(globals(), "SCALE", 3.0)


def cell(patch):
    scale = 2.0

    def change():
        nonlocal scale
        scale = 3.0

    return lambda x: sum([x * scale for _ in range(2)]), change


def attribute(read):
    def case(patch):
        settings = Settings()
        return lambda x: read(settings, x), lambda: setattr(settings, "scale", 3.0)

    return case


def class_attribute(read):
    return lambda patch: (lambda x: x * read(), lambda: patch.setattr(Settings, "shared", 3.0))


def slot(patch):
    holder = Slotted()
    holder.scale = 2.0
    return lambda x: x * holder.scale, lambda: setattr(holder, "scale", 3.0)


def item(holder, key, read):
    return lambda patch: (lambda x: x * read(holder), lambda: holder.__setitem__(key, 3.0))


def member_of_class(name, replacement, in_base=False):
    def case(patch):
        class Base:
            def times(self, x):
                return x * 2

        class Layer(Base):
            offset = property(lambda self: 1)

            def __call__(self, x):
                return super().times(x) + self.offset

        layer = Layer()
        return lambda x: layer(x), lambda: setattr(Base if in_base else Layer, name, replacement)

    return case


class Options(dict):
    __getattr__ = dict.__getitem__
    offset = 1.0


def attribute_dict(patch):
    options = Options(scale=2.0)
    return lambda x: x * options.scale, lambda: options.update(scale=3.0)


def class_attribute_of_container(patch):
    options = Options()
    return lambda x: x + options.offset, lambda: patch.setattr(Options, "offset", 3.0)


def context_variable(patch):
    scale = contextvars.ContextVar("scale", default=2.0)
    return lambda x: x * scale.get(), lambda: scale.set(3.0)


def attribute_of_tensor(patch):
    w = ad.ones(3)
    return lambda x: x * getattr(w, "scale", 2.0), lambda: setattr(w, "scale", 3.0)


def absent_attribute(patch):
    holder = types.SimpleNamespace()
    return lambda x: x * getattr(holder, "scale", 2.0), lambda: setattr(holder, "scale", 3.0)


def method_inside_transform(patch):
    settings = Settings()
    return ad.grad(settings.times), lambda: setattr(settings, "scale", 3.0)


def partial_inside_transform(patch):
    table = {"scale": 2.0}
    return ad.grad(functools.partial(lambda t, x: (x * t["scale"]).sum(), table)), lambda: table.update(scale=3.0)


def patched_function(patch):
    return lambda x: x * math.sqrt(4), lambda: patch.setattr(math, "sqrt", math.log)


def default_argument(patch):
    scales = [2.0]
    return lambda x, scales=scales: x * scales[-1], lambda: scales.append(3.0)


def tensor(change):
    def case(patch):
        holder = types.SimpleNamespace(w=ad.ones(3))
        return lambda x: x * holder.w.detach(), lambda: change(holder)

    return case


def module(change):
    def case(patch):
        model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3)))
        return lambda x: model(x) * (2 if model.training else 3), lambda: change(model)

    return case


CHANGES = {
    "global": global_value,
    "cell": cell,
    "attribute": attribute(lambda s, x: x * s.scale),
    "property": attribute(lambda s, x: x * s.doubled),
    "method": attribute(lambda s, x: s.times(x)),
    "attribute of an item": attribute(lambda s, x: x * {0: s}[len(x) - 3].scale),
    "getattr": attribute(lambda s, x: x * getattr(s, "sca" + "le"[: len(x)])),
    "vars": attribute(lambda s, x: x * vars(s)["scale"]),
    "__dict__": attribute(lambda s, x: x * s.__dict__.get("scale")),
    "format": attribute(lambda s, x: x * float("{0.scale}".format(s))),  # noqa: UP030, UP032
    "repr": attribute(lambda s, x: x * float(repr(s)[-4:-1])),
    "class attribute": class_attribute(lambda: Settings.shared),
    "class attribute of a new object": class_attribute(lambda: Settings().shared),
    "operator": member_of_class("__call__", lambda self, x: -x),
    "property replaced": member_of_class("offset", property(lambda self: 5)),
    "super's method": member_of_class("times", lambda self, x: -x, in_base=True),
    "context variable": context_variable,
    "attribute of a tensor": attribute_of_tensor,
    "attribute dict": attribute_dict,
    "class attribute of a container": class_attribute_of_container,
    "slot": slot,
    "dict": item({"a": 2.0}, "a", lambda table: table["a"]),
    "absent key": item({}, "a", lambda table: table.get("a", 2.0)),
    "list": item([1.0, 2.0], 1, max),
    "array": item(np.ones(2), 1, lambda array: float(array.sum())),
    "absent attribute": absent_attribute,
    "method inside a transform": method_inside_transform,
    "partial inside a transform": partial_inside_transform,
    "patched function": patched_function,
    "default argument": default_argument,
    "tensor written": tensor(lambda holder: holder.w.mul_(2)),
    "tensor replaced": tensor(lambda holder: setattr(holder, "w", ad.full((3,), 5.0))),
    "tensor reshaped": tensor(lambda holder: setattr(holder.w, "data", ad.ones(2, 3))),
    "eval": module(lambda model: model.eval()),
    "layer added": module(lambda model: model[1].append(nn.Linear(3, 1))),
    "parameter replaced": module(lambda model: setattr(model[0], "bias", nn.Parameter(ad.ones(3)))),
    "hook": module(lambda model: model[0].register_forward_hook(lambda module, args, y: y + 1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changed_state_is_followed(name, monkeypatch):
    function, change = CHANGES[name](monkeypatch)
    compiled, x = ad.compile(function, fullgraph=True), ad.tensor(X)
    before = compiled(x).tolist()
    assert compiled(x).tolist() == before and len(compiled._entries) == 1
    change()
    assert function(x).tolist() != before
    np.testing.assert_allclose(compiled(x).numpy(), function(x).numpy(), rtol=1e-6)


def test_state_that_is_not_read_may_change():
    state = {"scale": 2.0, "step": 0}
    settings = types.SimpleNamespace(scale=2.0, step=0)
    compiled = ad.compile(lambda x: x * state["scale"] * settings.scale, fullgraph=True)
    for step in range(3):
        state["step"] = settings.step = step
        assert compiled(ad.tensor(X + step)).tolist() == (4 * (X + step)).tolist()
    assert len(compiled._entries) == 1


def test_arguments_are_guarded():
    def function(xs, power=1):
        return {"sum": sum(xs["items"]) ** power, "count": len(xs["items"])}

    compiled, x = ad.compile(function, fullgraph=True), ad.tensor(X)
    calls = [([x], 1), ([x], 2), ([x, x], 2), ([x, x + 1], 2), ([x.double()], 2), ([x[:2]], 2), ([x[::-1]], 2)]
    for items, power in calls * 2:
        assert repr(compiled({"items": items}, power=power)) == repr(function({"items": items}, power))
    assert ad.compile(lambda x: x.var() * x.size)(X).item() == pytest.approx(2)


@pytest.mark.parametrize("kind", [Settings, types.SimpleNamespace])
def test_a_record_is_guarded_by_its_fields(kind):
    times = Settings.times if kind is types.SimpleNamespace else lambda record, x: record.times(x)
    compiled = ad.compile(times, fullgraph=True)
    assert [compiled(kind(scale=ad.full((3,), n)), ad.ones(3)).item() for n in (1.0, 2.0, 3.0)] == [3, 6, 9]
    assert len(compiled._entries) == 1
    assert [compiled(kind(scale=n), ad.ones(3)).item() for n in (1.0, 2.0)] == [3, 6]


def test_a_tensor_that_the_collector_has_set_aside_is_an_input():
    w = ad.ones(3)
    gc.freeze()
    compiled = ad.compile(lambda x: x * w, fullgraph=True)
    compiled(ad.ones(3))
    w += 1
    assert compiled(ad.ones(3)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("convert", [ad.from_numpy, ad.as_tensor, ad.tensor])
def test_an_array_argument_may_be_converted(convert):
    compiled = ad.compile(lambda x: convert(x) * convert(x).size(0), fullgraph=True)
    assert [compiled(X + n).tolist() for n in (0, 1)] == [[0, 3, 6], [3, 6, 9]]


LOG = []
STATE = types.SimpleNamespace(calls=0, last=None)
NUMBERS = iter(range(100))
GENERATOR = np.random.default_rng(0)


def keep_array(x):
    STATE.calls = np.zeros(1)


def keep_function(x):
    STATE.last = lambda: x


def import_inside(x):
    from time import time

    return time()


def catches(x):
    try:
        x = x[:, None] + ad.eye(3)
        return ad.linalg.inv(x)
    except RuntimeError:
        return x


def catches_now(x):
    with contextlib.suppress(IndexError):
        x = x * 2
        return x[x.long()]


def returns_leaf(x):
    return (leaf := x.clone().requires_grad_()), leaf.sum().backward()


def changes_constant(x):
    y = x * (scales := np.ones(3, np.float32))
    scales += 1
    return y * scales


OBSTACLES = {
    "reads a tensor's values": [lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0], lambda x: x.numpy().sum()],
    "which a replay cannot make anew": [keep_array, keep_function, lambda x: LOG.append(iter(x))],
    "may have effects or vary": [
        lambda x: print(end=""),
        lambda x: time.time(),
        import_inside,
        lambda x: random.random(),
    ],
    "cannot be watched": [
        lambda x: x + next(NUMBERS),
        lambda x: x + GENERATOR.random(),
        lambda x: x + np.random.rand(),
    ],
    "it returns a": [
        lambda x: np.ones(2),
        returns_leaf,
        lambda x: (y := x * 2, setattr(y, "name", "double")),
    ],
    "changes a NumPy array": [changes_constant],
    "raise": [catches, catches_now],
    "writes to a NumPy array": [lambda x: ad.from_numpy(X).copy_(x)],
}


@pytest.mark.parametrize("reason, function", [(reason, f) for reason, group in OBSTACLES.items() for f in group])
def test_obstacles_name_their_line(reason, function):
    x, first = ad.tensor(X), function.__code__.co_firstlineno
    line = rf"test_guards.py:({first}|{first + 1}|{first + 3}): .*{reason}"
    with pytest.raises(RuntimeError, match=line):
        ad.compile(function, fullgraph=True)(x)
    compiled = ad.compile(function)
    with pytest.warns(EagerWarning, match=line) as caught:
        for _ in range(3):
            compiled(x)
    assert len(caught) == 1 and caught[0].filename == __file__ and reason in compiled.explain()


@pytest.mark.parametrize(
    "store", ["layers[0].kept = x * 2", "setattr(layers[0], 'kept', x * 2)", "module.kept = x * 2"]
)
def test_a_new_attribute_is_assigned_by_each_replay(store):
    scope = {"layers": [holder := nn.Identity() if "layers" in store else types.ModuleType("m")], "module": holder}
    exec(f"def function(x):\n    {store}", scope)
    compiled = ad.compile(scope["function"], fullgraph=True)
    for n in range(3):
        compiled(ad.tensor(X + n))
        assert holder.kept.tolist() == (2 * (X + n)).tolist()


def test_an_eager_function_acts_exactly_once_a_call():
    w, losses = ad.ones(1, requires_grad=True), []

    @ad.compile
    def step():
        loss = (w * 3).sum()
        loss.backward()
        with ad.no_grad():
            w.sub_(1)
        losses.append(loss.item())

    with pytest.warns(EagerWarning):
        for _ in range(3):
            step()
    assert losses == [3, 0, -3] and w.grad.item() == 9


def test_the_cache_is_bounded():
    compiled = ad.compile(lambda x, n: x + n)
    with pytest.warns(EagerWarning, match="keeps changing"):
        for n in range(compiler.MOST_RECORDINGS + 3):
            assert compiled(ad.zeros(()), n).item() == n
    assert len(compiled._entries) == compiler.MOST_RECORDINGS


def test_a_parameter_that_keeps_its_array_is_still_checked():
    w, seen = ad.ones(3, requires_grad=True), []

    def step():
        if w.requires_grad:
            (w * 2).sum().backward()
        return w * 3

    compiled = ad.compile(step)
    assert compiled().requires_grad
    with w.register_hook(seen.append), pytest.warns(UserWarning, match="hooks"):
        compiled()
    assert len(seen) == 1
    w.requires_grad = False
    assert not compiled().requires_grad


def test_two_lists_that_become_one_are_followed():
    def function(x, first, second):
        first.append(0)
        length = len(second)
        first.pop()
        return x * length

    compiled, x, same = ad.compile(function, fullgraph=True), ad.ones(()), [1]
    assert compiled(x, [1], [1]).item() == 1
    assert compiled(x, same, same).item() == 2

"""However a function comes by an outside value, its compiled form gives what it gives.

Each idiom is an expression for a number in a `World`. The test changes one such number at a time.
"""

import sys
import types

import numpy as np
import pytest

import autodiff as ad
from autodiff.compiler.compiled import EagerWarning

WORLD = """
import collections, contextlib, contextvars, copy, dataclasses, enum, functools, importlib, inspect, itertools, json
import math, operator, os, pickle, string, sys, threading, types, weakref
import numpy as np
import autodiff as ad
import nn

number = 2.0
module = sys.modules["settings"] = types.ModuleType("settings")
module.scale = 2.0


class Base:
    shared = 2.0


class Plain(Base):
    __hash__ = None
    through_getter = property(operator.attrgetter("scale"))

    def __init__(self):
        self.scale = 2.0

    @property
    def through_property(self):
        return self.scale

    @functools.cache
    def cached(self=None):
        return number

    @classmethod
    def of_class(cls):
        return cls.shared

    def times(self, factor):
        return self.scale * factor

    doubled = functools.partialmethod(times, 2)

    def __float__(self):
        return self.scale

    def __lt__(self, other):
        return self.scale < other


class Cached:
    @functools.cache
    def read(self):
        return number


class Shadowing(Base):
    shared = 7.0

    def inherited(self):
        return super().shared


class Slotted:
    __slots__ = ("scale", "late")


class Descriptor:
    def __get__(self, instance, owner):
        return number


class Fallback:
    computed = Descriptor()

    def __getattr__(self, name):
        return table[name] if name in table else object.__getattribute__(self, name)


@dataclasses.dataclass
class Record:
    scale: float = 2.0


def with_default(value=2.0, *, keyword=2.0):
    return value * keyword


def replaced():
    return 2.0


def recoded():
    return 2.0


def imports():
    import settings

    return settings.scale


def imports_name():
    from settings import scale

    return scale


def or_default(read):
    try:
        return read()
    except AttributeError:
        return 2.0


def late_of_item():
    try:
        return objects[0].late
    except AttributeError:
        return 2.0


def matches():
    match record:
        case Record(scale=found):
            return found


def in_class_body():
    class Inner(Base):
        value = number

    return Inner.value * Inner.shared


def make_closures():
    value = 2.0

    def change(new):
        nonlocal value
        value = new

    return lambda: next(value for _ in "a"), change


def yields():
    yield plain.scale


@contextlib.contextmanager
def managed():
    yield plain.scale


def within(manager):
    with manager as value:
        return value


Pair = collections.namedtuple("Pair", "first second")
in_cell, change_cell = make_closures()
plain, slotted, fallback, record, shadowing, cached = Plain(), Slotted(), Fallback(), Record(), Shadowing(), Cached()
slotted.scale = recoded.scale = 2.0
space = types.SimpleNamespace(scale=2.0, inner=Plain(), module=module)
table, numbers, array, members = {"scale": 2.0}, [1.0, 2.0], np.array([1.0, 2.0]), {2.0}
objects, modules, functions, classes = [plain], [module], [recoded], [Base]
user_list, chain, queue = collections.UserList([2.0]), collections.ChainMap({}, table), collections.deque([2.0])
defaults, buffer, view = collections.defaultdict(replaced), bytearray([2]), table.values()
variable, local, reference = contextvars.ContextVar("variable", default=2.0), threading.local(), weakref.ref(plain)
local.scale = 2.0
tensor, layer = ad.ones(()), nn.Identity()
ad.manual_seed(2)
layer.scale = 2.0
getter, item_getter = operator.attrgetter("inner.scale"), operator.itemgetter("scale")
caller, bound_getattr = operator.methodcaller("times", 1), functools.partial(getattr, plain, "scale")
bound, bound_item, partial = plain.times, numbers.__getitem__, functools.partial(max, numbers)
bound_contains, bound_repr = members.__contains__, numbers.__repr__
dispatched = functools.singledispatch(lambda _: 2.0)
name, templates = "scale", ["{0.scale}"]
ad.Tensor.halved = lambda x: 2.0
os.environ["TAPEGRAD_TEST_SCALE"] = "2"


def in_a_layer(read):
    class Layer(nn.Module):
        def forward(self, x):
            return x * read()

    return nn.Sequential(nn.Identity(), Layer())


def in_a_transform(read):
    return ad.grad(lambda x: x * read())


def in_a_body(read):
    return ad.primitive()(lambda x: x * float(read()))


def in_a_rule(read):
    class Scaled(ad.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, g: g * read())

    return Scaled.apply


def in_a_hook(read):
    def hooked(x):
        (y := x * 1).register_hook(lambda g: g * read())
        return y

    return hooked


def slope_of(function):
    return lambda x: ad.autograd.grad(function(x.requires_grad_()), x)[0]


def code_giving(value):
    return eval(f"lambda: {value}")
"""

# By an `lru_cache`, which cannot be watched.
STATIC_READS_ARE_CACHED = sys.version_info >= (3, 12)

# A statement that sets something to `new`; the idioms that are replayed; and those that run eagerly.
IDIOMS = {
    "number = new": (
        ["fallback.computed", "in_class_body()", "replaced.__globals__['number']", "(lambda n=number: n)()"],
        ["globals()['number']", "eval('number')", "sys._getframe().f_globals['number']"],
    ),
    "number = new; Cached.read.cache_clear(); Plain.cached.cache_clear()": (
        [],
        ["cached.read()", "Plain.cached()", "[cached][0].read()"],
    ),
    "module.scale = new": (
        [
            "getattr(module, 'scale', 1.0)",
            "getattr(module, name.lower())",
            "vars(module)['scale']",
            "module.__dict__.get(name)",
            "modules[0].scale",
            "getattr(modules[0], name)",
            "space.module.scale",
            "[space][0].module.scale",
            "(lambda *given: given[0].scale)(module)",
            "operator.attrgetter('scale')(module)",
            "float('{0.scale}'.format(module))",
            "sys.modules['settings'].scale",
            "imports()",
            "imports_name()",
        ],
        ["importlib.import_module('settings').scale", "__import__('settings').scale"],
    ),
    "sys.modules['settings'] = types.ModuleType('settings'); sys.modules['settings'].scale = new": (
        ["imports()", "imports_name()"],
        [],
    ),
    "module.late = new": (["getattr(module, 'late', 2.0)", "or_default(lambda: module.late)"], []),
    "plain.scale = new": (
        [
            "getattr(plain, name)",
            "getattr(objects[0], 'scale')",
            "getattr(objects[0], f'{name}')",
            "getattr(plain if name else None, name)",
            "getattr(*(plain, name))",
            "next(map(getattr, objects, [name]))",
            "bound_getattr()",
            "object.__getattribute__(plain, name)",
            "plain.__getattribute__(name)",
            "vars(objects[0])[name]",
            "objects[0].__dict__[name]",
            "caller(plain)",
            "operator.methodcaller('times', 1)(plain)",
            "max(objects, key=operator.attrgetter('scale')).scale",
            "sum(map(operator.attrgetter(name.lower()), objects))",
            "plain.through_property",
            "plain.through_getter",
            "objects[0].through_getter",
            "plain.doubled()",
            "bound(1)",
            "float(plain)",
            "sum(map(float, objects))",
            "copy.copy(plain).scale",
            "copy.deepcopy(plain).scale",
            *([] if STATIC_READS_ARE_CACHED else ["inspect.getattr_static(plain, name)"]),
            "next(yields())",
            "Pair(plain, None).first.scale",
            "vars(Pair(plain, Base)[0])[name]",
            "within(managed())",
            "float(templates[0].format(plain))",
            "float(str.format('{0.scale}', plain))",
            "float('{0[0].scale}'.format(objects))",
            "float('{p.scale}'.format_map({'p': plain}))",
        ],
        [
            "reference().scale",
            "pickle.loads(pickle.dumps(vars(plain)))[name]",
            *(["inspect.getattr_static(plain, name)"] if STATIC_READS_ARE_CACHED else []),
        ],
    ),
    "plain.late = new": (
        ["getattr(plain, 'late', 2.0)", "getattr(objects[0], 'late', 2.0)", "late_of_item()"],
        [],
    ),
    "setattr(plain, f'a{new}', 1)": (["len(vars(plain))", "len(dir(plain))"], []),
    "Base.late = new": (
        [
            "getattr(plain, 'late', 2.0)",
            "getattr(Plain, 'late', 2.0)",
            "getattr(Plain(), 'late', 2.0)",
            "getattr(plain, 'LATE'.lower(), 2.0)",
            "plain.late if hasattr(plain, 'late') else 2.0",
            "or_default(lambda: plain.late)",
        ],
        [],
    ),
    "Base.shared = new": (
        [
            "getattr(plain, 'shared')",
            "getattr(Plain, 'shared')",
            "getattr(plain, 'SHARED'.lower())",
            "getattr(Plain(), 'SHARED'.lower())",
            "type(plain).shared",
            "plain.__class__.shared",
            "plain.of_class()",
            "classes[0].shared",
            "vars(Base)['shared']",
            "Base.__dict__['shared']",
            "shadowing.inherited()",
            "in_class_body()",
        ],
        [],
    ),
    "Plain.__float__ = lambda self, value=new: value": (["float(plain)", "sum(map(float, objects))"], []),
    "plain.__class__ = type('Other', (Plain,), {'__float__': lambda self, value=new: value})": (["float(plain)"], []),
    "slotted.scale = new": (["getattr(slotted, name)", "getattr(slotted, name.lower())"], []),
    "slotted.late = new": (["getattr(slotted, 'late', 2.0)"], []),
    "fallback.scale = new": (["fallback.scale", "[fallback][0].scale"], []),
    "space.inner.scale = new": (["getter(space)", "functools.reduce(getattr, ['inner', 'scale'], space)"], []),
    "space.scale = new": (["float(repr(space)[16:19])", "float(f'{space}'[16:19])"], []),
    "record.scale = new": (
        [
            "dataclasses.asdict(record)[name]",
            "dataclasses.astuple(record)[0]",
            "dataclasses.replace(record).scale",
            "matches()",
        ],
        [],
    ),
    "dispatched.register(int, lambda _, value=new: value)": ([], ["dispatched(1)"]),
    "recoded.scale = new": (["recoded.scale", "functions[0].scale", "getattr(recoded, name)"], []),
    "layer.scale = new": (
        [
            "getattr(layer, name)",
            "sum(getattr(m, name, 0) for m in layer.modules())",
            "layer.scale + len([*layer.buffers()])",
        ],
        [],
    ),
    "tensor.scale = new": (["getattr(tensor, name, 2.0)", "or_default(lambda: tensor.scale)"], []),
    "ad.Tensor.halved = lambda x, value=new: value": (["tensor.halved()", "(tensor * 2).halved()"], []),
    "table['scale'] = new": (
        [
            "table.get(name)",
            "item_getter(table)",
            "sum(table.values())",
            "dict(table)[name]",
            "Record(**table).scale",
            "float('%(scale)s' % table)",
            "float('{scale}'.format(**table))",
            "fallback.scale",
            "chain[name]",
            "float(string.Template('$scale').substitute(table))",
        ],
        ["sum(view)", "json.loads(json.dumps(table))[name]"],
    ),
    "numbers[1] = new": (
        [
            "sum(numbers)",
            "sorted(numbers)[-1]",
            "math.prod(numbers)",
            "max(map(abs, numbers))",
            "[*itertools.chain(numbers)][1]",
            "np.mean(numbers)",
            "ad.tensor(numbers).sum()",
            "bound_item(1)",
            "float(bound_repr()[6:9])",
            "partial()",
        ],
        [],
    ),
    "members.clear(); members.add(new)": (["max(members)", "1 + bound_contains(3.0) + 2 * bound_contains(5.0)"], []),
    "array[1] = new": (["array.max()", "ad.tensor(array).sum()", "ad.from_numpy(array).sum()"], []),
    "user_list[0] = new": (["sum(user_list)", "np.sum(user_list)"], []),
    "queue.append(new)": (["queue[-1]"], []),
    "buffer[0] = int(new)": ([], ["buffer[0]"]),
    "variable.set(new)": (["variable.get()"], ["contextvars.copy_context().get(variable, 2.0)"]),
    "local.scale = new": ([], ["local.scale", "getattr(local, name)", "[local][0].scale"]),
    "os.environ['TAPEGRAD_TEST_SCALE'] = str(new)": (
        [
            "float(os.environ['TAPEGRAD_TEST_SCALE'])",
            "float(os.environ.get('TAPEGRAD_TEST_SCALE'))",
            "float(os.getenv('TAPEGRAD_TEST_SCALE'))",
        ],
        [],
    ),
    "with_default.__defaults__ = (new,)": (["with_default()"], []),
    "with_default.__kwdefaults__['keyword'] = new": (["with_default()"], []),
    "replaced = code_giving(new)": (["replaced()"], []),
    "recoded.__code__ = code_giving(new).__code__": (["recoded()", "functions[0]()", "ad.no_grad()(recoded)()"], []),
    "change_cell(new)": (["in_cell()", "in_cell.__closure__[0].cell_contents"], []),
    "ad.manual_seed(int(new))": ([], ["ad.initial_seed()"]),
}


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

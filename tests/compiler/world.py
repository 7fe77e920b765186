"""The source of a module that holds outside state of many kinds. Each test runs it afresh."""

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

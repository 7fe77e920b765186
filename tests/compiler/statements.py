"""A world of Python state, and statements on it and a tensor `x`, for the tests of side effects."""

import collections
import types

import autodiff as ad

WORLD = """
import collections, copy, types
import autodiff as ad, nn

class Plain:
    shared = 0
    def __init__(self):
        self.n, self.last, self.log, self.mode = 0, ad.zeros(()), [], "a"

class Slotted:
    __slots__ = ("last",)

class Watchful:
    n = 0
    def __setattr__(self, name, value):
        vars(self).update({name: value, "double": 2 * value})

class Managed:
    _n = 0
    @property
    def n(self):
        return self._n
    @n.setter
    def n(self, value):
        self._n = value

def make_counter():
    n = 0
    def bump():
        nonlocal n
        n += 2
    return bump, lambda: n

plain, slotted, watchful, managed, layer = Plain(), Slotted(), Watchful(), Managed(), nn.Identity()
layer.n, layer.log = 0, []
layer.register_buffer("mean", ad.zeros(()))
space, objects = types.SimpleNamespace(n=0, last=None), [Plain()]
table, log, window, tags = {"n": 0, "log": []}, [], collections.deque(maxlen=2), set()
ring, alias, (bump, peek) = [ad.zeros(()), ad.ones(())], log, make_counter()
total, latest = 0, None

def state():
    return [plain, getattr(slotted, "last", None), watchful, managed, layer.n, layer.log, layer.mean, Plain.shared,
            getattr(layer, "last", None), space, objects, table, log, window, tags, ring, peek(), total, latest]
"""

# A few recordings serve each of these for ever.
STORES = [
    "plain.n += 1",
    "plain.n = plain.n + 2",
    "plain.n -= len(x)",
    "plain.n += x.shape[0]\nplain.n += 1",
    "plain.n = (plain.n + 1) % 3",
    "plain.n += 1\nx = x * 2 if plain.n > 3 else x + 1",
    "plain.n += 1\nif not plain.n % 3:\n    x = -x",
    "layer.n += 1",
    "space.n += 1",
    "managed.n\nmanaged._n = 4",
    "table['n'] += 1",
    "total += 3",
    "bump()",
    "plain.last = x.sum()",
    "plain.last = plain.last * 0.5 + x.sum()",
    "plain.last += x.sum()",
    "plain.last, space.last = x.mean(), plain.last",
    "plain.last = x\nx = plain.last * 2",
    "plain.mode = 'b' if plain.mode == 'a' else 'a'",
    "plain.extra = [x * 2, {'again': (x + 1, 2)}]",
    "plain.extra = 1\nx = x * plain.extra\ndel plain.extra",
    "del plain.last\nplain.last = x.sum()",
    "plain.__setattr__('last', x.sum())",
    "setattr(space, 'last', x.sum())",
    "vars(plain)['last'] = x.sum()\nx = x + plain.last",
    "vars(plain).update(last=x.sum())\nx = x + plain.last",
    "objects[0].last = x.sum()",
    "slotted.last = x.sum()",
    "layer.last = x.sum()",
    "layer.mean = layer.mean + x.mean()",
    "layer.register_buffer('mean', x.mean())",
    "Plain.shared = 5",
    "latest = x.sum()",
    "table['last'] = x.sum()",
    "log.append(x.sum())",
    "log.append(x.sum())\nalias.append(1)",
    "plain.log.append((x * 2).detach())",
    "layer.log.append(x)\nlayer.n += 1",
    "table['log'].append({'loss': x.sum()})",
    "window.append(x.sum())",
    "ring.append(x.sum())\nx = x + ring.pop(0)",
    "plain.log = []\nplain.log.append(x + 1)\nx = x * len(vars(plain))",
    "tags.add('seen')",
]
# These depend on a value that changes at each call, or hide their store.
READS = [
    "plain.n += 1\nx = x * plain.n",
    "x = x * plain.n\nplain.n += 1",
    "plain.n += 1\nx = x * getattr(plain, 'n')",
    "plain.n += 1\nx = x * vars(plain)['n']",
    "plain.n += 1\nx = x * max(v for v in vars(plain).values() if type(v) is int)",
    "plain.n += 1\nx = x * [plain][0].n",
    "plain.n += 1\nx = x * copy.copy(plain).n",
    "plain.n += 1\nx = x * ring[plain.n % 2]",
    "plain.n += plain.n + 1",
    "plain.n = n = plain.n + 1\nx = x + n",
    "x = x + (plain.n + len(x))\nplain.n += 1",
    "plain.n += 1\nspace.n = plain.n",
    "plain.n += 1\nlog.append(plain.n)",
    "plain.n += 0.5",
    "layer.n += 1\nx = x * copy.copy(layer).n",
    "space.n += 1\nx = x * len(repr(space).split('2'))",
    "table['n'] += 1\nx = x * table.get('n')",
    "table['n'] += 1\nx = x * dict(table)['n']",
    "t = table\nt['n'] += 1\nx = x * locals()['t']['n']",
    "total += 1\nx = x * total",
    "bump()\nx = x * peek()",
    "watchful.n += 1",
    "managed.n += 1",
    "objects[0].n += 1",
    "Plain.shared += 1\nx = x * plain.shared",
    "log.append(x.sum())\nx = x * len(log)",
    "x = x * len(alias)\nlog.append(1)",
    "log.append(x.sum())\nx = x + sum(alias)",
    "add = log.append\nadd(x.sum())",
    "log.extend([x.sum(), 1])",
    "window.append(x.sum())\nx = x + window[0]",
    "table[len(table)] = x.sum()",
    "table['log'] = table.pop('log')\ntable['n'] += 1",
    "Plain.cache = []\nplain.cache.append(x * 2)\nlog.append(plain.cache)",
    "plain.act = lambda: 1\ndel plain.act",
]


def plain(value, numbers=None):
    """State as nested lists, in which the containers are numbered, so that their sharing is compared too."""
    numbers = {} if numbers is None else numbers
    if isinstance(value, ad.Tensor):
        return [round(number, 4) for number in value.flatten().tolist()], value.shape, value.requires_grad
    if isinstance(value, int | float | str | set | types.NoneType):
        return repr(value)
    number = numbers.setdefault(id(value), (len(numbers), value))[0] if isinstance(value, list | dict) else None
    if isinstance(value, list | tuple | collections.deque):
        return number, [plain(item, numbers) for item in value]
    pairs = value if isinstance(value, dict) else vars(value)
    return number, [(key, plain(item, numbers)) for key, item in pairs.items()]

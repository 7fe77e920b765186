import numpy as np

from autodiff.ops.tensors.conversion import transfer
from tests.table import Case, flags, integers


def both(name, apply, inputs, **options):
    """A case that reads the same in NumPy."""
    return Case(name, lambda lib, *xs: apply(*xs), inputs, apply, **options)


def writing(name, write, inputs, **options):
    def result(x, *others):
        y = x * 1
        write(y, *others)
        return y * y

    return both(f"write-{name}", result, inputs, **options)


def set_item(key):
    return lambda y, value: y.__setitem__(key, value)


def through_old_view(y, value):
    column = y[:, 1]
    y[0] = value
    y[:, 2] = column * 2


def in_place_arithmetic(y, value):
    y *= value
    y[1] += value
    y[0] *= value


CASES = [
    both("reshape", lambda x: x.reshape(3, -1), [(2, 3, 2)]),
    both("reshape-copy", lambda x: x.T.reshape(-1), [(2, 3)], empty=True),
    Case("view", lambda lib, x: (x * 2).view(-1, 2), [(2, 3)], lambda x: (x * 2).reshape(-1, 2)),
    Case("flatten", lambda lib, x: x.flatten(1).unflatten(1, (-1, 3)), [(2, 3, 2)], empty=True),
    Case("squeeze", lambda lib, x: x.squeeze().unsqueeze(-1), [(1, 3, 1)], lambda x: x.reshape(3, 1)),
    Case("permute", lambda lib, x: x.permute(2, 0, 1), [(2, 3, 2)], lambda x: x.transpose(2, 0, 1), empty=True),
    Case("transpose", lambda lib, x: (x.transpose(0, -1), x.mT, x[0].t(), x.movedim(0, 2)), [(2, 3, 2)]),
    Case("expand_empty", lambda lib, x: x.expand(3, -1, -1), [(2, 0)], lambda x: np.broadcast_to(x, (3, 2, 0))),
    Case("expand", lambda lib, x: x.expand(2, -1, 3), [(2, 1)], lambda x: np.broadcast_to(x, (2, 2, 3))),
    Case("select", lambda lib, x: (x.select(1, -1), x.narrow(1, 1, 2)), [(2, 3)], lambda x: (x[:, -1], x[:, 1:])),
    both("basic-index", lambda x: (x[1], x[:, ::2], x[..., None, 1], x[0, 1] * x[1:, 0]), [(2, 3)]),
    both("index", lambda x, i: x[i], [(3, 2), integers(3, 2, 2)]),
    both("index-later-axes", lambda x, i: (x[:, i, i[0] - 1], x[..., i], x[::2, i, i]), [(3, 2, 2), integers(2, 2, 2)]),
    both("index-repeats", lambda x: x[[2, 0, 2, -1]], [(3,)]),
    both("index-inner", lambda x, i: x[:, i, None], [(2, 3, 2), integers(3, 4)]),
    both("index-apart", lambda x, i, j: x[i, :, j], [(2, 3, 2), integers(2, 2, 1), integers(2, 3)]),
    both("index-mask", lambda x, m: x[:, m], [(2, 2, 3), flags(2, 3)], vmap=False),
    Case(
        "cat", lambda lib, x, y: lib.cat([x, y, x], 1), [(2, 1), (2, 3)], lambda x, y: np.hstack([x, y, x]), empty=True
    ),
    Case("transfer", lambda lib, x: transfer(x, source=x.device, target=x.device), [(2, 3)], np.copy, torch=False),
    Case("stack", lambda lib, *xs: lib.stack(xs, -1), [(2, 3), (2, 3)], lambda *xs: np.stack(xs, -1), empty=True),
    Case("split", lambda lib, x: (*x.split(2, 1), *x.split([1, 4], -1), *x.chunk(3, 1), *x.unbind()), [(2, 5)]),
    writing("row", set_item(1), [(2, 3), (3,)]),
    writing("all", set_item(...), [(2, 3), ()]),
    writing("list", set_item((slice(None), [2, 0])), [(2, 3), (2, 1)]),
    writing("repeats", lambda y, i, value: y.__setitem__(i, value), [(3, 2), integers(3, 4), (4, 2)], torch=False),
    writing("mask", lambda y, m, value: y.__setitem__(m, value), [(2, 3), flags(2, 3), ()]),
    writing("reshaped", lambda y, value: y.T.T[1:].reshape(-1).__setitem__(2, value), [(2, 3), ()]),
    writing("old-view", through_old_view, [(2, 3), (3,)]),
    writing("arithmetic", in_place_arithmetic, [(2, 3), (3,)]),
]

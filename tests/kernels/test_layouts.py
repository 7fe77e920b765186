import sys

import numpy as np

from autodiff.kernels.cpu.runtime.layouts import key_of


def key(*items):
    return key_of(items, {})[0]


def test_keys_are_equal_exactly_when_layouts_are():
    def items():
        x = np.zeros((4, 4), np.float32)
        views = [x, x.T, x[:2], x[::2], x[::-1], x[None], x.ravel(), x[0, 0, ...], x.view(np.int32), x.view(">f4")]
        return [*views, None, np.float32(1), np.float64(1), np.zeros(0), np.zeros(0, np.int64)]

    first, second = ([key(a, b) for a in items() for b in items()] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)


def test_a_key_is_freed():
    found, plain = key(np.zeros(3)), bytes(40)
    assert sys.getrefcount(found) == sys.getrefcount(plain)


def test_a_key_has_the_options_and_a_class_has_no_sizes():
    first, second, value = np.zeros((2, 3)), np.zeros((5, 4)).T, object()
    before = sys.getrefcount(value)
    assert key_of((first,), {"axis": 1, "how": value})[1:] == ("axis", 1, "how", value)
    assert sys.getrefcount(value) == before
    classes = [key_of((x,), {}, with_sizes=False) for x in (first, second, first[0], first.astype(np.int64))]
    assert classes[0] == classes[1] and len(set(classes)) == 3

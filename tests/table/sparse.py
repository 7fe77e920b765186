"""Ops on sparse tensors, as functions of their values."""

import numpy as np

from tests.table import Case

# Out of order, with one index twice, and with an empty row.
INDICES = [[2, 0, 3, 0, 2, 3], [1, 2, 0, 0, 1, 2]]


def matrix(lib, values):
    return lib.sparse_coo_tensor(INDICES, values, (4, 3), check_invariants=True)


def dense(values):
    result = np.zeros((4, 3), values.dtype)
    np.add.at(result, tuple(INDICES), values)
    return result


def sampled(lib, values, a, b):
    return lib.sparse.sampled_addmm(matrix(lib, values), a, b, beta=2).to_dense()


def softmax(values):
    powers = np.exp(dense(values)) * (dense(np.ones(6)) > 0)
    return powers / powers.sum(0)


def case(name, call, inputs, numpy):
    # PyTorch has no forward mode or higher orders for these. tests/sparse compares with it.
    return Case(f"sparse {name}", call, [(6,), *inputs], numpy, torch=False)


CASES = [
    case("mm", lambda lib, v, x: lib.sparse.mm(matrix(lib, v), x), [(3, 2)], lambda v, x: dense(v) @ x),
    case("from the right", lambda lib, v, x: x @ matrix(lib, v), [(4,)], lambda v, x: x @ dense(v)),
    case("sampled_addmm", sampled, [(4, 2), (2, 3)], lambda v, a, b: 2 * dense(v) + a @ b * (dense(np.ones(6)) > 0)),
    case("softmax", lambda lib, v: lib.sparse.softmax(matrix(lib, v), 0).to_dense(), [], softmax),
]

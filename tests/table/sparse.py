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


def system(lib, values):
    """A positive definite matrix, in which each value also lies across the diagonal from its own place."""
    rows, columns = np.array(INDICES)
    indices = np.array([[*rows, *columns, 0, 1, 2, 3], [*columns, *rows, 0, 1, 2, 3]])
    return lib.sparse_coo_tensor(indices, lib.cat([values, values, values.new_full((4,), 12)]), (4, 4))


def solved(values, b):
    half = np.pad(dense(values), ((0, 0), (0, 1)))
    return np.linalg.solve(half + half.T + 12 * np.eye(4), b)


def cg(lib, values, b):
    return lib.scipy.sparse.linalg.cg(system(lib, values), b, rtol=float(lib.finfo(b.dtype).eps) / 1e4)[0]


def case(name, call, inputs, numpy):
    # PyTorch has no forward mode or higher orders for these. tests/sparse compares with it.
    return Case(f"sparse {name}", call, [(6,), *inputs], numpy, torch=False)


CASES = [
    case("mm", lambda lib, v, x: lib.sparse.mm(matrix(lib, v), x), [(3, 2)], lambda v, x: dense(v) @ x),
    case("from the right", lambda lib, v, x: x @ matrix(lib, v), [(4,)], lambda v, x: x @ dense(v)),
    case("sampled_addmm", sampled, [(4, 2), (2, 3)], lambda v, a, b: 2 * dense(v) + a @ b * (dense(np.ones(6)) > 0)),
    case("softmax", lambda lib, v: lib.sparse.softmax(matrix(lib, v), 0).to_dense(), [], softmax),
    case("linalg spsolve", lambda lib, v, b: lib.scipy.sparse.linalg.spsolve(system(lib, v), b), [(4, 2)], solved),
    case("linalg cg", cg, [(4,)], solved),
]

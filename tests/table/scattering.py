import warnings

import numpy as np

from tests.table import Case, flags, integers


def distinct(count, rows, length):
    """Rows of indices without repeats: for those, PyTorch leaves the result of a plain write open."""
    return lambda rng: np.stack([rng.permutation(count)[:length] for _ in range(rows)])


def with_zeros(rng):
    return rng.standard_normal((2, 4)) * [0, 1, 0, 1]


def reducing(reduce, source=(2, 4)):
    def call(lib, x, index, src):
        return [x.scatter_reduce(1, index, src, reduce, include_self=own) for own in (True, False)]

    return Case(f"scatter_reduce-{reduce}", call, [(2, 3), integers(3, 2, 4), source], replays=reduce != "prod")


def reduced_slices(lib, x, index, src):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "index_reduce.* is in beta")
        return [x.index_reduce(0, index, src, how) for how in ("prod", "mean", "amin")]


def in_place(lib, x, index, src):
    y = (x * 1).T
    y.scatter_(0, index.T, src.T).scatter_add_(0, index.T, src.T).index_add_(0, index[0], src.T)
    return y.index_fill_(1, index[0, :1] * 0, 2), (x * 1).index_copy_(1, index[1], src)


def last_written(x, index, src):
    wide = np.tile(x, (1, 22))
    np.put_along_axis(wide, index, src, 1)
    return wide[:, :4]


CASES = [
    Case(
        "scatter-repeats-in-a-wide-tensor",
        lambda lib, x, i, src: x.repeat(1, 22).scatter(1, i, src)[:, :4],
        [(2, 3), integers(3, 2, 4), (2, 4)],
        last_written,
        torch=False,
    ),
    Case("gather", lambda lib, x, i: (x.gather(0, i), x.gather(-1, i[:2])), [(2, 3), integers(2, 4, 2)], empty=True),
    Case(
        "gather-scalar", lambda lib, x, i: (x.gather(0, i), x.index_select(0, i), x.scatter(0, i, 2)), [(), integers(1)]
    ),
    Case("take", lambda lib, x, i: x.take(i - 3), [(2, 3), integers(6, 2, 2)]),
    Case(
        "take_along_dim", lambda lib, x, i: (x.take_along_dim(i, 1), x.take_along_dim(i)), [(2, 3), integers(3, 1, 4)]
    ),
    Case("index_select", lambda lib, x, i: [x.index_select(dim, i) for dim in (0, 1, -1)], [(2, 3, 2), integers(2, 3)]),
    Case("masked_select", lambda lib, x, m: x.masked_select(m), [(2, 3), flags(2, 1, 3)], vmap=False),
    Case(
        "nonzero",
        lambda lib, m: (m.nonzero(), *m.nonzero(as_tuple=True), m[0, 0].argwhere()),
        [flags(2, 3)],
        vmap=False,
    ),
    Case(
        "scatter",
        lambda lib, x, i, src: (x.scatter(1, i, src), x.scatter(-1, i, 2.5)),
        [(2, 3), distinct(3, 2, 2), (2, 2)],
    ),
    Case(
        "scatter-larger-source",
        lambda lib, x, i, src: x.scatter(1, i, src),
        [(2, 3), distinct(3, 1, 2), (2, 4)],
        lambda x, i, src: np.where(np.arange(2)[:, None] + ~np.isin(range(3), i), x, src[0, :2] @ np.eye(3)[i[0]]),
        torch=False,
    ),
    Case("scatter_add", lambda lib, x, i, src: x.scatter_add(0, i, src), [(2, 3), integers(2, 4, 2), (4, 2)]),
    *map(reducing, ("sum", "mean", "amax", "amin")),
    reducing("prod", with_zeros),
    Case(
        "scatter_reduce-integers",
        lambda lib, x, i, src: [
            x.scatter_reduce(0, i, src - 5, how, include_self=False) for how in ("mean", "amax", "prod")
        ],
        [integers(9, 3), integers(3, 5), integers(9, 5)],
        replays=False,
    ),
    Case("index_add", lambda lib, x, i, src: x.index_add(1, i, src, alpha=2), [(2, 3), integers(3, 4), (2, 4)]),
    Case("index_reduce", reduced_slices, [(3, 2), integers(3, 4), (4, 2)], replays=False),
    Case("index_copy", lambda lib, x, i, src: x.index_copy(1, i[0], src), [(2, 3), distinct(3, 1, 2), (2, 2)]),
    Case(
        "index_fill",
        lambda lib, x, i, v: (x.index_fill(1, i[0], v), x.index_fill(-1, i[0] - 3, 2)),
        [(2, 3), distinct(3, 1, 2), ()],
    ),
    Case("index_put", lambda lib, x, i, v: x.index_put((i[0],), v), [(3, 2), distinct(3, 1, 2), (2,)]),
    Case(
        "index_put-accumulate",
        lambda lib, x, i, v: x.index_put((i, i), v, accumulate=True),
        [(2, 3), integers(2, 4), (4,)],
    ),
    Case(
        "index_put-rows", lambda lib, x, i, v: x.index_put((i - 1,), v, accumulate=True), [(2, 3), integers(2, 4), (3,)]
    ),
    Case(
        "scatter_reduce-expanded",
        lambda lib, x, i, src: [
            x.scatter_reduce(0, i[:, None].expand(-1, 2), src, how, include_self=False) for how in ("mean", "amax")
        ],
        [(3, 2), integers(3, 4), (4, 2)],
    ),
    Case("masked_scatter", lambda lib, x, m, src: x.masked_scatter(m, src), [(2, 3), flags(3), (2, 4)], vmap=False),
    Case("scatters-in-place", in_place, [(2, 3), distinct(3, 2, 2), (2, 2)]),
]

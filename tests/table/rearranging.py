import numpy as np

from autodiff.ops.shape.padding import pad
from tests.table import Case


def pad_of(lib):
    return pad if lib.__name__ == "autodiff" else lib.nn.functional.pad


def padding(mode, shape, *widths, **options):
    return Case(f"pad-{mode}", lambda lib, x: [pad_of(lib)(x, each, mode, **options) for each in widths], [shape])


def reshaped_in_place(lib, x):
    y = x * 1
    row = y[0]
    y.t_().unsqueeze_(0).transpose_(0, 2).squeeze_()
    y[0, 1] = 5
    row *= 2
    return y, row


def written_through_views(lib, x, v):
    y = x * 1
    y.diagonal(1).copy_(v)
    y.unfold(1, 1, 2)[0] = v[0]
    return y, (x * 2).fill_diagonal_(3), (x.T * 2).repeat(2, 1).fill_diagonal_(3, wrap=True), (x * 3).tril_()


CASES = [
    Case("flip", lambda lib, x: (x.flip(0, -1), lib.flip(x, [1]), x.fliplr(), x.flipud()), [(2, 3)], empty=True),
    Case("roll", lambda lib, x: (x.roll(4), x.roll(-1, 1), x.roll((1, 5), (0, -1))), [(2, 3)], empty=True),
    Case("rot90", lambda lib, x: [x.rot90(k, (2, 0)) for k in range(-1, 3)], [(2, 1, 3)]),
    Case("repeat", lambda lib, x: (x.repeat(2, 1, 2), x.repeat(1, 1), x.tile((2,))), [(2, 3)], empty=True),
    Case("scalar-shapes", lambda lib, x: (x.repeat(2), x.flip(0), x.roll(1), x.ravel(), x.unfold(0, 1, 1)), [()]),
    Case(
        "repeat_interleave",
        lambda lib, x: (
            x.repeat_interleave(2),
            x.repeat_interleave(2, 0),
            x.repeat_interleave(lib.tensor([2, 0, 1]), -1),
        ),
        [(2, 3)],
    ),
    Case("diagonal", lambda lib, x: (x.diagonal(), x.diagonal(-1, 2, 0), x.diagonal(5)), [(2, 2, 3)]),
    Case("diag", lambda lib, x: (x.diag(1), x[0].diag(-1), x.diagflat(), x.trace()), [(2, 3)]),
    Case("diag_embed", lambda lib, x: (x.diag_embed(), x.diag_embed(1, 2, 0), x.diag_embed(-1, -1, -2)), [(2, 2)]),
    Case("triangles", lambda lib, x: (x.tril(), x.tril(-1), x.triu(), x.triu(2)), [(2, 2, 3)], empty=True),
    Case("triangle-indices", lambda lib: (lib.tril_indices(3, 4, -1), lib.triu_indices(3, 2)), []),
    Case("block_diag", lambda lib, *xs: lib.block_diag(*xs), [(2, 1), (3,), ()]),
    Case(
        "unfold", lambda lib, x: (x.unfold(0, 3, 1), x.unfold(0, 5, 1), x.unfold(0, 2, 3), x.unfold(-1, 1, 1)), [(6, 2)]
    ),
    Case("unfold-tiles", lambda lib, x: (x.unfold(0, 2, 2).unfold(1, 3, 3), x.T.unfold(1, 3, 3)), [(4, 3)]),
    Case(
        "meshgrid",
        lambda lib, *xs: lib.meshgrid(*xs, indexing="ij") + lib.meshgrid(xs, indexing="xy"),
        [(2,), (3,), ()],
    ),
    Case("cartesian_prod", lambda lib, x, y: (lib.cartesian_prod(x, y), lib.cartesian_prod(x)), [(2,), (3,)]),
    Case("broadcast_tensors", lambda lib, *xs: lib.broadcast_tensors(*xs), [(2, 1), (3,), ()]),
    Case(
        "atleast",
        lambda lib, *xs: (*lib.atleast_1d(xs), *lib.atleast_2d(*xs), *map(lib.atleast_3d, xs)),
        [(), (2,), (2, 3)],
    ),
    *(
        Case(
            name,
            lambda lib, x, y, name=name: [getattr(lib, name)(pair) for pair in ([x, y], [x[0], y[1]])],
            [(2, 3), (2, 3)],
        )
        for name in ("hstack", "vstack", "dstack", "column_stack", "concat")
    ),
    Case("tensor_split", lambda lib, x: (*x.tensor_split(3, -1), *x.tensor_split([1, -1, 9], 1)), [(2, 5)]),
    Case("hsplit", lambda lib, x: (*x.hsplit(2), *x.vsplit([1]), *x.dsplit(2), *x[0, 0].hsplit(2)), [(2, 2, 2)]),
    Case("other-names", lambda lib, x: (x.swapaxes(0, 1), x.swapdims(0, 1), x.moveaxis(0, 1), x.T.ravel()), [(2, 3)]),
    Case(
        "adjoint", lambda lib, x, y: ((x + 1j * y).mH.imag * 1, (x + 1j * y).H.imag * 1, x.adjoint()), [(2, 3), (2, 3)]
    ),
    Case("reshaped-in-place", reshaped_in_place, [(2, 3)]),
    Case("write-diagonal", written_through_views, [(2, 3), (2,)]),
    Case(
        "pad-zeros", lambda lib, x: pad_of(lib)(x, (1, 2)), [(2, 3)], lambda x: np.pad(x, [(0, 0), (1, 2)]), empty=True
    ),
    padding("constant", (2, 3), (1, 0, 2, 1), (-1, 2, 1, -1), (), value=1.5),
    padding("reflect", (1, 3, 3), (2, 1), (0, 2, 1, 1), (-1, 2)),
    padding("replicate", (1, 2, 3), (4, 1), (0, 2, 1, 1), (-1, 2)),
    padding("circular", (1, 2, 3), (3, 1), (0, 2, 1, 1), (-1, 1)),
]

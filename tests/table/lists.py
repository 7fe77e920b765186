"""The ops on lists of tensors that gradient clipping uses."""

from autodiff.ops.neural.clipping import scale_each, sum_of_squares
from tests.table import Case

CASES = [
    Case(
        "sum_of_squares",
        lambda lib, *xs: sum_of_squares(*xs).to(xs[0].dtype),
        [(2, 3), (), (19,)],
        lambda *xs: sum((x * x).sum() for x in xs),
        torch=False,
    ),
    Case(
        "scale_each",
        lambda lib, *xs: scale_each(*xs),
        [(), (2, 3), (), (4,)],
        lambda factor, *xs: tuple(factor * x for x in xs),
        torch=False,
    ),
]

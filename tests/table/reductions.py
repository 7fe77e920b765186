import numpy as np
from scipy import special

from tests.table import Case


def reduction(name, numpy, dim, keepdim=False, shape=(2, 3, 2), **options):
    def call(lib, x):
        return getattr(lib, name)(x, dim, keepdim)

    return Case(f"{name}-{dim}-{keepdim}", call, [shape], lambda x: numpy(x, axis=dim, keepdims=keepdim), **options)


def product(*shapes, **options):
    return Case(f"matmul-{shapes}", lambda lib, a, b: a @ b, list(shapes), np.matmul, **options)


REDUCTIONS = {"sum": np.sum, "mean": np.mean, "amax": np.max, "amin": np.min, "logsumexp": special.logsumexp}
CASES = [
    *(reduction(name, numpy, (0, -1), True) for name, numpy in REDUCTIONS.items()),
    *(reduction(name, numpy, 1, empty=True) for name, numpy in REDUCTIONS.items()),
    Case("reduce-all", lambda lib, x: (x.sum(), x.mean(), x.amax()), [(2, 3)], lambda x: (x.sum(), x.mean(), x.max())),
    Case("reduce-scalar", lambda lib, x: (x.sum(), x.mean(0), x.amax(-1)), [()], lambda x: (x, x, x)),
    reduction("argmax", np.argmax, -2),
    reduction("argmin", np.argmin, None, True),
    product((2, 3), (3, 2)),
    product((3,), (3,)),
    product((2, 2, 3), (3,)),
    product((3,), (2, 3, 2)),
    product((2, 1, 2, 3), (2, 3, 1)),
    product((2, 2, 3), (2, 3, 2), empty=True),
]

import numpy as np

from tests.table import Case, integers


def watched_layer(lib, x):
    layer = lib.nn.Identity()
    layer.register_full_backward_hook(lambda module, inputs, outputs: None)
    return layer(x) * x


CASES = [
    Case(
        "linear", lambda lib, *xs: lib.nn.functional.linear(*xs), [(2, 2, 3), (4, 3), (4,)], lambda x, w, b: x @ w.T + b
    ),
    Case("linear-vector", lambda lib, *xs: lib.nn.functional.linear(*xs), [(3,), (2, 3)], lambda x, w: w @ x),
    Case("bilinear", lambda lib, *xs: lib.nn.functional.bilinear(*xs), [(2, 2), (2, 3), (2, 2, 3), (2,)]),
    Case(
        "embedding", lambda lib, *xs: lib.nn.functional.embedding(*xs), [integers(3, 2, 3), (3, 2)], lambda i, w: w[i]
    ),
    Case(
        "embedding-padding",
        lambda lib, i, w: lib.nn.functional.embedding(i, w, padding_idx=-2) * (i != 1)[..., None],
        [integers(3, 2, 3), (3, 2)],
    ),
    Case(
        "multinomial-of-one-choice",
        lambda lib, i: lib.multinomial(lib.nn.functional.one_hot(i, 4) * 0.3, 2, replacement=True),
        [integers(4, 3)],
        lambda i: np.stack([i, i], 1),
        vmap=False,
    ),
    Case(
        "one_hot",
        lambda lib, i: lib.nn.functional.one_hot(i, 4),
        [integers(4, 2, 3)],
        lambda i: np.eye(4, dtype=int)[i],
    ),
    Case("backward-hook", watched_layer, [(2, 3)], np.square, torch=False),
]

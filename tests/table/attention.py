import numpy as np

from tests.table import Case


def attention(name, inputs, **options):
    return Case(
        f"attention-{name}", lambda lib, *xs: lib.nn.functional.scaled_dot_product_attention(*xs, **options), inputs
    )


def hides_a_row(rng):
    return np.array([[False, False, False], [True, rng.random() < 0.5, True]])


CASES = [
    attention("causal", [(2, 3, 2), (2, 2, 2), (2, 2, 1)], is_causal=True),
    attention("hidden-row", [(2, 2), (3, 2), (3, 2), hides_a_row]),
    attention("learned-mask", [(2, 2, 2), (3, 2), (1, 3, 1), (2, 3)], scale=0.3),
    attention("grouped", [(1, 4, 1, 2), (1, 2, 2, 2), (1, 2, 2, 1)], enable_gqa=True),
]

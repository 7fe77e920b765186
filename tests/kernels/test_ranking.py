import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels.reference import ranking as reference

AWKWARD = [-np.inf, -1, -0.0, 0, 2, 3, np.inf, np.nan]


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(("count", "length"), [(1, 12), (2, 12), (9, 12), (12, 12), (3, 150), (40, 150)])
def test_best_positions_follow_the_stable_order(guarded, dtype, rng, count, length, largest):
    for x in rng.choice(AWKWARD, (4, 5, length)), rng.normal(0, 1, (4, 5, length)).round(1).clip(-3, 3) + 4:
        x = guarded(x.astype(dtype), rng.permutation(3))
        ranks = np.nan_to_num(x, nan=9, posinf=8, neginf=-8)
        want = np.argsort(-ranks if largest else ranks, stable=True)[..., :count]
        np.testing.assert_array_equal(kernels.best_positions(x, count=count, largest=largest), want)


@pytest.mark.parametrize("search", [kernels.insertion_points, reference.insertion_points])
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_row_is_searched_as_numpy_does(guarded, dtype, rng, search, side):
    for length in 0, 1, 2, 7, 8, 70:
        rows = guarded(np.sort(rng.choice(AWKWARD, (4, length))).astype(dtype), rng.permutation(2))
        values = guarded(rng.choice([*AWKWARD, 1], (4, 20)).astype(dtype), rng.permutation(2))
        want = [np.searchsorted(*pair, side) for pair in zip(rows, values, strict=True)]
        np.testing.assert_array_equal(search(rows, values, right=side == "right"), want)
        np.testing.assert_array_equal(search(rows[0], values[0], right=side == "right"), want[0])


@pytest.mark.parametrize("find", [kernels.positions_of_records, reference.positions_of_records])
@pytest.mark.parametrize("largest", [False, True])
def test_each_element_knows_the_last_record(guarded, dtype, rng, find, largest):
    x = guarded(rng.choice(AWKWARD, (4, 5, 9)).astype(dtype), rng.permutation(3))
    ranks = np.nan_to_num(x if largest else -x, nan=9, posinf=8, neginf=-8)
    want = np.stack([i - ranks[..., i::-1].argmax(-1) for i in range(9)], -1)
    np.testing.assert_array_equal(find(x, largest=largest), want)


def test_distances_between_broadcast_stacks(guarded, dtype, close, rng):
    for first, second in ((1, 1), (1, 1)), ((2, 9, 3), (21, 3)), ((2, 1, 4, 5), (3, 8, 5)), ((7, 40), (2, 17, 40)):
        a, b = (guarded(rng.standard_normal(shape), rng.permutation(len(shape))) for shape in (first, second))
        close(kernels.distances(a, b, dtype=dtype), np.linalg.norm(a[..., None, :] - b[..., None, :, :], axis=-1))

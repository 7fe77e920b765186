import numpy as np
import pytest

from autodiff.kernels.cpu.loops import elementwise
from autodiff.kernels.formula import Formula

DIVISIONS = {
    "fmod": np.fmod,
    "remainder": np.remainder,
    "floor_divide": np.floor_divide,
    "truncated_divide": lambda x, y: np.trunc(x / y),
}


@pytest.mark.parametrize("name", DIVISIONS)
def test_divisions_give_numpys_bits(name, dtype, rng):
    info = np.finfo(dtype)
    edges = [0, info.smallest_subnormal, info.tiny, 1, 3, 2.0**info.nmant, info.max, np.inf, np.nan]
    sizes = np.concatenate([edges, np.arange(1, 60) / 10, np.exp(rng.uniform(-25, 25, 300))])
    y = np.concatenate([sizes, -sizes]).astype(dtype)
    got = elementwise.evaluate(y[:, None], y, formula=Formula(lambda x, y: x.apply(name, DIVISIONS[name], (x, y)), 2))
    with np.errstate(all="ignore"):
        want = DIVISIONS[name](y[:, None], y)
    np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(np.signbit(got[want == want]), np.signbit(want[want == want]))

import numpy as np
import pytest
from scipy import stats

import autodiff as ad
from autodiff import kernels
from autodiff.kernels.cpu.loops.sampling import philox


def test_philox_gives_the_published_answers():
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    digits_of_pi = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    assert philox(*digits_of_pi) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


@pytest.mark.parametrize("size", [1, 2, 17, 33, 100])
def test_each_draw_depends_on_its_counter_alone(close, dtype, size):
    key = [0xFFFFFFFF, 7, 0x80000001, 5]
    words = np.array([philox((i, 0, *key[2:]), key[:2]) for i in range((size + 1) // 2)])
    u, v = (((words[:, ::2] << 20 | words[:, 1::2] >> 12) + 0.5) / 2**52).T
    pairs = np.sqrt(-2 * np.log(u)) * np.exp(2j * np.pi * v)
    close(kernels.standard_normal(np.array(key), np.empty(size, dtype)), np.r_[pairs.real, pairs.imag][:size])


def test_bulk_draws_are_normal_independent_and_seeded(dtype):
    ad.manual_seed(3)
    first, second = (ad.randn(2, 100_000, dtype=dtype).numpy() for _ in range(2))
    assert first.dtype == dtype and stats.kstest(first.ravel(), "norm").pvalue > 0.01
    rows = np.concatenate([first, second, first**2])
    np.testing.assert_allclose(np.corrcoef(rows), np.eye(6), atol=0.03)
    ad.manual_seed(3)
    np.testing.assert_array_equal(ad.randn(2, 100_000, dtype=dtype).numpy(), first)

"""`ad.numpy`: NumPy itself without tensors, and the namespace through which SciPy's array-API code differentiates."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import scipy

import autodiff as ad
import autodiff.numpy as np
import autodiff.numpy.random as npr
from autodiff.numpy.linalg import solve

ROOT = Path(__file__).parents[2]


def test_without_tensors_it_is_numpy():
    assert set(numpy.__all__) <= set(dir(np)) and all(hasattr(np, name) for name in numpy.__all__)
    assert (np.sin, np.ndarray, np.pi, npr.randn) == (numpy.sin, numpy.ndarray, numpy.pi, numpy.random.randn)
    for made in (np.array(["a"]), np.zeros(2), np.r_[1:3, 5], np.c_[[1], [2]], solve([[2]], [1]), np.full(2, 1)):
        assert type(made) is numpy.ndarray
    assert pickle.loads(pickle.dumps([np.sum, solve])) == [np.sum, solve]
    with pytest.raises(AttributeError, match="no attribute 'nonsense'"):
        np.nonsense  # noqa: B018


def test_a_tensor_as_an_array_keeps_its_gradient_and_takes_numpys_methods():
    x = ad.tensor([1.0, 3.0], requires_grad=True)
    (np.asarray(x).std() + np.array([x[0], 2 * x[1]]).sum()).backward()
    assert x.grad.tolist() == [0.5, 2.5] and type(x) is ad.Tensor
    assert np.r_[x, 0.5].dtype == ad.float32 and np.full((ad.tensor(2),), 1.0).tolist() == [1, 1]
    with pytest.raises(ValueError, match="needs a copy"):
        np.asarray(x, float, copy=False)


def test_it_is_the_array_api_namespace():
    x = ad.ones(2)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is np
    made = np.zeros(2, device=x.device), np.asarray([1, 2], device=x.device), np.arange(2.0, device=x.device)
    assert [(isinstance(y, ad.Tensor), y.dtype) for y in made] == [(True, float), (True, int), (True, float)]
    with pytest.raises(ValueError, match="1999"):
        x.__array_namespace__(api_version="1999.1")


def test_a_mask_of_one_element_is_no_position():
    assert numpy.ones(1)[ad.tensor([False])].size == 0


SCIPY_PROGRAM = """
import numpy as np, autodiff as ad
from scipy import fft, integrate, signal, special, stats
from scipy.spatial.transform import Rotation

x = np.random.default_rng(0).uniform(0.1, 0.9, 8)
np.testing.assert_allclose(special.chdtrc(2.0, ad.tensor(x)), np.exp(-x / 2))  # which has no form on tensors
for f in (
    special.logsumexp, special.log_softmax, special.erf, stats.skew, stats.zscore, stats.gmean, stats.entropy,
    lambda x: stats.quantile(x, 0.3), lambda x: fft.rfft(x).imag, lambda x: signal.resample(x, 5),
    lambda x: integrate.cumulative_trapezoid(x, initial=0), lambda x: Rotation.from_euler("xyz", x[:3]).apply(x[3:6]),
):
    slopes = np.stack([(f(x + h) - f(x - h)) / 2e-6 for h in 1e-6 * np.eye(8)], -1)
    np.testing.assert_allclose(ad.jacobian(f)(x), slopes, atol=1e-7)
    leaf = ad.tensor(x, requires_grad=True)
    np.testing.assert_allclose(f(leaf).tolist(), f(x))
    np.testing.assert_allclose(ad.autograd.grad(f(leaf).sum(), leaf)[0], slopes.reshape(-1, 8).sum(0), atol=1e-7)
"""


@pytest.mark.skipif(numpy.lib.NumpyVersion(scipy.__version__) < "1.17.0", reason="it has less array-API code")
def test_scipys_own_code_differentiates():
    # SciPy reads this variable when it is imported.
    subprocess.run(
        [sys.executable, "-c", SCIPY_PROGRAM], cwd=ROOT, env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True
    )

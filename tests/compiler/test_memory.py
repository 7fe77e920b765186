"""Writes, aliases and lifetimes in a replay."""

import gc
import weakref

import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff.compiler.compiled import EagerWarning
from tests.compiler.replays import assert_close, whole


@pytest.mark.parametrize("shape", [(1, 3), (0, 3), (2, 0)])
@pytest.mark.parametrize("write", ["y[1:] = 1.5", "y[1:] += x[:1]", "y[1:].mul_(2)", "y[1:].zero_()", "kept[1:] = 2"])
def test_a_write_to_no_elements_is_replayed(shape, write):
    scope = {}
    exec(f"def f(x, kept):\n    y = x * 2\n    {write}\n    return y + kept", scope)
    compiled = whole(scope["f"])
    for _ in range(2):
        x, kept = ad.randn(shape, requires_grad=True), ad.randn(shape)
        want = (2 * x.detach() + kept).numpy()
        got = compiled(x, kept)
        got.sum().backward()
        np.testing.assert_allclose(got.detach().numpy(), want, rtol=1e-6)
        np.testing.assert_array_equal(x.grad.numpy(), np.full(shape, 2))


def test_arguments_that_alias_each_other():
    def function(x, y):
        x += 1
        return x * y

    compiled = ad.compile(function)
    assert compiled(ad.ones(2), ad.ones(2)).tolist() == [2, 2]
    x = ad.ones(2)
    assert compiled(x, x).tolist() == [4, 4]
    with pytest.warns(EagerWarning, match="share"):
        assert compiled(x, x[:]).tolist() == [9, 9]
    assert compiled(ad.ones(2), ad.ones(2)).tolist() == [2, 2] and "uncompiled" not in compiled.explain()


def test_an_argument_in_another_physical_order_may_be_viewed_flat():
    compiled = whole(lambda x: x.flatten(1).mul_(2).sum())
    for n in range(3):
        x, want = (ad.arange(n, n + 12.0).reshape(2, 2, 3).transpose(1, 2) * 1 for _ in range(2))
        assert_close((compiled(x), x), (want.mul_(2).sum(), want))
    assert len(compiled._entries) == 1 and "uncompiled" not in compiled.explain()


def test_collating_sees_each_calls_values():
    compiled = whole(nn.data.default_collate)
    assert [compiled([ad.full((1,), n), ad.full((1,), -n)]).tolist() for n in (1, 2)] == [[[1], [-1]], [[2], [-2]]]


def test_a_recording_keeps_no_tensor_alive(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    compiled, x, bystander = whole(lambda x: x * 2), ad.ones(5), ad.ones(5)
    compiled(x)
    arrays = [weakref.ref(x._data), weakref.ref(bystander._data)]
    del x, bystander
    assert [array() for array in arrays] == [None, None]


def test_results_that_alias_never_drift_apart_unseen():
    x = ad.ones(2, 2)
    with pytest.warns(EagerWarning, match="view of a tensor made outside"):
        ad.compile(lambda x: x[0])(x).zero_()
    assert x.tolist() == [[0, 0], [1, 1]]
    with pytest.raises(RuntimeError, match="read-only"):
        whole(lambda x: (y := x * 2, y[0]))(x)[1].add_(1)


def imported_twice():
    memory = np.zeros(4)
    return ad.from_dlpack(memory), ad.from_dlpack(memory)


def on_one_buffer():
    memory = bytearray(32)
    return ad.from_numpy(np.frombuffer(memory)), ad.from_numpy(np.frombuffer(memory))


def original_and_import():
    x = ad.zeros(4, dtype=ad.float64)
    return x, ad.from_dlpack(x.numpy())


def import_and_original():
    x = ad.zeros(4, dtype=ad.float64)
    return ad.from_numpy(np.from_dlpack(x)), x


@pytest.mark.parametrize("calls_apart", [0, 2])
@pytest.mark.parametrize("aliases", [imported_twice, on_one_buffer, original_and_import, import_and_original])
def test_a_write_shows_in_an_alias_that_came_through_another_library(aliases, calls_apart):
    add, (written, read) = ad.compile(lambda x, y: x.add_(1) + y), aliases()
    for n in range(1, calls_apart + 1):
        assert add(written, aliases()[1]).tolist() == [n] * 4
    with pytest.warns(EagerWarning, match="share"):
        assert add(written, read).tolist() == [2 * (calls_apart + 1)] * 4
    assert add(written, read).tolist() == [2 * (calls_apart + 2)] * 4
